"""Reads JSON and other text into nested lists. A ValueError's message follows the file's name."""

import json
from pathlib import Path
from typing import Any

from logitkit._cli import nested, text_tables

_MAX_MIB = 1024  # Parsed, text takes many times its size.


def read(path: Path) -> str:
    if path.stat().st_size > _MAX_MIB << 20:
        raise ValueError(
            f"is larger than {_MAX_MIB} MiB, the limit for text. Save tensors as .npy or "
            ".safetensors, and give the file that suffix."
        )
    return path.read_text(encoding="utf-8-sig")


def from_json(text: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError(nested.TOO_DEEP) from None


def parse(text: str, suffix: str, content: text_tables.Content) -> Any:
    """Nested lists of numbers, or a dict of them by name."""
    if not text.strip():
        raise ValueError("is empty.")
    if suffix == ".jsonl":
        return _by_name(_json_lines(text))
    if suffix == ".json" or text.lstrip().startswith(("[", "{")):
        try:
            return _by_name(from_json(text))
        except json.JSONDecodeError as error:
            # `datasets` writes JSON Lines under any name.
            if error.msg == "Extra data" and text.lstrip().startswith('{"'):
                return _by_name(_json_lines(text))
            if suffix == ".json":
                raise
    return _by_name(text_tables.parse(text.replace("−", "-"), content))


def _json_lines(text: str) -> list[Any]:
    rows = []
    for number, line in enumerate(text.split("\n"), start=1):
        try:
            if line.strip():
                rows.append(from_json(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not valid JSON: {error.msg}.") from None
    return rows


def _by_name(value: Any) -> Any:
    """A list of records, as data sets are saved, becomes a list for each field."""
    if not (isinstance(value, list) and value and all(isinstance(row, dict) for row in value)):
        return value
    fields: dict[str, list[Any]] = {}
    for index, row in enumerate(value):
        for name, cell in row.items():
            if len(fields.setdefault(name, [])) == index:
                fields[name].append(cell)
    # A field ends with a null at the first record that lacks it, which is an error if it is read.
    return {name: rows + [None] * (len(rows) < len(value)) for name, rows in fields.items()}
