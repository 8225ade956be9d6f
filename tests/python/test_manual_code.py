"""The code in the manual runs, and prints what the manual shows."""

import contextlib
import io
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import logitkit as lk
from manual import PAGES, ROOT, blocks

COMPILERS = {
    "c": [os.environ.get("CC", "cc"), "-std=c11"],
    "cpp": [os.environ.get("CXX", "c++"), "-std=c++20"],
}
# The commands that build and install are too slow to run here, and tests/packaging runs their like.
BUILD_COMMANDS = {
    "make",
    "pip",
    "python",
    "cmake",
    "cc",
    "export",
    "cargo",
    "scripts/fetch-cuda.sh",
}


def pages_with(*languages):
    def marks(page):
        return [pytest.mark.model] if "from_pretrained" in page.read_text("utf-8") else []

    found = [page for page in PAGES if blocks(page, *languages)]
    assert found
    return pytest.mark.parametrize(
        "page", [pytest.param(page, id=page.name, marks=marks(page)) for page in found]
    )


def test_every_block_is_in_a_language_that_a_test_below_checks():
    checked = {"python", "console", *COMPILERS, "rust", "sh", "cmake"}
    for page in PAGES:
        for block in blocks(page):
            assert block.language in checked, f"{page.name}:{block.line}"
            assert not block.output or block.language in {"python", *COMPILERS}


def python_output(page, block, names):
    """As in a terminal, an error of logitkit's is the last line. Only the last line may raise."""
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed):
            exec(compile("\n" * block.line + block.code, page, "exec"), names)
    except lk.Error as error:
        assert error.__traceback__.tb_next.tb_lineno == block.line + block.code.count("\n")
        printed.write(f"logitkit.{type(error).__name__}: {error}\n")
    return printed.getvalue()


def transcript(block):
    """Runs the lines that begin with `$ `, and shows each with its output."""
    script = ['logitkit() { "$PYTHON" -m logitkit "$@"; }', "exec 2>&1"]
    for command in re.findall(r"^\$ (.*)", block.code, re.MULTILINE):
        script += [f"status=$?; cat <<'END'\n$ {command}\nEND", "(exit $status)", command]
    package = str(Path(lk.__file__).parents[1])
    environment = {**os.environ, "PYTHON": sys.executable, "PYTHONPATH": package}
    command = ["bash", "-c", "\n".join(script)]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True).stdout


@pages_with("python", "console")
def test_python_and_commands_print_what_is_shown(page, tmp_path, monkeypatch, request):
    if "torch.distributed.get_rank" in page.read_text("utf-8"):
        request.getfixturevalue("lone_rank")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "manual"}
    for block in blocks(page, "python", "console"):
        if block.language == "python":
            assert python_output(page, block, names) == block.output
        else:
            assert transcript(block) == block.code


@pages_with(*COMPILERS)
def test_c_and_cpp_programs_print_what_is_shown(page, build, tmp_path):
    for block in blocks(page, *COMPILERS):
        source, program = tmp_path / f"program.{block.language}", tmp_path / "program"
        source.write_text(f'#line {block.line + 1} "{page}"\n{block.code}')
        flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", f"-I{ROOT}/include", "-o", program]
        library = [f"-L{build}/src", f"-Wl,-rpath,{build}/src", "-llogitkit"]
        subprocess.run([*COMPILERS[block.language], *flags, source, *library], check=True)
        assert subprocess.check_output([program], text=True) == block.output


@pages_with("rust")
def test_rust_blocks_are_among_the_crates_doc_tests(page):
    included = f'../{page.relative_to(ROOT)}")]'
    crates = ROOT / "rust", ROOT / "rust/logitkit-candle"
    assert any(included in (crate / "src/lib.rs").read_text() for crate in crates)


@pages_with("sh")
def test_shell_blocks_only_build_and_install(page):
    for block in blocks(page, "sh"):
        subprocess.run(["bash", "-n"], input=block.code, text=True, check=True)
        assert {line.split()[0] for line in block.code.splitlines()} <= BUILD_COMMANDS


@pages_with("cmake")
def test_cmake_lines_are_those_of_the_tested_project(page):
    project = (ROOT / "tests/packaging/cmake/CMakeLists.txt").read_text()
    for block in blocks(page, "cmake"):
        for line in block.code.splitlines():
            assert line.partition("#")[0].strip() in project
