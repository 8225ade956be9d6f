"""The operators where token ids meet tensors, with PyTorch's meaning and every id checked.

Functions take NumPy arrays or torch tensors and return the same kind. torch is optional.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from logitkit._argmax import argmax, argmin, count_nan
from logitkit._argmax import max as max
from logitkit._argmax import min as min
from logitkit._check_indices import check_indices
from logitkit._compare import Comparison, compare
from logitkit._cross_entropy import cross_entropy, cross_entropy_loss, cross_entropy_with_grad
from logitkit._divergence import divergence, linear_divergence
from logitkit._errors import DeviceError, Error
from logitkit._errors import IndexError as IndexError
from logitkit._errors import TypeError as TypeError
from logitkit._errors import ValueError as ValueError
from logitkit._ids import embedding, gather, index, index_select, masked_select
from logitkit._linear_cross_entropy import TokenStats, linear_cross_entropy
from logitkit._native import version as _version
from logitkit._record import record
from logitkit._runtime import Info, check, deferred_checks, info, set_num_threads
from logitkit._sample import (
    Sampler,
    SampleResult,
    SampleStatus,
    sample,
    sample_with_logprobs,
    sampling_probs,
)
from logitkit._softmax import log_softmax, logsumexp, softmax
from logitkit._token_logprobs import LogprobStats, linear_token_logprobs, token_logprobs
from logitkit._topk import ValuesAndIndices, topk
from logitkit._verify_draft import verify_draft

if TYPE_CHECKING:
    from logitkit import distributed as distributed
    from logitkit import hf as hf
    from logitkit import nn as nn
    from logitkit import trl as trl

__version__: str = _version

# Names that would shadow a builtin are left out, so that `from logitkit import *` is harmless.
__all__ = [
    "Comparison",
    "DeviceError",
    "Error",
    "Info",
    "LogprobStats",
    "SampleResult",
    "SampleStatus",
    "Sampler",
    "TokenStats",
    "ValuesAndIndices",
    "argmax",
    "argmin",
    "check",
    "check_indices",
    "compare",
    "count_nan",
    "cross_entropy",
    "cross_entropy_loss",
    "cross_entropy_with_grad",
    "deferred_checks",
    "divergence",
    "embedding",
    "gather",
    "index",
    "index_select",
    "info",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_token_logprobs",
    "log_softmax",
    "logsumexp",
    "masked_select",
    "record",
    "sample",
    "sample_with_logprobs",
    "sampling_probs",
    "set_num_threads",
    "softmax",
    "token_logprobs",
    "topk",
    "verify_draft",
]

_NEED_TORCH = ("distributed", "hf", "nn", "trl")


def __getattr__(name: str) -> ModuleType:
    if name in _NEED_TORCH:
        return importlib.import_module(f"logitkit.{name}")
    raise AttributeError(f"module 'logitkit' has no attribute {name!r}")
