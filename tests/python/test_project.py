"""The layers of the source tree, and the code in the manual."""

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


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if python_blocks(page)
]


@pytest.mark.model
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_python_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(python_blocks(page)), str(page), "exec"), {"__name__": "manual"})
