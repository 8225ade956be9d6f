"""The layers of the source tree."""

import ast
import graphlib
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


def imports_of_modules():
    """For each module of the package, the others that it imports at any depth of its code."""
    files = {
        ".".join(file.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(
            ".__init__"
        ): file
        for file in (ROOT / "python/logitkit").rglob("*.py")
    }
    graph = {module: set() for module in files}
    for module, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, file
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    is_module = submodule in files or submodule == "logitkit._native"
                    graph[module].add(submodule if is_module else node.module)
    return {module: imported & files.keys() for module, imported in graph.items()}


def test_no_python_modules_import_each_other_in_a_circle():
    graph = imports_of_modules()
    assert "logitkit._torch.registry" in graph["logitkit._operator"]  # It does so in a function.
    graphlib.TopologicalSorter(graph).prepare()  # The error names the circle.
