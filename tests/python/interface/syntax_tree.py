"""The declarations of a public header, as clang parses them."""

import json
import re
import shutil
import subprocess
from pathlib import Path


def output_of(*command, input=None):
    done = subprocess.run(command, input=input, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def clang(root, *arguments, input=None):
    # Debian's clang-tidy brings a clang whose name has a version.
    program = shutil.which("clang") or max(Path("/usr/bin").glob("clang-[0-9]*"), default="clang")
    return output_of(program, f"-I{root}/include", *arguments, input=input)


def children(node, kind=""):
    """Those that the header spells out, and whose kind ends with `kind`."""
    inner = [child for child in node.get("inner", []) if not child.get("isImplicit")]
    return [child for child in inner if child.get("kind", "").endswith(kind)]


class Header:
    def __init__(self, root, name, language, *dump_flags):
        # After preprocessing, each place in the tree is an offset into one text without comments.
        text = clang(root, *language, "-E", "-P", f"{root}/include/logitkit/{name}")
        flags = [part for flag in ("-ast-dump=json", *dump_flags) for part in ("-Xclang", flag)]
        dump = clang(root, *language, "-fsyntax-only", *flags, "-", input=text)
        self._bytes = text.encode()
        # With a filter, clang prints one tree after another, each from the first column.
        self.trees = [json.loads(tree) for tree in re.findall(r"^\{.*?^\}", dump, re.M | re.S)]

    def text(self, node, before=None):
        """The source of `node` on one line, or the part of it that precedes the place `before`."""
        begin, last = node["range"]["begin"]["offset"], node["range"]["end"]
        end = before["offset"] if before else last["offset"] + last["tokLen"]
        source = self._bytes[begin:end].decode()
        return " ".join(source.replace('__attribute__((visibility("default")))', "").split())
