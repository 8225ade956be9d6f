"""Accepts and allocates torch tensors. torch.compile traces through the accepting half."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from logitkit import _arrays, _errors, _masked, _native
from logitkit._arrays import ArrayLike, NumpyArray
from logitkit._torch import floats, forks

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
# Two huge pages: a smaller tensor need not contain a whole one.
_SMALLEST_ADVISED_BYTES = 4 << 20

_is_transforming = torch._C._are_functorch_transforms_active


def checked(op: str, name: str, tensor: Tensor) -> Tensor:
    """An input that C++ can read, which is a copy only if its memory is not aligned."""
    if not is_compiling() and _native.is_readable(tensor):
        return tensor
    dense(op, name, tensor)
    # Only a plain tensor has an address to look at.
    if is_compiling() or type(tensor) not in PLAIN_TYPES or _is_transforming():
        return tensor
    return aligned(tensor)


def aligned(tensor: Tensor) -> Tensor:
    """A copy if it must be: tensors that are mapped from a checkpoint may begin at any byte."""
    is_aligned = tensor.data_ptr() % min(tensor.itemsize, 8) == 0
    return tensor if is_aligned else forks.call(Tensor.clone, tensor)


def dense(op: str, name: str, tensor: Tensor) -> Tensor:
    """`tensor`, if it is dense memory on a device that we serve."""
    if not is_compiling() and _native.is_readable(tensor):
        return tensor
    _masked.refuse(op, name, tensor)
    if not (tensor.is_cpu or tensor.is_cuda):
        why = f"is on {tensor.device}, but logitkit serves cpu and cuda. Move it to one of them."
        raise _errors.refusal(_errors.ValueError, op, name, str(tensor.device), why)
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout)
        raise _errors.refusal(_errors.TypeError, op, name, kind, f"is {kind}, but must be dense.")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        why = "has a tangent, but forward-mode differentiation is not supported."
        raise _errors.refusal(_errors.ValueError, op, name, None, why)
    return tensor


def as_tensor(
    op: str,
    name: str,
    value: ArrayLike,
    like: Tensor,
    convert: Callable[[str, str, ArrayLike], NumpyArray] = _arrays.as_array,
) -> Tensor:
    """A tensor stays on its device. Anything else goes through `convert` to that of `like`."""
    if isinstance(value, Tensor):
        return checked(op, name, value)
    if is_compiling():
        _masked.refuse(op, name, value)
        holds_floats = convert is _arrays.as_floats and isinstance(value, (list, tuple))
        if holds_floats and floats.is_changing(value):
            return floats.as_tensor(value).to(like.device)
        return torch.as_tensor(
            value, dtype=torch.float64 if holds_floats else None, device=like.device
        )
    array = convert(op, name, value)
    try:
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view("int16").copy()).view(torch.bfloat16).to(like.device)
        # By its code, since NumPy has two types for some integers and torch knows one.
        return torch.from_numpy(array.copy().view(array.dtype.str)).to(like.device)
    except TypeError:
        why = f"has the dtype {array.dtype}, which logitkit does not read."
        raise _errors.refusal(_errors.TypeError, op, name, str(array.dtype), why) from None


def as_output(op: str, name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        kind = type(value).__name__
        why = f"is a {kind}, but must be a tensor, as the input is."
        raise _errors.refusal(_errors.TypeError, op, name, kind, why)
    return dense(op, name, value)


def float_dtype(op: str, name: str, value: Any) -> torch.dtype:
    if isinstance(value, torch.dtype) and value in _FLOATS:
        return value
    why = f"is {value}, but must be torch's float32, float16, bfloat16 or float64."
    raise _errors.refusal(_errors.TypeError, op, name, str(value), why)


def is_autocasting(tensor: Tensor) -> bool:
    return torch.is_autocast_enabled("cuda" if tensor.is_cuda else "cpu")


def empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A dense row-major output on the device of `like`."""
    # torch parses a size that is given by name in two thirds of the time.
    tensor = like.new_empty(size=shape, dtype=dtype)
    return advised(tensor) if shape else tensor


def empty_like(like: Tensor) -> Tensor:
    """An output with the shape, dtype and order of axes of `like`."""
    return advised(torch.empty_like(like))


def workspace(size: int, device_index: int) -> Tensor:
    """Scratch memory on the current stream. The extension calls this."""
    return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device_index))


def advised(tensor: Tensor) -> Tensor:
    """A fresh dense tensor, on huge pages if it is large."""
    # A fake tensor has no memory, and perhaps symbolic sizes.
    if type(tensor) is Tensor and tensor.nbytes >= _SMALLEST_ADVISED_BYTES and tensor.is_cpu:
        _native.advise_huge_pages(tensor)
    return tensor
