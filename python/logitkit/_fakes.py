"""Building blocks of the fake kernels, which tell torch.compile the shapes of results.

They give some shape even for a wrong axis or size, so that C++ words the error when the graph runs.
"""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def empty(
    like: "Tensor", shape: Sequence[int], dtype: "str | torch.dtype | None" = None
) -> "Tensor":
    """A row-major tensor on the device of `like`, and by default of its dtype."""
    found = getattr(sys.modules["torch"], dtype) if isinstance(dtype, str) else dtype
    return like.new_empty(shape, dtype=found)


def empty_like(input: "Tensor", **_: object) -> "Tensor":
    """A tensor with the shape, dtype and order of axes of `input`."""
    return empty_in_order(input, input.shape, axis_order(input))


def empty_in_order(like: "Tensor", shape: Sequence[int], order: Sequence[int] | None) -> "Tensor":
    import torch

    if order is None:
        return like.new_empty(shape)
    return torch.empty_permuted(shape, list(order), dtype=like.dtype, device=like.device)


def axis_order(tensor: "Tensor") -> list[int] | None:
    """The axes from the longest stride to the shortest; None if it is row-major or expanded."""
    if tensor.is_contiguous():
        return None
    axes = list(zip(tensor.stride(), tensor.shape, strict=True))
    if any(stride == 0 and size > 1 for stride, size in axes):
        return None
    return sorted(range(len(axes)), key=axes.__getitem__, reverse=True)


def real_dtype(tensor: "Tensor") -> str:
    """The dtype that arithmetic on `tensor` is done in."""
    return "float64" if tensor.itemsize == 8 else "float32"


def resized(shape: Sequence[int], dim: int, size: int | None) -> list[int]:
    """`shape` with `size` along `dim`, or without that axis if `size` is None."""
    sizes = list(shape)
    if -len(sizes) <= dim < len(sizes):
        if size is None:
            del sizes[dim]
        else:
            sizes[dim] = size
    return sizes


def reduced(shape: Sequence[int], dim: int | None, keepdim: bool) -> list[int]:
    if dim is None:
        return [1] * len(shape) if keepdim else []
    return resized(shape, dim, 1 if keepdim else None)


def top(shape: Sequence[int], k: int, dim: int) -> list[int]:
    """The shape of the `k` largest along `dim`."""
    if not -len(shape) <= dim < len(shape):
        return [0] if k == 0 else list(shape)
    return resized(shape, dim, k if 0 <= k <= shape[dim] else 0)
