"""Selects from a table by ids or by a mask. Every id is checked.

Tables have any dtype and strides, and ids any integer type. The result is new memory, of the
table's kind and dtype. A bad id raises IndexError, which names the first in row-major order.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from logitkit import _arrays, _errors, _fakes, _operands, _options
from logitkit._arrays import Array, ArrayLike, Field
from logitkit._definition import Arguments, Gradients
from logitkit._kinds import ARRAY, IDS, INT32, INTEGER, MASK, Kind, optional
from logitkit._operator import OneResult, Operator

if TYPE_CHECKING:
    from torch import Tensor

# What PyTorch adds to a norm before it divides by it.
_NORM_EPSILON = 1e-7


def embedding(
    input: ArrayLike,
    weight: Array,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Array:
    """The rows of `weight`, of shape (V, D), that the ids in `input` name: shape (..., D).

    Args:
        padding_idx: This row, which may be negative, is returned as stored and gets no gradient.
        max_norm: Each named row with a larger norm is first scaled down to it, in `weight` itself.
        norm_type: The p of that p-norm.
        scale_grad_by_freq: Divides each row's gradient by the number of times that it is named.
        sparse: Makes the gradient a sparse tensor.
    """
    if max_norm is not None:
        _limit_norms(input, weight, padding_idx, max_norm, norm_type)
    if (sparse or scale_grad_by_freq) and _arrays.is_tensor(weight):
        import logitkit._torch.sparse as with_torch

        rows = embedding(input, weight.detach(), padding_idx)
        ids = _operands.accept("embedding", "input", input, weight, _arrays.as_ids)
        flags = bool(scale_grad_by_freq), bool(sparse)
        return with_torch.embedding(rows, ids, weight, padding_idx, *flags)  # type: ignore[return-value]
    return _EMBEDDING.entry()(weight, input=input, padding_idx=padding_idx)


def index_select(input: Array, dim: int, index: ArrayLike) -> Array:
    """The slices of `input` along `dim` that `index`, of one axis, names."""
    return _INDEX_SELECT.entry()(input, index=index, dim=dim)


def gather(input: Array, dim: int, index: ArrayLike, *, sparse_grad: bool = False) -> Array:
    """One element of `input` for each id: for dim 1, `input[i, index[i, j]]`.

    `sparse_grad` makes the gradient a sparse tensor.
    """
    if sparse_grad and _arrays.is_tensor(input):
        import logitkit._torch.sparse as with_torch

        elements = gather(input.detach(), dim, index)
        ids = _operands.accept("gather", "index", index, input, _arrays.as_ids)
        return with_torch.gather(elements, input, dim, ids)  # type: ignore[return-value]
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


def _limit_norms(
    input: ArrayLike, weight: Field, padding_idx: int | None, max_norm: float, norm_type: float
) -> None:
    """Scales down the named rows of `weight` whose norm is above `max_norm`."""
    op = "embedding"
    limit, p = (
        _options.number(op, "max_norm", max_norm),
        _options.number(op, "norm_type", norm_type),
    )
    if isinstance(weight, (list, tuple)):
        why = "is a list, but max_norm changes it in place, so it must be an array or a tensor."
        raise _errors.refusal(_errors.TypeError, op, "weight", type(weight).__name__, why)
    table: Field = (
        weight.detach() if _arrays.is_tensor(weight) else _arrays.as_output(op, "weight", weight)
    )
    rows = embedding(input, table, padding_idx)
    if not _operands.holds_floats(rows):
        why = f"has the dtype {rows.dtype}, but max_norm needs floats."
        raise _errors.refusal(_errors.TypeError, op, "weight", str(rows.dtype), why)
    if 0 in rows.shape or table.shape[0] == 0:
        return
    library = _operands.library(table)
    ids = _operands.accept(op, "input", input, table, _arrays.as_ids)
    ids = _operands.cast(ids, library.int64).reshape(-1)
    # Under deferred checks a bad id has raised nothing yet. It must leave the table as it is.
    are_good = ((ids >= 0) & (ids < table.shape[0])).all()
    ids = ids * are_good
    rows = _operands.cast(table[ids], library.float64 if rows.itemsize == 8 else library.float32)
    norms = library.linalg.norm(rows, p, 1, True)
    scales = library.where((norms > limit) & are_good, limit / (norms + _NORM_EPSILON), 1)
    table[ids] = _operands.cast(rows * scales, table.dtype)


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
