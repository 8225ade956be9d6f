"""The largest and smallest values along an axis, and the count of NaN."""

from typing import TYPE_CHECKING

from logitkit import _fakes
from logitkit._arrays import Array
from logitkit._kinds import AXIS, FLAG, FLOATS, optional
from logitkit._operator import OneResult, Operator, Results
from logitkit._topk import TO_CHOSEN_ELEMENTS, ValuesAndIndices, values_and_indices

if TYPE_CHECKING:
    from torch import Tensor


def argmax(input: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """The index of the largest value along `dim`, or without it into the flattened input.

    The first NaN wins, and equal values go to the lowest index. To decode greedily use
    `sample(logits, temperature=0)`, which refuses NaN.
    """
    return _ARGMAX.entry()(input, dim=dim, keepdim=keepdim)


def argmin(input: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """The index of the smallest value, by the rules of `argmax`: here too the first NaN wins."""
    return _ARGMIN.entry()(input, dim=dim, keepdim=keepdim)


def count_nan(input: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """How many values are NaN along `dim`, or in the whole input, as int64."""
    return _COUNT_NAN.entry()(input, dim=dim, keepdim=keepdim)


def max(input: Array, dim: int, keepdim: bool = False) -> ValuesAndIndices:
    """The values at `argmax`, and those indices. Gradients flow to the chosen elements."""
    return values_and_indices(*_MAX.entry()(input, dim=dim, keepdim=keepdim))


def min(input: Array, dim: int, keepdim: bool = False) -> ValuesAndIndices:
    """The values at `argmin`, and those indices. Gradients flow to the chosen elements."""
    return values_and_indices(*_MIN.entry()(input, dim=dim, keepdim=keepdim))


def _fake_search(input: "Tensor", dim: int | None, keepdim: bool) -> "Tensor":
    return _fakes.empty(input, _fakes.reduced(input.shape, dim, keepdim), "int64")


def _fake_extreme(input: "Tensor", dim: int, keepdim: bool, **_: object) -> tuple["Tensor", ...]:
    indices = _fake_search(input, dim, keepdim)
    return _fakes.empty(input, indices.shape), indices


_SEARCH = {"input": FLOATS, "dim": optional(AXIS), "keepdim": FLAG}
_ARGMAX = Operator[OneResult]("argmax", _SEARCH, ["out"], _fake_search)
_ARGMIN = Operator[OneResult]("argmin", _SEARCH, ["out"], _fake_search)
_COUNT_NAN = Operator[OneResult]("count_nan", _SEARCH, ["out"], _fake_search)

_EXTREME = {**_SEARCH, "dim": AXIS}
_MAX = Operator[Results]("max", _EXTREME, ["values", "indices"], _fake_extreme, TO_CHOSEN_ELEMENTS)
_MIN = Operator[Results]("min", _EXTREME, ["values", "indices"], _fake_extreme, TO_CHOSEN_ELEMENTS)
