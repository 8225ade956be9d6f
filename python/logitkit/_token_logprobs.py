"""Log-probabilities and entropy: the public functions, and their NumPy side."""

from typing import Any, NamedTuple

import numpy as np

from logitkit import _arrays, _head, _native
from logitkit._arrays import ArrayLike, NumpyArray
from logitkit._options import integer, number


class LogprobsOptions(NamedTuple):
    """In the order in which the extension and the torch operators take them."""

    temperature: float
    logit_scale: float
    softcap: float | None
    ignore_index: int


def token_logprobs(
    logits: ArrayLike,
    ids: ArrayLike,
    *,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
) -> Any:
    """The log-probability of one token in each row, from one pass over it. Gradients flow.

    Args:
        logits: Shape (..., V), with any strides. They are scaled, capped, and then divided by the
            temperature.
        ids: Shape (...), in any integer type.
        temperature: Above 0.
        logit_scale: Multiplies the logits.
        softcap: Turns a finite scaled logit x into softcap * tanh(x / softcap).
        ignore_index: At this id the results and the gradient are 0.
        entropy: Whether to return (logprobs, entropy). The entropy is in nats.

    Returns:
        Arrays of shape (...): float64 for float64 logits, and otherwise float32.

    Raises:
        IndexError: An id is outside [0, V) and is not `ignore_index`.
        TypeError: An argument has the wrong dtype.
        ValueError: A shape, an option or a device is wrong.
    """
    op = "token_logprobs"
    options = _logprobs_options(op, temperature, logit_scale, softcap, ignore_index)
    if _arrays.is_tensor(logits):
        import logitkit._torch.token_logprobs as with_torch

        results: Any = with_torch.logprobs(logits, ids, bool(entropy), options)
    else:
        rows = _arrays.as_floats(op, "logits", logits)
        results = _empty_results(rows, entropy)
        _native.token_logprobs(rows, _arrays.as_ids(op, "ids", ids), options, *results)
    return results if entropy else results[0]


def linear_token_logprobs(
    input: ArrayLike,
    linear_weight: ArrayLike,
    ids: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    logits_dtype: Any = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    workspace_bytes: int | None = None,
) -> Any:
    """`token_logprobs` of `input @ linear_weight.T + linear_bias`, which never exists in full.

    The head's arguments are those of `linear_cross_entropy`. Backward computes the logits again.
    """
    op = "linear_token_logprobs"
    options = _logprobs_options(op, temperature, logit_scale, softcap, ignore_index)
    arguments = input, linear_weight, linear_bias, logits_dtype, workspace_bytes
    if _arrays.is_tensor(input):
        import logitkit._torch.token_logprobs as with_torch

        results: Any = with_torch.linear_logprobs(arguments, ids, bool(entropy), options)
    else:
        head = _head.numpy_head(op, *arguments)
        results = _empty_results(head.input, entropy)
        _native.linear_token_logprobs(head, _arrays.as_ids(op, "ids", ids), options, *results)
    return results if entropy else results[0]


def _logprobs_options(
    op: str, temperature: Any, logit_scale: Any, softcap: Any, ignore_index: Any
) -> LogprobsOptions:
    return LogprobsOptions(
        number(op, "temperature", temperature),
        number(op, "logit_scale", logit_scale),
        None if softcap is None else number(op, "softcap", softcap),
        integer(op, "ignore_index", ignore_index),
    )


def _empty_results(rows: NumpyArray, entropy: bool) -> tuple[NumpyArray, NumpyArray | None]:
    logprobs = np.empty(rows.shape[:-1], np.float64 if rows.dtype == np.float64 else np.float32)
    return logprobs, np.empty_like(logprobs) if entropy else None
