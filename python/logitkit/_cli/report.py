"""What a command found, for people and for scripts."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from logitkit import _errors

_LONGEST_QUOTE = 24
_WIDEST_COLUMN = 120
# The library's messages name keywords, which are flags here.
_KEYWORD = re.compile(r"(?<=[ (])(ignore_index|label_smoothing|logit_scale|z_loss)(?=[ =])")


class UnusableError(Exception):
    """A file or flag that cannot be used. The message names it and the cause."""


@dataclass(frozen=True)
class Report:
    facts: dict[str, Any]
    text: str
    passed: bool = True


def as_json(facts: dict[str, Any]) -> str:
    return json.dumps(_spell_non_finite(facts), allow_nan=False)


def table(rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns. A row's last cell does not count towards the widths, so it may be long."""
    cells = [[escaped(str(cell)) for cell in row] for row in rows]
    widths = [
        max((len(row[column]) for row in cells if column < len(row) - 1), default=0)
        for column in range(max(map(len, cells)))
    ]
    widths = [min(width, _WIDEST_COLUMN) for width in widths]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def escaped(text: str) -> str:
    """Spells out control characters, so that a name cannot steer the terminal or start a line."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def reworded(error: _errors.Error, source: str | None) -> _errors.Error:
    """The library's error in the command's terms: with flags, and after the file at fault."""
    message = _KEYWORD.sub(lambda found: "--" + found[0].replace("_", "-"), str(error))
    error.args = (message if source is None else f"{source}: {message}",)
    return error


def _spell_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "NaN", "Infinity", "-Infinity"."""
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_spell_non_finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
