"""Accepts NumPy arrays, and whatever NumPy makes an array of. Nothing here imports torch."""

import sys
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, TypeVar

import numpy as np
from numpy import typing as npt

from logitkit import _errors, _masked

if TYPE_CHECKING:
    import torch

NumpyArray: TypeAlias = npt.NDArray[Any]
# A function returns the kind of array that it is given.
Array = TypeVar("Array", NumpyArray, "torch.Tensor")
# An array, a tensor, a number, or nested lists of numbers.
ArrayLike: TypeAlias = "npt.ArrayLike | torch.Tensor"
DTypeLike: TypeAlias = "npt.DTypeLike | torch.dtype | None"
# An array or a tensor in a NamedTuple, which cannot be generic before Python 3.11.
Field: TypeAlias = Any

FLOAT_NAMES = ("float32", "float16", "bfloat16", "float64")


def is_tensor(value: object) -> "TypeGuard[torch.Tensor]":
    if type(value) is np.ndarray:
        return False
    module = sys.modules.get("torch")
    return module is not None and isinstance(value, module.Tensor)


def is_autocasting(tensor: "torch.Tensor") -> bool:
    kind = "cuda" if tensor.is_cuda else "mps" if tensor.is_mps else "cpu"
    return bool(sys.modules["torch"].is_autocast_enabled(kind))


def as_array(op: str, name: str, value: object) -> NumpyArray:
    """`value` as an array that C++ can read. A misaligned or byte-swapped one is copied."""
    array = value if type(value) is np.ndarray else _convert(op, name, value)
    if array.dtype.isnative and array.flags.aligned:
        return array
    return array.astype(array.dtype.newbyteorder("="))


def as_ids(op: str, name: str, value: object) -> NumpyArray:
    """as_array, except that a list without floats always holds integers."""
    array = as_array(op, name, value)
    if array.dtype.kind != "f" or not isinstance(value, (list, tuple)):
        return array
    # NumPy falls back on floats for an empty list, and for integers on both sides of 2**63.
    entries = np.array(value, dtype=object)
    if not all(isinstance(entry, (int, np.integer)) for entry in entries.flat):
        return array
    lowest, highest = int(entries.min(initial=0)), int(entries.max(initial=0))
    if lowest < 0 and highest >= 1 << 63:
        why = f"holds integers from {lowest} to {highest}, which fit no one integer type."
        raise _errors.refusal(_errors.ValueError, op, name, highest, why)
    return entries.astype(np.uint64 if highest >= 1 << 63 else np.int64)


def as_floats(op: str, name: str, value: object) -> NumpyArray:
    """as_array, except that a list of integers holds floats."""
    array = as_array(op, name, value)
    is_integer_list = isinstance(value, (list, tuple)) and array.dtype.kind == "i"
    return array.astype(np.float64) if is_integer_list else array


def as_mask(op: str, name: str, value: object) -> NumpyArray:
    """as_array, except that an empty list holds bools."""
    array = as_array(op, name, value)
    return array.astype(bool) if isinstance(value, (list, tuple)) and array.size == 0 else array


def as_output(op: str, name: str, value: object) -> NumpyArray:
    if isinstance(value, np.ndarray):
        _masked.refuse(op, name, value)
        if not value.flags.writeable:
            raise _errors.refusal(_errors.ValueError, op, name, None, "is read-only.")
        return value
    kind = type(value).__name__
    why = f"is a {kind}, but must be a NumPy array, as the input is."
    raise _errors.refusal(_errors.TypeError, op, name, kind, why)


def float_dtype(op: str, name: str, value: object) -> "np.dtype[np.generic]":
    try:
        dtype: np.dtype[np.generic] = np.dtype(value)  # type: ignore[call-overload]
        if dtype.name in FLOAT_NAMES and dtype.isnative:
            return dtype
    except TypeError:
        pass
    why = f"is {value}, but must be NumPy's float32, float16, bfloat16 or float64."
    raise _errors.refusal(_errors.TypeError, op, name, str(value), why)


def _convert(op: str, name: str, value: object) -> NumpyArray:
    _masked.refuse(op, name, value)
    if is_tensor(value):
        if value.device.type != "cpu":
            why = f"is on {value.device}, but this call runs on cpu. Put all tensors on one device."
            raise _errors.refusal(_errors.ValueError, op, name, str(value.device), why)
        value = value.detach().resolve_neg()
    try:
        array = np.asanyarray(value)
    except (ValueError, TypeError) as cause:
        why = f"cannot be made an array: {cause}"
        kind = _errors.TypeError if isinstance(cause, TypeError) else _errors.ValueError
        raise _errors.refusal(kind, op, name, type(value).__name__, why) from None
    if type(array) is not np.ndarray and array is not value:
        _masked.refuse(op, name, array)  # An object's `__array__` may return a masked array.
    return np.asarray(array)
