"""Turns nested lists into arrays. A ValueError's message follows the file's name."""

import json
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from logitkit._arrays import NumpyArray
from logitkit._cli.report import shortened

MAX_DEPTH = 32  # NumPy 1 allows no more axes.
TOO_DEEP = f"nests lists more than {MAX_DEPTH} deep, which is the limit."


@dataclass(frozen=True)
class Ragged:
    """Lists of any lengths, in memory that is in step with their numbers.

    `lengths[d]` has the length of every list at depth d, and `values` every number, in order.
    """

    values: NumpyArray
    lengths: list[NumpyArray]

    def position(self, index: int) -> list[int]:
        """Where `values[index]` was in the lists."""
        return _position(self.lengths, index)

    def rectangle(self) -> NumpyArray:
        for depth, lengths in enumerate(self.lengths):
            if len(other := np.flatnonzero(lengths != lengths[0])):
                first, odd = (_position(self.lengths[:depth], row) for row in (0, int(other[0])))
                raise ValueError(
                    f"row {', '.join(map(str, odd))} has {lengths[other[0]]} values, but row "
                    f"{', '.join(map(str, first))} has {lengths[0]}. Pad the rows to one length."
                )
        return self.values.reshape([lengths[0] for lengths in self.lengths])


def flatten(lists: Any) -> Ragged:
    """The values are int64 if every number is an integer, else float64."""
    cells, lengths = [lists], list[NumpyArray]()
    while (kinds := set(map(type, cells))) == {list}:
        if len(lengths) == MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        lengths.append(np.array([len(cell) for cell in cells]))
        cells = list(chain.from_iterable(cells))
    if not kinds <= {int, float}:
        # Among rows, the odd one out is what is not a row.
        wanted, what = ((list,), "row") if type(cells[0]) is list else ((int, float), "number")
        index, cell = next(item for item in enumerate(cells) if type(item[1]) not in wanted)
        shown = shortened(json.dumps(cell, ensure_ascii=False))
        raise ValueError(f"holds {shown} at {_position(lengths, index)}, not a {what}.")
    return Ragged(np.array(cells, np.float64 if float in kinds else _integer_type(cells)), lengths)


def _integer_type(cells: list[int]) -> Any:
    low, high = min(cells, default=0), max(cells, default=0)
    if low >= -(2**63) and high < 2**63:
        return np.int64
    if low >= 0 and high < 2**64:
        return np.uint64
    span = f"{shortened(str(low))} to {shortened(str(high))}"
    raise ValueError(f"holds integers from {span}, which no 64-bit type can.")


def _position(lengths: list[NumpyArray], index: int) -> list[int]:
    position = []
    for sizes in reversed(lengths):
        ends = np.cumsum(sizes)
        parent = int(np.searchsorted(ends, index, side="right"))
        position.append(index - int(ends[parent] - sizes[parent]))
        index = parent
    return position[::-1]
