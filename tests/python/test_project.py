"""The layers of the source tree."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# What each layer may include, beside itself and the public headers.
BELOW = {
    "include/logitkit": [],
    "src/core": ["core/"],
    "src/problems": ["core/", "problems/"],
    "src/rules": ["core/", "problems/", "rules/"],
    **{
        f"src/backends/{name}": ["core/", "problems/", "rules/", "backend.h", f"backends/{name}/"]
        for name in sorted(file.parent.name for file in ROOT.glob("src/backends/*/backend.*"))
    },
    "src/ops": ["core/", "problems/", "rules/", "backend.h", "ops/"],
}


def sources(layer):
    files = [file for file in (ROOT / layer).rglob("*") if file.is_file()]
    assert files
    return files


@pytest.mark.parametrize("layer", BELOW)
def test_includes_point_down_only(layer):
    for file in sources(layer):
        for header in re.findall(r'^#include "(.*)"', file.read_text(), re.MULTILINE):
            assert header.startswith(("logitkit/", "hwy/", *BELOW[layer])), (file, header)


@pytest.mark.parametrize("layer", ["src/ops", "src/problems", "src/rules"])
def test_no_operator_asks_which_device_it_is_on(layer):
    for file in sources(layer):
        # info() reports the CUDA devices by name, so it has to ask for them.
        if file.name != "context.cpp":
            assert not re.search(r"DeviceType::|kCuda|WITH_CUDA", file.read_text()), file
