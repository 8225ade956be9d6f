"""What a command found, for people and for scripts."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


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
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [
        max((len(row[column]) for row in cells if column < len(row) - 1), default=0)
        for column in range(max(map(len, cells)))
    ]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _spell_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "NaN", "Infinity", "-Infinity"."""
    if isinstance(value, dict):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_spell_non_finite(item) for item in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
