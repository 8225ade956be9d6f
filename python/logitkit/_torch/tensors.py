"""Checks tensors, and converts other values to them. torch.compile traces through all of it."""

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from logitkit import _arrays, _errors, _masked, _native
from logitkit._kinds import Convert, Kind
from logitkit._torch import floats, forks

_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_is_transforming = torch._C._are_functorch_transforms_active


def accept(op: str, name: str, value: object, kind: Kind, first: object) -> object:
    """Converts an argument of a call whose first argument is the tensor `first`."""
    if kind.form == "array":
        assert isinstance(first, Tensor)
        if kind.needs_alignment or not isinstance(value, Tensor):
            return as_tensor(op, name, value, first, kind.convert)
        return dense(op, name, value)
    if kind.form == "output":
        return as_output(op, name, value)
    refuse_tangent(op, name, value)
    return (float_dtype if kind.form == "dtype" else kind.convert)(op, name, value)


def checked(op: str, name: str, tensor: Tensor) -> Tensor:
    """An input that C++ can read. It is a copy only if its memory is not aligned."""
    dense(op, name, tensor)
    # Only a plain tensor has an address to look at.
    if is_compiling() or type(tensor) not in PLAIN_TYPES or _is_transforming():
        return tensor
    return aligned(tensor)


def aligned(tensor: Tensor) -> Tensor:
    """Copies a misaligned tensor. One that is mapped from a checkpoint may begin at any byte."""
    is_aligned = tensor.data_ptr() % min(tensor.itemsize, 8) == 0
    return tensor if is_aligned else forks.call(Tensor.clone, tensor)


def dense(op: str, name: str, tensor: Tensor) -> Tensor:
    """`tensor`, if it is dense memory on a device that we serve."""
    _masked.refuse(op, name, tensor)
    if not (tensor.is_cpu or tensor.is_cuda or tensor.is_mps):
        why = f"is on {tensor.device}, but logitkit serves cpu, cuda and mps. Move it to one."
        raise _errors.refusal(_errors.ValueError, op, name, str(tensor.device), why)
    if tensor.layout is not torch.strided or tensor.is_nested:
        kind = "nested" if tensor.is_nested else str(tensor.layout)
        raise _errors.refusal(_errors.TypeError, op, name, kind, f"is {kind}, but must be dense.")
    return tensor


def has_tangent(value: object) -> bool:
    is_possible = forward_ad._current_level >= 0 and isinstance(value, Tensor)
    return is_possible and forward_ad.unpack_dual(value).tangent is not None


def refuse_tangent(op: str, name: str, value: object) -> None:
    if has_tangent(value):
        why = "has a tangent, but forward-mode differentiation is not supported for it."
        raise _errors.refusal(_errors.ValueError, op, name, None, why)


def as_tensor(
    op: str,
    name: str,
    value: object,
    like: Tensor,
    convert: Convert = _arrays.as_array,
) -> Tensor:
    """A tensor stays on its device. Anything else goes through `convert` to that of `like`."""
    if isinstance(value, Tensor):
        return checked(op, name, value)
    widest = torch.float32 if like.is_mps else torch.float64
    if is_compiling():
        _masked.refuse(op, name, value)
        holds_floats = convert is _arrays.as_floats and isinstance(value, (list, tuple))
        if holds_floats and floats.is_changing(value):
            return floats.as_tensor(value).to(like.device, widest)
        return torch.as_tensor(value, dtype=widest if holds_floats else None, device=like.device)
    array = np.asarray(convert(op, name, value))
    try:
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view("int16").copy()).view(torch.bfloat16).to(like.device)
        # NumPy has two types for some integers, and torch knows only the one that `str` names.
        tensor = torch.from_numpy(array.copy().view(array.dtype.str))
        return tensor.to(like.device, widest if tensor.dtype == torch.float64 else tensor.dtype)
    except TypeError:
        why = f"has the dtype {array.dtype}, which logitkit does not read."
        raise _errors.refusal(_errors.TypeError, op, name, str(array.dtype), why) from None


def as_output(op: str, name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        kind = type(value).__name__
        why = f"is a {kind}, but must be a tensor, as the input is."
        raise _errors.refusal(_errors.TypeError, op, name, kind, why)
    refuse_tangent(op, name, value)
    return dense(op, name, value)


def float_dtype(op: str, name: str, value: object) -> torch.dtype:
    if isinstance(value, torch.dtype) and value in _FLOATS:
        return value
    why = f"is {value}, but must be torch's float32, float16, bfloat16 or float64."
    raise _errors.refusal(_errors.TypeError, op, name, str(value), why)


def requires_grad(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def may_change_in_place(*values: Tensor | None) -> bool:
    """Whether the tensors are plain memory, and neither autograd nor a compiler is watching."""
    if is_compiling() or not _native.are_plain(*values):
        return False
    return not (torch.is_grad_enabled() and any(map(requires_grad, values)))


def workspace(size: int, device_index: int) -> Tensor:
    """Scratch memory on the current stream. The extension calls this under an older torch."""
    return torch.empty(size, dtype=torch.uint8, device=torch.device("cuda", device_index))
