"""The largest and smallest values along an axis, and the count of NaN."""

from typing import Any

import numpy as np

from logitkit import _arrays, _axis, _native
from logitkit._arrays import ArrayLike
from logitkit._axis import Array, ValuesAndIndices


def argmax(input: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """The index of the largest value along `dim`, or without it into the flattened input.

    The first NaN wins, and equal values go to the lowest index. To decode greedily use
    `sample(logits, temperature=0)`, which refuses NaN.
    """
    indices: Array = _search("argmax", input, dim, keepdim)
    return indices


def argmin(input: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """The index of the smallest value, by the rules of `argmax`: here too the first NaN wins."""
    indices: Array = _search("argmin", input, dim, keepdim)
    return indices


def count_nan(input: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    """How many values are NaN along `dim`, or in the whole input, as int64."""
    counts: Array = _search("count_nan", input, dim, keepdim)
    return counts


def max(input: Array, dim: int, keepdim: bool = False) -> ValuesAndIndices:
    """The values at `argmax`, and those indices. Gradients flow to the chosen elements."""
    return _extreme("max", input, dim, keepdim)


def min(input: Array, dim: int, keepdim: bool = False) -> ValuesAndIndices:
    """The values at `argmin`, and those indices. Gradients flow to the chosen elements."""
    return _extreme("min", input, dim, keepdim)


def _search(op: str, input: ArrayLike, dim: int | None, keepdim: bool) -> Any:
    if dim is not None:
        dim = _axis.axis(op, dim)
    if _arrays.is_tensor(input):
        import logitkit._torch.argmax as with_torch

        return with_torch.search(input, op, dim, bool(keepdim))
    array = _arrays.as_floats(op, "input", input)
    # A decode loop's case comes first, as a microsecond shows there.
    is_last = dim == -1 and not keepdim
    out = np.empty(
        array.shape[:-1] if is_last else _axis.reduced_shape(array.shape, dim, keepdim), np.int64
    )
    getattr(_native, op)(array, out, dim)
    return out


def _extreme(op: str, input: ArrayLike, dim: int, keepdim: bool) -> ValuesAndIndices:
    dim = _axis.axis(op, dim)
    if _arrays.is_tensor(input):
        import logitkit._torch.argmax as with_torch

        return ValuesAndIndices(*with_torch.extreme(input, op, dim, bool(keepdim)))
    array = _arrays.as_floats(op, "input", input)
    shape = _axis.reduced_shape(array.shape, dim, keepdim)
    result = ValuesAndIndices(np.empty(shape, array.dtype), np.empty(shape, np.int64))
    getattr(_native, op)(array, *result, dim)
    return result
