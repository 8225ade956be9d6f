"""Memory for large gradients on the CPU, reused from one training step to the next.

malloc unmaps a large block when it is freed, and the system then zeroes every page of the next
one, which takes as long as computing the gradient. So the last few blocks are kept. They are
marked as free, which lets the system take their pages back whenever it needs them.

A block comes from torch's allocator, so that a gradient can be resized like any other tensor.
"""

import contextlib
import functools
import math
import resource
import sys
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_storage

from logitkit import _native

_MOST_SPARE_BLOCKS = 2

# Older releases of torch cannot move memory from one storage to another.
CAN_REUSE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")

# Oldest first. There is no lock, because a finalizer may run at any point of any thread.
_spare: list[torch.UntypedStorage] = []


class _ReusableStorage(torch.UntypedStorage):
    """A storage that leaves its memory to a later gradient once no tensor uses it."""

    # The function is bound here because a module's names may be gone while Python exits.
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            _give_back(self)


def _made_plain(method: Callable[..., object]) -> Callable[..., object]:
    """Wraps `method` so that it first gives its storage torch's own type, which ends its reuse."""

    def call(storage: torch.UntypedStorage, *arguments: object, **keywords: object) -> object:
        storage.__class__ = torch.UntypedStorage
        return method(storage, *arguments, **keywords)

    return call


# torch pickles, copies, moves and shares only a storage of exactly its own type.
for _name in ("__reduce__", "clone", "cpu", "to"):
    setattr(_ReusableStorage, _name, _made_plain(getattr(torch.UntypedStorage, _name)))
ForkingPickler.register(_ReusableStorage, _made_plain(reduce_storage))  # type: ignore[arg-type]


def fresh(like: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A result on the device of `like`. The extension calls this under an older torch."""
    return torch.empty_strided(shape, strides, dtype=dtype, device=like.device)


def reused(
    like: Tensor, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """A large gradient on the CPU, with dense `strides`. The extension calls this."""
    if not CAN_REUSE:
        return fresh(like, shape, strides, dtype)
    storage = _moved(_take(math.prod(shape) * dtype.itemsize), _ReusableStorage)
    return like.new_empty(0, dtype=dtype).set_(storage, 0, shape, strides)


def _take(nbytes: int) -> torch.UntypedStorage:
    if _address_space_is_limited():
        _spare.clear()
    for block in sorted(_spare, key=torch.UntypedStorage.nbytes):
        if nbytes <= block.nbytes() <= 2 * nbytes:
            with contextlib.suppress(ValueError):  # Another thread took it first.
                _spare.remove(block)
                return block
    return torch.UntypedStorage(nbytes, device="cpu")


def _give_back(storage: torch.UntypedStorage) -> None:
    # The program may have resized the storage, shared it, or fixed its size by calling numpy().
    if (
        storage.nbytes() < _native.smallest_kept_bytes
        or storage.is_shared()
        or not storage.resizable()
    ):
        return
    if _address_space_is_limited():
        _spare.clear()
    elif _native.advise_free_pages(storage.data_ptr(), storage.nbytes()):
        _spare.append(_moved(storage, torch.UntypedStorage))
        del _spare[:-_MOST_SPARE_BLOCKS]


def _moved(storage: torch.UntypedStorage, kind: type[torch.UntypedStorage]) -> torch.UntypedStorage:
    """A new storage that has taken over the memory of `storage`."""
    heir = kind(device="cpu")
    heir._swap_data_ptr_(storage)  # type: ignore[attr-defined]
    return heir


def _address_space_is_limited() -> bool:
    """Such a limit counts a block that is marked as free, so keeping one could starve any code."""
    return _overcommit_is_off() or any(
        resource.getrlimit(limit)[0] != resource.RLIM_INFINITY
        for limit in (resource.RLIMIT_AS, resource.RLIMIT_DATA)
    )


@functools.cache
def _overcommit_is_off() -> bool:
    try:
        return Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2"
    except OSError:
        return False
