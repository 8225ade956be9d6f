"""pip's way into the build: scikit-build-core, with Highway fetched if the machine lacks it."""

import functools
import os
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec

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
