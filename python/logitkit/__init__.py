"""The operators where token ids meet tensors, with PyTorch's meaning and every id checked.

Functions take NumPy arrays or torch tensors and return the same kind. torch is optional.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from logitkit._check_indices import check_indices
from logitkit._cross_entropy import cross_entropy, cross_entropy_loss, cross_entropy_with_grad
from logitkit._errors import DeviceError, Error
from logitkit._errors import IndexError as IndexError
from logitkit._errors import TypeError as TypeError
from logitkit._errors import ValueError as ValueError
from logitkit._native import version as _version
from logitkit._runtime import Info, check, deferred_checks, info, set_num_threads

if TYPE_CHECKING:
    from logitkit import nn as nn

__version__: str = _version

# Names that would shadow a builtin are left out, so that `from logitkit import *` is harmless.
__all__ = [
    "DeviceError",
    "Error",
    "Info",
    "check",
    "check_indices",
    "cross_entropy",
    "cross_entropy_loss",
    "cross_entropy_with_grad",
    "deferred_checks",
    "info",
    "set_num_threads",
]

_NEED_TORCH = ("nn",)


def __getattr__(name: str) -> ModuleType:
    if name in _NEED_TORCH:
        return importlib.import_module(f"logitkit.{name}")
    raise AttributeError(f"module 'logitkit' has no attribute {name!r}")
