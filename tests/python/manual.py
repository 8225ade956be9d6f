"""Reads the manual's Markdown pages."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]

# A block, and the `text` block right below it, if there is one.
_BLOCK = re.compile(
    r"^ *```(?P<language>[^\n]*)\n(?P<code>.*?)^ *```\n(?:```text\n(?P<output>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    language: str
    code: str
    output: str  # What the code prints.
    line: int


def blocks(page, *languages):
    """Those in these languages, or all."""
    text = page.read_text("utf-8")
    return [
        Block(it["language"], it["code"], it["output"] or "", text.count("\n", 0, it.start()) + 1)
        for it in _BLOCK.finditer(text)
        if not languages or it["language"] in languages
    ]


def prose(page):
    return _BLOCK.sub("", page.read_text("utf-8"))
