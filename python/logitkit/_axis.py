"""What the operators along one axis share: their results' shapes and types.

A shape is computed even for an axis or a size that is wrong, since C++ words those errors.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from logitkit import _errors, _options
from logitkit._arrays import NumpyArray

if TYPE_CHECKING:
    import torch


Array = TypeVar("Array", NumpyArray, "torch.Tensor")


class ValuesAndIndices(NamedTuple):
    """What `max`, `min` and `topk` return. The indices are int64."""

    values: Any
    indices: Any


def axis(op: str, dim: Any) -> int:
    if type(dim) is int and -64 < dim < 64:
        return dim
    if isinstance(dim, bool):
        why = f"is {dim}, but must be an integer."
        raise _errors.refusal(_errors.TypeError, op, "dim", dim, why)
    return _options.integer(op, "dim", dim, bits=32)


def reduced_shape(shape: Sequence[int], dim: int | None, keepdim: bool) -> list[int]:
    if dim is None:
        return [1] * len(shape) if keepdim else []
    sizes = list(shape)
    if -len(sizes) <= dim < len(sizes):
        if keepdim:
            sizes[dim] = 1
        else:
            del sizes[dim]
    return sizes


def topk_shape(shape: Sequence[int], k: int, dim: int) -> list[int]:
    sizes = list(shape)
    if not sizes:
        return [0] if k == 0 else []
    if -len(sizes) <= dim < len(sizes):
        sizes[dim] = k if 0 <= k <= sizes[dim] else 0
    return sizes
