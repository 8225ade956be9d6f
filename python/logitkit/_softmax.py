"""softmax, log_softmax and logsumexp."""

from typing import Any

import numpy as np

from logitkit import _arrays, _axis, _native
from logitkit._arrays import ArrayLike
from logitkit._axis import Array


def softmax(input: Array, dim: int = -1) -> Array:
    """Probabilities along `dim`, as torch.softmax. Gradients flow.

    -inf has probability 0. A row that holds NaN or +inf, or nothing but -inf, becomes NaN.
    """
    result: Array = _run("softmax", input, dim, None)
    return result


def log_softmax(input: Array, dim: int = -1) -> Array:
    """The logarithm of `softmax`, accurate also where a probability is close to 1."""
    result: Array = _run("log_softmax", input, dim, None)
    return result


def logsumexp(input: Array, dim: int = -1, keepdim: bool = False) -> Array:
    """log(sum(exp(input))) along `dim`, as torch.logsumexp. Gradients flow."""
    result: Array = _run("logsumexp", input, dim, bool(keepdim))
    return result


def _run(op: str, input: ArrayLike, dim: int, keepdim: bool | None) -> Any:
    """`keepdim` is None for a result in the input's shape."""
    dim = _axis.axis(op, dim)
    if _arrays.is_tensor(input):
        import logitkit._torch.softmax as with_torch

        return with_torch.softmax(input, op, dim, keepdim)
    array = _arrays.as_floats(op, "input", input)
    if keepdim is None:
        out = np.empty_like(array)
    else:
        out = np.empty(_axis.reduced_shape(array.shape, dim, keepdim), array.dtype)
    getattr(_native, op)(array, out, dim)
    return out
