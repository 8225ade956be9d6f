"""What the manual points at exists, and its lists and its chart are complete."""

import importlib
import inspect
import re
import runpy
from xml.etree import ElementTree

import pytest

import logitkit as lk
from manual import PAGES, ROOT, prose
from operator_calls import OPERATORS

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def links(page):
    return re.findall(r"\]\((?!https?:)([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\([^)]*\)", "", prose(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def text_of(pattern):
    return "\n".join(path.read_text() for path in ROOT.glob(pattern) if path.is_file())


@each_page
def test_links_lead_to_files_and_headings(page):
    for link in links(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_readme_leads_to_every_page():
    assert {ROOT / link for link in links(ROOT / "README.md")} >= set(PAGES) - {ROOT / "README.md"}


@each_page
def test_make_targets_and_build_settings_exist(page):
    text, makefile = page.read_text("utf-8"), text_of("Makefile")
    for target in re.findall(r"(?:^|`|=\w+ )make ([a-z0-9-]+)", text, re.MULTILINE):
        assert f"\n{target}:" in makefile, target
    sources = [
        "CMakeLists.txt",
        "*/CMakeLists.txt",
        "cmake/*",
        "rust/*.rs",
        "src/**/*",
        "tests/stress/*.cpp",
        "Makefile",
    ]
    for setting in set(re.findall(r"LOGITKIT_\w+", text)):
        assert any(re.search(rf"{setting}\b", text_of(files)) for files in sources), setting


def listed(language):
    """The names in that column of the operators' page."""
    names, column = set(), None
    for line in prose(ROOT / "docs/operators.md").splitlines():
        cells = [cell.strip() for cell in line.split("|")]
        if language in cells:
            column = cells.index(language)
        elif not line:
            column = None
        elif column:
            names.update(re.findall(r"`(?:Context::)?([\w.]+)`", cells[column]))
    return names


def python_names():
    names = {name for name, value in vars(lk).items() if inspect.isroutine(value)}
    names = {name for name in names if not name.startswith("_")} | {"Sampler"}
    for module in "nn", "hf", "trl", "distributed":
        names |= {f"{module}.{n}" for n in importlib.import_module(f"logitkit.{module}").__all__}
    return names - {"hf.PatchReport"}


def test_the_operators_page_has_every_python_name():
    assert listed("Python") == python_names()


def test_the_trials_of_threads_and_memory_cover_every_operator():
    settings = {"set_num_threads", "deferred_checks", "check", "info", "record"}
    tried = {name.split()[0] for name in OPERATORS}
    assert tried == {name for name in python_names() if "." not in name} - settings


@pytest.mark.parametrize(
    ("language", "files", "any_name", "operator"),
    [
        ("C++", "include/logitkit/*.h", r"(\w+)\(", r"LOGITKIT_API \w+ (\w+)\(\s*Context&"),
        ("C", "include/logitkit/c_api.h", r"(lk_\w+)\(", r"(lk_(?!context)\w+)\(\s*lk_context\*"),
        (
            "Rust",
            "rust/src/*.rs",
            r"pub (?:fn|struct) (\w+)",
            r"pub fn (\w+)[^(]*\(\s*&mut self,(?!\s*context:)",
        ),
    ],
    ids=["C++", "C", "Rust"],
)
def test_the_operators_page_has_every_name_of(language, files, any_name, operator):
    source = text_of(files)
    operators = set(re.findall(operator, source))
    assert "cross_entropy" in {name.removeprefix("lk_") for name in operators}
    assert operators - listed(language) == set()
    assert listed(language) - set(re.findall(any_name, source)) == set()


@pytest.fixture(scope="module")
def chart():
    return runpy.run_path(str(ROOT / "benchmarks/chart.py"))


def test_the_chart_is_that_of_the_benchmarks_page(chart):
    page = (ROOT / "docs/benchmarks.md").read_text("utf-8")
    drawn = (ROOT / "docs/speed.svg").read_text("utf-8")
    assert drawn == chart["draw"](page), "run benchmarks/chart.py docs/benchmarks.md"
    words = set(ElementTree.fromstring(drawn).itertext())
    assert {pick.label for picks in chart["GROUPS"].values() for pick in picks} - words == set()


def test_a_bar_runs_from_level_to_the_ratio_with_the_fastest_peer(chart):
    page = (
        "<!-- cpu loss -->\nA & B\n\n### Forward (ms)\n\n"
        "| logits | logitkit | fastest peer | its time |\n| --- | --- | --- | --- |\n"
        "| 2048 × 49152 f32 | 2 | compiled | 8 |\n| 1024 × 128256 bf16 | 4 | eager | 1 |\n\n"
        "<!-- end of -->"
    )
    svg = ElementTree.fromstring(chart["draw"](page))
    assert {"4.0×", "torch.compile", "0.25×", "PyTorch", "A & B"} <= set(svg.itertext())
    faster, slower, level = (svg.find(f"*[@class='{c}']") for c in ("faster", "slower", "level"))
    assert faster.get("width") == slower.get("width")
    assert faster.get("x") == level.get("x1")
    assert float(slower.get("x")) < float(level.get("x1"))
