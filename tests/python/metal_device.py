"""A Metal device for the tests: torch's "mps" on a Mac, and elsewhere the host stand-in.

On the stand-in, the extension takes CPU tensors for Metal's, and a fake of the library that
torch.mps.compile_shader returns runs the kernels. Everything between the two is the real launcher.
"""

import contextlib
import ctypes
import functools
import sys

import torch

from logitkit import _native
from logitkit._torch import metal

IS_REAL = sys.platform == "darwin"
DEVICE = "mps" if IS_REAL else "cpu"


class _Dispatch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_char_p),
        ("buffers", ctypes.POINTER(ctypes.c_void_p)),
        ("buffer_count", ctypes.c_int32),
        ("written", ctypes.c_uint32),
        ("arguments", ctypes.POINTER(ctypes.c_int64)),
        ("argument_bytes", ctypes.c_size_t),
        ("groups", ctypes.c_int32),
        ("group_threads", ctypes.c_int32),
    )


class _FakeLibrary:
    """It takes what torch's does: tensors, a list of integers, and the grid in threads."""

    def __init__(self, build, source):
        assert source == (build / "metal/logitkit.metal").read_text()
        self._run = ctypes.PyDLL(f"{build}/tests/metal/libmetal_standin.so").logitkit_standin_run
        self._run.restype = ctypes.c_char_p

    def __getattr__(self, name):
        return functools.partial(self._launch, name)

    def _launch(self, name, *arguments, threads, group_size):
        *tensors, words = arguments
        groups, left_over = divmod(threads, group_size)
        assert left_over == 0
        assert all(tensor.numel() > 0 for tensor in tensors)
        buffers = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
        packed = (ctypes.c_int64 * len(words))(*words)
        dispatch = _Dispatch(
            name.encode(), buffers, len(tensors), 0, packed, 8 * len(words), groups, group_size
        )
        failure = self._run(ctypes.byref(dispatch))
        assert failure is None, failure


def is_usable():
    """A virtual Mac may report a GPU on which nothing can be allocated."""
    try:
        return torch.ones(2, device=DEVICE).sum().item() == 2
    except (RuntimeError, AssertionError):
        return False


def prepare(build):
    """It is never undone, because each thread keeps its Metal context."""
    if not IS_REAL:
        metal._DEVICE = DEVICE
        torch.mps.compile_shader = functools.partial(_FakeLibrary, build)


@contextlib.contextmanager
def on_metal():
    _native.let_cpu_stand_in_for_metal(not IS_REAL)
    try:
        yield
    finally:
        _native.let_cpu_stand_in_for_metal(False)
