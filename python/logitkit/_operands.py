"""One spelling for arrays and tensors, for the forms of a call that are composed in Python."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from logitkit._arrays import FLOAT_NAMES, Field, as_floats, is_tensor


def accept(
    op: str,
    name: str,
    value: object,
    like: object = None,
    convert: Callable[[str, str, object], object] = as_floats,
) -> Field:
    """`value` as a tensor if `like`, by default itself, is one, and otherwise as a NumPy array."""
    like = value if like is None else like
    if not is_tensor(like):
        return convert(op, name, value)
    import logitkit._torch.tensors as tensors

    if is_tensor(value):
        return tensors.dense(op, name, value)
    return tensors.as_tensor(op, name, value, like, convert)


def library(array: Field) -> Any:
    """torch or NumPy, for the functions that both have."""
    return sys.modules["torch"] if is_tensor(array) else np


def holds_floats(array: Field) -> bool:
    return str(array.dtype).removeprefix("torch.") in FLOAT_NAMES


def holds_integers(value: object) -> bool:
    """Whether `value` is an array or a tensor of integers or bools."""
    if is_tensor(value):
        return not (value.is_floating_point() or value.is_complex())
    return isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biu"


def cast(array: Field, dtype: Any) -> Field:
    return array.to(dtype) if is_tensor(array) else np.asarray(array, dtype)


def detached(value: Field) -> Field:
    return value.detach() if is_tensor(value) else value
