"""The k largest values along an axis."""

from typing import TYPE_CHECKING, NamedTuple

from logitkit import _errors, _fakes, _order
from logitkit._arrays import Array, Field
from logitkit._definition import Gradients
from logitkit._kinds import AXIS, FLOATS, INTEGER
from logitkit._operator import Operator, Results

if TYPE_CHECKING:
    from torch import Tensor

# Each value's gradient goes to the element that its index names. max and min do the same.
TO_CHOSEN_ELEMENTS = Gradients(["input"], saves_first=False, saved_results=["indices"])


class ValuesAndIndices(NamedTuple):
    """What `max`, `min` and `topk` return. The indices are int64."""

    values: Field
    indices: Field


def topk(
    input: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """The `k` largest values along `dim` and their indices, from the largest down. Gradients flow.

    NaN ranks above +inf, and equal values go by lowest index. A `k` above the axis's size is a
    ValueError.

    Args:
        largest: If false, the `k` smallest, from the smallest up.
        sorted: Has no effect: the results are always sorted.
    """
    if not largest:
        return values_and_indices(*_order.smallest(_TOPK, input, k, dim))
    try:
        return values_and_indices(*_TOPK.entry()(input, k=k, dim=dim))
    except _errors.TypeError:
        pass  # The kernel refuses integers, which `fallback` serves.
    return values_and_indices(*_TOPK.fallback(input, k=k, dim=dim))


def values_and_indices(values: Field, indices: Field) -> ValuesAndIndices:
    """Backward keeps the indices, so the caller gets a copy that it may change."""
    is_recorded = getattr(values, "requires_grad", False)
    return ValuesAndIndices(values, indices.clone() if is_recorded else indices)


def _fake(input: "Tensor", k: int, dim: int, **_: object) -> tuple["Tensor", "Tensor"]:
    shape = _fakes.top(input.shape, k, dim)
    return _fakes.empty(input, shape), _fakes.empty(input, shape, "int64")


_TOPK = Operator[Results](
    "topk",
    {"input": FLOATS, "k": INTEGER, "dim": AXIS},
    ["values", "indices"],
    _fake,
    TO_CHOSEN_ELEMENTS,
    compose=_order.of_integers,
)
