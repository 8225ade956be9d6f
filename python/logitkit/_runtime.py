"""Threads, deferred checks, and what the build can do."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from logitkit import _native, _options


@dataclass(frozen=True)
class Info:
    """What this build can do on this machine."""

    version: str
    simd_target: str
    simd_targets: tuple[str, ...]
    num_threads: int
    built_with_cuda: bool
    cuda_devices: tuple[str, ...]
    metal_fallback: str = ""
    """Why calls on "mps" compute through the CPU, if its kernels failed their self-test."""


def info() -> Info:
    """The version, the SIMD target in use, the number of threads, and the GPUs."""
    return Info(**_native.info())


def set_num_threads(n: int) -> None:
    """Sets the threads of every later CPU call. Results do not depend on it.

    0 restores the default: torch's threads for tensors, and for NumPy arrays as many as the
    process's affinity and cgroup quota allow.
    """
    _native.set_num_threads(_options.integer("set_num_threads", "n", n, bits=32))


@contextmanager
def deferred_checks() -> Iterator[None]:
    """Within it, this thread's calls never wait for the GPU, and do not raise for a bad id.

    The id gives NaN or -1 in its place, and `check` raises. Leaving the block does not check.
    """
    before = _native.swap_deferred_checks(True)
    try:
        yield
    finally:
        _native.swap_deferred_checks(before)


def check() -> None:
    """Waits for the GPU, then raises and forgets this thread's first deferred error, if any."""
    _native.check()
