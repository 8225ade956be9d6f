"""The layers of the source tree."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# What each layer may include, beside itself and the public headers.
BELOW = {
    "include/logitkit": [],
    "src/core": ["core"],
    "src/math": ["core", "math"],
    "src/cpu": ["core", "math", "cpu", "hwy"],
    "src/cuda": ["core", "math", "cuda"],
    "src/ops": ["core", "math", "cpu", "cuda", "ops"],
}


@pytest.mark.parametrize("layer", BELOW)
def test_includes_point_down_only(layer):
    files = list((ROOT / layer).iterdir())
    assert files
    for file in files:
        folders = set(re.findall(r'^#include ["<](\w+)/', file.read_text(), re.MULTILINE))
        assert folders <= {"logitkit", "sys", *BELOW[layer]}, file
