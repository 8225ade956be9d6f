"""Selects from a table by ids or by a mask. Every id is checked.

Tables have any dtype and strides, and ids any integer type. The result is new memory, of the
table's kind and dtype. A bad id raises IndexError, which names the first in row-major order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from logitkit import _arrays, _errors, _native, _options
from logitkit._arrays import ArrayLike, NumpyArray


def embedding(input: ArrayLike, weight: ArrayLike, padding_idx: int | None = None) -> Any:
    """The rows of `weight`, of shape (V, D), that the ids in `input` name: shape (..., D).

    The row `padding_idx`, which may be negative, is returned as stored and gets no gradient.
    """
    if padding_idx is not None:
        padding_idx = _options.integer("embedding", "padding_idx", padding_idx)
    return _select("embedding", "weight", weight, "input", input, padding_idx)


def index_select(input: ArrayLike, dim: int, index: ArrayLike) -> Any:
    """The slices of `input` along `dim` that `index`, of one axis, names."""
    dim = _options.integer("index_select", "dim", dim, bits=32)
    return _select("index_select", "input", input, "index", index, dim)


def gather(input: ArrayLike, dim: int, index: ArrayLike) -> Any:
    """One element of `input` for each id: for dim 1, `input[i, index[i, j]]`."""
    dim = _options.integer("gather", "dim", dim, bits=32)
    return _select("gather", "input", input, "index", index, dim)


def index(input: ArrayLike, key: ArrayLike) -> Any:
    """`input[key]` for one int, array of ids or bool mask. Negative ids count from the end.

    A mask has the shape of the leading axes. uint8 is refused, since it could be meant as either.
    """
    if key is None or key is Ellipsis or isinstance(key, (tuple, slice)):
        why = f"is {key!r}, but must be one int, or one list or array of ids or bools."
        raise _errors.refusal(_errors.TypeError, "index", "key", type(key).__name__, why)
    return _select("index", "input", input, "key", key, None)


def masked_select(input: ArrayLike, mask: ArrayLike) -> Any:
    """The elements where `mask`, bool or uint8, is set, in row-major order. The two broadcast."""
    return _select("masked_select", "input", input, "mask", mask, None, _as_mask)


def _select(
    op: str,
    table_name: str,
    table: ArrayLike,
    ids_name: str,
    ids: ArrayLike,
    option: int | None,
    convert: Callable[[str, str, ArrayLike], NumpyArray] = _arrays.as_ids,
) -> Any:
    if _arrays.is_tensor(table):
        import logitkit._torch.ids as with_torch

        return with_torch.select(op, table_name, table, ids_name, ids, option, convert)
    table = _arrays.as_array(op, table_name, table)
    return getattr(_native, op)(table, convert(op, ids_name, ids), option, _empty)


def _as_mask(op: str, name: str, value: ArrayLike) -> NumpyArray:
    """as_array, except that an empty list holds bools."""
    array = _arrays.as_array(op, name, value)
    return array.astype(bool) if isinstance(value, (list, tuple)) and array.size == 0 else array


def _empty(table: NumpyArray, shape: Sequence[int]) -> NumpyArray:
    return np.empty(shape, table.dtype)
