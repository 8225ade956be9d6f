"""pip's way into the build: scikit-build-core, with Highway fetched if the machine lacks it."""

import functools
import os
import re
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ParamSpec

import nanobind  # type: ignore[import-untyped]
from scikit_build_core import build
from scikit_build_core.build import *  # noqa: F403

Arguments = ParamSpec("Arguments")


def _with_highway(hook: Callable[Arguments, str]) -> Callable[Arguments, str]:
    @functools.wraps(hook)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> str:
        fetched = str(Path("build/highway-headers").resolve())
        # A failure is left to CMake, which may know of another copy and otherwise says how to get
        # one.
        subprocess.run(["bash", "scripts/fetch-highway.sh", "--if-missing", fetched], check=False)
        given = os.environ.get("CMAKE_INCLUDE_PATH")
        os.environ["CMAKE_INCLUDE_PATH"] = f"{given}{os.pathsep}{fetched}" if given else fetched
        return hook(*args, **kwargs)

    return run


build_wheel = _with_highway(build.build_wheel)
build_editable = _with_highway(build.build_editable)


class StableAbi:
    """Adds nanobind-backend to the dependencies of a wheel for the stable ABI.

    Other builds link nanobind in. They must not ask for that package, which has no source
    distribution and lacks some of the Pythons and systems that they serve.
    """

    def get_requires_for_dynamic_metadata(self, settings: Mapping[str, object]) -> list[str]:
        """The build needs it too, since it imports the extension to write its stub."""
        if not os.environ.get("SKBUILD_WHEEL_PY_API"):
            return []
        header = Path(nanobind.include_dir(), "nanobind/nb_backend.h").read_text(encoding="utf-8")
        major, minor = re.findall(r"#define NB_BACKEND_ABI_M(?:AJ|IN)OR (\d+)", header)
        return [f"nanobind-backend>={major}.{minor}"]

    def dynamic_metadata(
        self, settings: Mapping[str, object], project: Mapping[str, object]
    ) -> dict[str, list[str]]:
        return {"dependencies": self.get_requires_for_dynamic_metadata(settings)}

    def dynamic_wheel(self, settings: Mapping[str, object]) -> dict[str, bool]:
        return {"dependencies": True}
