"""Selects from a table by ids or by a mask. Every id is checked.

Tables have any dtype and strides, and ids any integer type. The result is new memory, of the
table's kind and dtype. A bad id raises IndexError, which names the first in row-major order.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from logitkit import _errors, _fakes
from logitkit._arrays import Array, ArrayLike
from logitkit._definition import Arguments, Gradients
from logitkit._kinds import ARRAY, IDS, INT32, INTEGER, MASK, Kind, optional
from logitkit._operator import OneResult, Operator

if TYPE_CHECKING:
    from torch import Tensor


def embedding(input: ArrayLike, weight: Array, padding_idx: int | None = None) -> Array:
    """The rows of `weight`, of shape (V, D), that the ids in `input` name: shape (..., D).

    The row `padding_idx`, which may be negative, is returned as stored and gets no gradient.
    """
    return _EMBEDDING.entry()(weight, input=input, padding_idx=padding_idx)


def index_select(input: Array, dim: int, index: ArrayLike) -> Array:
    """The slices of `input` along `dim` that `index`, of one axis, names."""
    return _INDEX_SELECT.entry()(input, index=index, dim=dim)


def gather(input: Array, dim: int, index: ArrayLike) -> Array:
    """One element of `input` for each id: for dim 1, `input[i, index[i, j]]`."""
    return _GATHER.entry()(input, index=index, dim=dim)


def index(input: Array, key: ArrayLike) -> Array:
    """`input[key]` for one int, array of ids or bool mask. Negative ids count from the end.

    A mask has the shape of the leading axes. uint8 is refused, since it could be meant as either.
    """
    if key is None or key is Ellipsis or isinstance(key, (tuple, slice)):
        why = f"is {key!r}, but must be one int, or one list or array of ids or bools."
        raise _errors.refusal(_errors.TypeError, "index", "key", type(key).__name__, why)
    return _INDEX.entry()(input, key=key)


def masked_select(input: Array, mask: ArrayLike) -> Array:
    """The elements where `mask`, bool or uint8, is set, in row-major order. The two broadcast."""
    return _MASKED_SELECT.entry()(input, mask=mask)


def _move_key(input: "Tensor", key: "Tensor", **_: object) -> Arguments:
    """As in torch's own indexing, a key on the CPU goes with a table on any device."""
    return {"key": key.to(input.device)} if key.is_cpu and not input.is_cpu else {}


def _count_of_mask() -> int:
    import torch

    return torch.library.get_ctx().new_dynamic_size()  # type: ignore[return-value]


def _fake_embedding(weight: "Tensor", input: "Tensor", **_: object) -> "Tensor":
    return _fakes.empty(weight, (*input.shape, *weight.shape[1:]))


def _fake_index_select(input: "Tensor", index: "Tensor", dim: int, **_: object) -> "Tensor":
    return _fakes.empty(input, _fakes.resized(input.shape, dim, index.numel()))


def _fake_gather(input: "Tensor", index: "Tensor", **_: object) -> "Tensor":
    return _fakes.empty(input, index.shape)


def _fake_index(input: "Tensor", key: "Tensor", **_: object) -> "Tensor":
    if str(key.dtype) == "torch.bool":
        return _fakes.empty(input, (_count_of_mask(), *input.shape[key.dim() :]))
    return _fakes.empty(input, (*key.shape, *input.shape[1:]))


def _fake_masked_select(input: "Tensor", **_: object) -> "Tensor":
    return _fakes.empty(input, (_count_of_mask(),))


def _define(
    name: str,
    parameters: dict[str, Kind],
    fake: Callable[..., object],
    prepare: Callable[..., Arguments] | None = None,
) -> Operator[OneResult]:
    # The table is not saved, so it may be freed, or changed in place, before backward.
    gradients = Gradients([next(iter(parameters))], saves_first=False)
    return Operator(name, parameters, ["out"], fake, gradients, prepare=prepare)


# embedding reads a table at any alignment, which spares copying that of a mapped checkpoint.
_TABLE = ARRAY._replace(needs_alignment=False)
_ALONG_DIM = {"input": ARRAY, "index": IDS, "dim": INT32}

_EMBEDDING = _define(
    "embedding", {"weight": _TABLE, "input": IDS, "padding_idx": optional(INTEGER)}, _fake_embedding
)
_INDEX_SELECT = _define("index_select", _ALONG_DIM, _fake_index_select)
_GATHER = _define("gather", _ALONG_DIM, _fake_gather)
_INDEX = _define("index", {"input": ARRAY, "key": IDS}, _fake_index, _move_key)
_MASKED_SELECT = _define("masked_select", {"input": ARRAY, "mask": MASK}, _fake_masked_select)
