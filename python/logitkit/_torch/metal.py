"""Launches the Metal kernels on torch's "mps" queue. The extension calls everything here.

A buffer is a tensor's storage, and offsets and sizes are in bytes.
"""

import functools
import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, UntypedStorage

from logitkit import _runtime

_DEVICE = "mps"
_library: object = None


def compile_source(source: str) -> None:
    global _library
    if _library is None:
        _library = torch.mps.compile_shader(source)


@functools.cache
def _kernel(name: str) -> Callable[..., None]:
    kernel: Callable[..., None] = getattr(_library, name)
    return kernel


def launch(
    name: str, buffers: Sequence[UntypedStorage], arguments: bytes, groups: int, group_threads: int
) -> None:
    tensors = {buffer: _as_bytes(buffer) for buffer in dict.fromkeys(buffers)}
    # torch binds a list of integers as a copy of their 64-bit values.
    words = memoryview(arguments).cast("q").tolist()
    _kernel(name)(
        *(tensors[buffer] for buffer in buffers),
        words,
        threads=groups * group_threads,
        group_size=group_threads,
    )


def allocate(size: int) -> UntypedStorage:
    return torch.empty(size, dtype=torch.uint8, device=_DEVICE).untyped_storage()


def upload(buffer: UntypedStorage, offset: int, memory: memoryview) -> None:
    _as_bytes(buffer).narrow(0, offset, len(memory)).copy_(_on_host(memory))


def download(buffer: UntypedStorage, offset: int, memory: memoryview) -> None:
    # torch copies from MPS only to an address that is a multiple of 4, which `memory` need not be.
    _on_host(memory).copy_(_as_bytes(buffer).narrow(0, offset, len(memory)).cpu())


def view(
    buffer: UntypedStorage,
    offset: int,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
) -> Tensor:
    empty = torch.empty(0, dtype=dtype, device=_DEVICE)
    return empty.set_(buffer, offset // dtype.itemsize, shape, strides)


def _as_bytes(buffer: UntypedStorage) -> Tensor:
    # An empty storage has no Metal buffer, and every argument of a kernel needs one.
    buffer = buffer if buffer.nbytes() > 0 else allocate(1)
    return view(buffer, 0, torch.uint8, [buffer.nbytes()], [1])


def _on_host(memory: memoryview) -> Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)


_warned: set[str] = set()


def warn_once_of_a_fallback() -> None:
    if (reason := _runtime.info().metal_fallback) and reason not in _warned:
        _warned.add(reason)
        warnings.warn(f"logitkit: {reason}", RuntimeWarning, stacklevel=2)
