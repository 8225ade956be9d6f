"""The largest and smallest values along an axis, and the count of NaN."""

from typing import TYPE_CHECKING, overload

import numpy as np

from logitkit import _arrays, _errors, _fakes, _operands, _order
from logitkit._arrays import Array, ArrayLike, Field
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
    # The kernel refuses integers, which `fallback` serves. So floats pay for no test of the dtype.
    try:
        return _ARGMAX.entry()(input, dim=dim, keepdim=keepdim)
    except _errors.TypeError:
        pass
    return _ARGMAX.fallback(input, dim=dim, keepdim=keepdim)


def argmin(input: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """The index of the smallest value, by the rules of `argmax`: here too the first NaN wins."""
    try:
        return _ARGMIN.entry()(input, dim=dim, keepdim=keepdim)
    except _errors.TypeError:
        pass
    return _ARGMIN.fallback(input, dim=dim, keepdim=keepdim)


def count_nan(input: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """How many values are NaN along `dim`, or in the whole input, as int64."""
    return _COUNT_NAN.entry()(input, dim=dim, keepdim=keepdim)


@overload
def max(input: Array, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@overload
def max(input: Array, dim: Array | None = None, keepdim: bool = False) -> Array: ...
@overload
def max(input: Array, *, other: ArrayLike) -> Array: ...
def max(
    input: Array,
    dim: int | Array | None = None,
    keepdim: bool = False,
    *,
    other: "ArrayLike | None" = None,
) -> ValuesAndIndices | Array:
    """The values at `argmax` along `dim`, and those indices. Gradients flow to the chosen elements.

    Without `dim` it returns the largest value alone, and elements that tie share its gradient. With
    a second array, as `other` or in the place of `dim`, it returns the larger of each pair.
    """
    if type(dim) is int and other is None:
        try:
            return values_and_indices(*_MAX.entry()(input, dim=dim, keepdim=keepdim))
        except _errors.TypeError:
            pass
    return _extreme(_MAX, input, dim, keepdim, other)


@overload
def min(input: Array, dim: int, keepdim: bool = False) -> ValuesAndIndices: ...
@overload
def min(input: Array, dim: Array | None = None, keepdim: bool = False) -> Array: ...
@overload
def min(input: Array, *, other: ArrayLike) -> Array: ...
def min(
    input: Array,
    dim: int | Array | None = None,
    keepdim: bool = False,
    *,
    other: "ArrayLike | None" = None,
) -> ValuesAndIndices | Array:
    """The smallest values, in the forms of `max`."""
    if type(dim) is int and other is None:
        try:
            return values_and_indices(*_MIN.entry()(input, dim=dim, keepdim=keepdim))
        except _errors.TypeError:
            pass
    return _extreme(_MIN, input, dim, keepdim, other)


def _extreme(
    operator: Operator[Results], input: Array, dim: Field, keepdim: bool, other: Field
) -> ValuesAndIndices | Array:
    """Every form of max and min."""
    op = operator.definition.op
    if other is None and _is_second_array(input, dim, keepdim):
        dim, other = None, dim
    if other is not None:
        if dim is not None or keepdim:
            why = "is given together with dim or keepdim, but no axis is reduced then."
            raise _errors.refusal(_errors.TypeError, op, "other", None, why)
        return _order.elementwise(op, input, other)
    if dim is not None:
        return values_and_indices(*operator.fallback(input, dim=dim, keepdim=keepdim))
    array = _operands.accept(op, "input", input)
    if 0 in array.shape:
        why = f"has shape {tuple(array.shape)}, so it is empty and has no element to pick."
        raise _errors.refusal(_errors.ValueError, op, "input", str(tuple(array.shape)), why)
    if _operands.holds_floats(array) and not isinstance(array, np.ndarray):
        value = array.max() if op == "max" else array.min()  # It shares the gradient among ties.
    else:
        value, _ = operator.fallback(array.reshape(-1), dim=0, keepdim=False)
    result: Array = value.reshape((1,) * array.ndim) if keepdim else value
    return result


def _is_second_array(input: Field, dim: Field, keepdim: bool) -> bool:
    """Beside floats, or with `keepdim`, an array of one integer names an axis."""
    if not (_arrays.is_tensor(dim) or isinstance(dim, np.ndarray)):
        return False
    is_one_number = dim.numel() == 1 if _arrays.is_tensor(dim) else dim.ndim == 0
    may_be_axis = is_one_number and _operands.holds_integers(dim)
    return not may_be_axis or (_operands.holds_integers(input) and not keepdim)


def _fake_search(input: "Tensor", dim: int | None, keepdim: bool) -> "Tensor":
    return _fakes.empty(input, _fakes.reduced(input.shape, dim, keepdim), "int64")


def _fake_extreme(input: "Tensor", dim: int, keepdim: bool, **_: object) -> tuple["Tensor", ...]:
    indices = _fake_search(input, dim, keepdim)
    return _fakes.empty(input, indices.shape), indices


_SEARCH = {"input": FLOATS, "dim": optional(AXIS), "keepdim": FLAG}
_ARGMAX = Operator[OneResult]("argmax", _SEARCH, ["out"], _fake_search, compose=_order.of_integers)
_ARGMIN = Operator[OneResult]("argmin", _SEARCH, ["out"], _fake_search, compose=_order.of_integers)
_COUNT_NAN = Operator[OneResult]("count_nan", _SEARCH, ["out"], _fake_search)

_EXTREME = {**_SEARCH, "dim": AXIS}
_MAX, _MIN = (
    Operator[Results](
        name,
        _EXTREME,
        ["values", "indices"],
        _fake_extreme,
        TO_CHOSEN_ELEMENTS,
        compose=_order.of_integers,
    )
    for name in ("max", "min")
)
