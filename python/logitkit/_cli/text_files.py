"""Turns JSON and plain text into arrays. A ValueError's message follows the file's name."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from logitkit._arrays import NumpyArray

_COMMENT = re.compile(r"#(\s.*)?$")  # Not a spreadsheet's #N/A.
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
# 12, or as programs write a whole float: 12.0, 1.2e+01. Not 12.000, which may mean 12000.
_ID = re.compile(r"[-+]?[0-9]+(?P<fraction>\.(?!000$)0+|(\.[0-9]+)?[eE][-+]?[0-9]+)?")
_LONGEST_QUOTE = 24


def read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


def parse(text: str, suffix: str) -> Any:
    """Nested lists of numbers, or a dict of them by name."""
    if not text.strip():
        raise ValueError("is empty.")
    if suffix == ".jsonl":
        return _by_name(_json_lines(text))
    if suffix == ".json" or text.lstrip().startswith(("[", "{")):
        return _by_name(json.loads(text))
    rows = [
        [_id(word, number) for word in _SEPARATOR.split(stripped)]
        for number, line in enumerate(text.split("\n"), start=1)
        if (stripped := _COMMENT.sub("", line).strip().rstrip(",; \t"))
    ]
    if all(len(row) == 1 for row in rows):
        return [row[0] for row in rows]
    return rows[0] if len(rows) == 1 else rows


def to_array(lists: Any, *, ids: bool = False, ragged: bool = False) -> NumpyArray:
    """int64 if every number is an integer, else float64.

    With `ids`, 12.0 is an integer too. With `ragged`, shorter rows are padded with 0.
    """
    if isinstance(lists, list) and lists and all(isinstance(row, list) for row in lists):
        lists = _rectangle(lists, ragged)
    cells = np.array(lists, dtype=object)
    kinds = set(map(type, cells.flat))
    if not kinds <= {int, float}:
        at, cell = next(item for item in np.ndenumerate(cells) if type(item[1]) not in (int, float))
        raise ValueError(f"holds {_quoted(json.dumps(cell))} at {list(at)}, not a number.")
    if float in kinds and not (ids and all(cell % 1 == 0 for cell in cells.flat)):
        return cells.astype(np.float64)
    low, high = min(cells.flat, default=0), max(cells.flat, default=0)
    if low >= -(2**63) and high < 2**63:
        return cells.astype(np.int64)
    if low >= 0 and high < 2**64:
        return cells.astype(np.uint64)
    raise ValueError(f"holds integers from {low} to {high}, which no 64-bit type can.")


def _json_lines(text: str) -> list[Any]:
    rows = []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            if line.strip():
                rows.append(json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not valid JSON: {error.msg}.") from None
    return rows


def _by_name(value: Any) -> Any:
    """A list of records, as data sets are saved, becomes a list for each field."""
    if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
        names = dict.fromkeys(name for row in value for name in row)
        return {name: [row.get(name) for row in value] for name in names}
    return value


def _id(word: str, line: int) -> int:
    digits = word[1:-1] if word[:1] == word[-1:] == '"' else word
    if found := _ID.fullmatch(digits):
        if not found["fraction"]:
            return int(digits)
        if float(digits).is_integer():
            return int(float(digits))
    raise ValueError(
        f"line {line} has {_quoted(repr(word))} in place of an id. Text holds plain integers with "
        "spaces or commas between them, and '# ' starts a comment."
    )


def _rectangle(rows: list[list[Any]], ragged: bool) -> list[list[Any]]:
    if ragged:
        width = max(map(len, rows))
        return [row + [0] * (width - len(row)) for row in rows]
    for index, row in enumerate(rows):
        if len(row) != len(rows[0]):
            raise ValueError(
                f"row {index} has {len(row)} values, but row 0 has {len(rows[0])}. "
                "Pad the rows to one length."
            )
    return rows


def _quoted(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."
