"""Memory for large gradients on the CPU, reused from one training step to the next.

malloc unmaps a large block when it is freed, and the system then zeroes every page of the next
one, which takes as long as computing the gradient. So the last few blocks are kept. They
are marked as free, which lets the system take their pages back whenever it needs them.
"""

import contextlib
import math
import mmap
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from logitkit._torch import tensors

# glibc reuses smaller blocks itself.
_SMALLEST_KEPT_BYTES = 32 << 20
_MOST_SPARE_BLOCKS = 2

# Oldest first. There is no lock, because a finalizer may run at any point of any thread.
_spare: list[mmap.mmap] = []


def empty(like: Tensor, size: Sequence[int], order: list[int]) -> Tensor:
    """An output with the dtype and device of `like`, whose axes lie in memory in `order`."""
    if _is_kept(like, math.prod(size)):
        return _in_a_block(like, torch.empty_permuted(size, order, device="meta"))
    return tensors.advised(torch.empty_permuted(size, order, dtype=like.dtype, device=like.device))


def empty_like(like: Tensor) -> Tensor:
    """An output with the shape, dtype and order of axes of `like`."""
    if _is_kept(like, like.numel()):
        return _in_a_block(like, torch.empty_like(like, device="meta"))
    return tensors.empty_like(like)


def _is_kept(like: Tensor, count: int) -> bool:
    # A fake tensor has no memory, and perhaps symbolic sizes.
    return (
        type(like) in tensors.PLAIN_TYPES
        and count * like.itemsize >= _SMALLEST_KEPT_BYTES
        and like.is_cpu
        and hasattr(mmap, "MADV_FREE")
    )


def _in_a_block(like: Tensor, layout: Tensor) -> Tensor:
    nbytes = layout.numel() * like.itemsize
    block = _take(nbytes)
    # The storage holds this array for as long as any tensor uses the memory.
    owner = np.frombuffer(block, np.uint8, nbytes)
    weakref.finalize(owner, _give_back, block).atexit = False
    storage = torch.from_numpy(owner).untyped_storage()
    return like.new_empty(0).set_(storage, 0, layout.shape, layout.stride())


def _take(nbytes: int) -> mmap.mmap:
    for block in _spare[::-1]:
        if nbytes <= len(block) <= 2 * nbytes:
            with contextlib.suppress(ValueError):  # Another thread took it first.
                _spare.remove(block)
                return block
    try:
        block = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as cause:
        raise MemoryError(f"cannot allocate a gradient of {nbytes} bytes: {cause}") from None
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _give_back(block: mmap.mmap) -> None:
    with contextlib.suppress(OSError):  # A block that cannot be marked as free is not kept.
        block.madvise(mmap.MADV_FREE)
        _spare.append(block)
    del _spare[:-_MOST_SPARE_BLOCKS]
