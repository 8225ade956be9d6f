"""Draws tokens from logits."""

import enum
from typing import Any, NamedTuple

import numpy as np

from logitkit import _arrays, _errors, _native, _options
from logitkit._arrays import ArrayLike
from logitkit._axis import Array, topk_shape
from logitkit._sample_settings import Convert, Filters, flags_invalid_rows, sample_settings


class SampleStatus(enum.IntEnum):
    """Why a row got the token -1. A row with several faults gets the first in this list."""

    OK = 0
    NAN = 1
    INFINITY = 2
    BAD_SETTING = 3
    BAD_ID = 4
    ALL_MASKED = 5


class SampleResult(NamedTuple):
    """What `sample_with_logprobs` returns. A bad row's ids are -1 and its log-probabilities NaN."""

    tokens: Any  # int64, one a row.
    status: Any  # int32, one a row: a SampleStatus.
    logprobs: Any  # float32, one a row.
    top_ids: Any  # int64, `top_logprobs` a row, the most probable first.
    top_logprobs: Any  # float32, in the same shape.


def sample(
    logits: Array,
    *,
    seed: ArrayLike = None,
    step: ArrayLike = None,
    on_invalid: str = "raise",
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = None,
    top_p: ArrayLike = None,
    min_p: ArrayLike = None,
    logit_bias: ArrayLike = None,
    allowed: ArrayLike = None,
    prompt_ids: ArrayLike = None,
    output_ids: ArrayLike = None,
    repetition_penalty: ArrayLike = 1.0,
    presence_penalty: ArrayLike = 0.0,
    frequency_penalty: ArrayLike = 0.0,
) -> Array:
    """One token (int64) for each row of `logits`, which has shape (..., vocabulary).

    Equal seed, step and logits give the same token on every device, thread count and release. Each
    setting, the seed and the step are one value or one for each row. The filters apply in the
    order: allowed, bias, penalties, temperature, top_k, top_p, min_p.

    Args:
        seed: 64 bits. Rows that share one draw independently. None, also in a list of seeds,
            means fresh entropy, which for tensors comes from torch's generator.
        step: Which of the seed's random numbers to use. A seed without a step is refused.
        on_invalid: "raise", or "flag" to give a bad row the token -1 and sample the others.
        temperature: 0 is greedy.
        top_k: Keeps exactly this many tokens, ties by lowest index. None, 0 and -1 keep all.
        top_p: Keeps the fewest most probable tokens that reach this share of what top_k left.
        min_p: Keeps the tokens with at least this share of the largest probability.
        logit_bias: A map from id to bias, a list with one for each row, or a pair of arrays
            (ids, biases) with ids padded by -1. A key may be a string such as "7", as in JSON. A
            bias of -inf bans the token.
        allowed: A bool mask, or an int32 bitmask with the low bit first, for all rows or for each.
            Tokens past its end are banned.
        prompt_ids: A list of ids, ragged lists, or an array padded with -1. An id past the
            logits' width, such as an image placeholder, is skipped.
        output_ids: The tokens generated so far, in the same forms. Each must have a logit.
        repetition_penalty: Divides the positive, and multiplies the negative, logit of each token
            in the prompt or the output.
        presence_penalty: Subtracted once from the logit of each token in the output.
        frequency_penalty: Subtracted once for each time that the token is in the output.

    Raises:
        ValueError: A row holds NaN or +inf, or has no token left, or a setting or a shape is wrong.
        IndexError: An id is outside the vocabulary.
        TypeError: An argument has the wrong type or dtype.
    """
    filters = Filters(
        temperature,
        top_k,
        top_p,
        min_p,
        logit_bias,
        allowed,
        prompt_ids,
        output_ids,
        repetition_penalty,
        presence_penalty,
        frequency_penalty,
    )
    tokens: Array = _run("sample", logits, seed, step, on_invalid, filters, None)[0]
    return tokens


def sample_with_logprobs(
    logits: Array,
    *,
    top_logprobs: int = 0,
    seed: ArrayLike = None,
    step: ArrayLike = None,
    on_invalid: str = "raise",
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = None,
    top_p: ArrayLike = None,
    min_p: ArrayLike = None,
    logit_bias: ArrayLike = None,
    allowed: ArrayLike = None,
    prompt_ids: ArrayLike = None,
    output_ids: ArrayLike = None,
    repetition_penalty: ArrayLike = 1.0,
    presence_penalty: ArrayLike = 0.0,
    frequency_penalty: ArrayLike = 0.0,
) -> SampleResult:
    """`sample`, with each row's status, its token's log-probability and the `top_logprobs` best.

    Log-probabilities are those of `logits` as given, before any filter or temperature.
    """
    op = "sample_with_logprobs"
    filters = Filters(
        temperature,
        top_k,
        top_p,
        min_p,
        logit_bias,
        allowed,
        prompt_ids,
        output_ids,
        repetition_penalty,
        presence_penalty,
        frequency_penalty,
    )
    return SampleResult(
        *_run(op, logits, seed, step, on_invalid, filters, _count(op, top_logprobs))
    )


def sampling_probs(
    logits: Array,
    *,
    temperature: ArrayLike = 1.0,
    top_k: ArrayLike = None,
    top_p: ArrayLike = None,
    min_p: ArrayLike = None,
    logit_bias: ArrayLike = None,
    allowed: ArrayLike = None,
    prompt_ids: ArrayLike = None,
    output_ids: ArrayLike = None,
    repetition_penalty: ArrayLike = 1.0,
    presence_penalty: ArrayLike = 0.0,
    frequency_penalty: ArrayLike = 0.0,
) -> Array:
    """The probabilities that `sample` draws from, as float32. No gradient flows through them."""
    filters = Filters(
        temperature,
        top_k,
        top_p,
        min_p,
        logit_bias,
        allowed,
        prompt_ids,
        output_ids,
        repetition_penalty,
        presence_penalty,
        frequency_penalty,
    )
    probs: Array = _run("sampling_probs", logits, None, None, "raise", filters, None)[0]
    return probs


class Sampler:
    """Calls `sample` with steps 0, 1, 2, ..., and names the step in its errors.

    It keeps its settings as given and reads them at each call, so a list of `output_ids` may grow.
    It remembers no tokens itself. A call that raises uses no step.

    Attributes:
        step: The step of the next call.
    """

    def __init__(
        self,
        seed: ArrayLike = None,
        *,
        on_invalid: str = "raise",
        temperature: ArrayLike = 1.0,
        top_k: ArrayLike = None,
        top_p: ArrayLike = None,
        min_p: ArrayLike = None,
        logit_bias: ArrayLike = None,
        allowed: ArrayLike = None,
        prompt_ids: ArrayLike = None,
        output_ids: ArrayLike = None,
        repetition_penalty: ArrayLike = 1.0,
        presence_penalty: ArrayLike = 0.0,
        frequency_penalty: ArrayLike = 0.0,
    ) -> None:
        self.step = 0
        self._seed = seed
        self._on_invalid = on_invalid
        self._filters = Filters(
            temperature,
            top_k,
            top_p,
            min_p,
            logit_bias,
            allowed,
            prompt_ids,
            output_ids,
            repetition_penalty,
            presence_penalty,
            frequency_penalty,
        )

    def sample(self, logits: Array, **filters: Any) -> Array:
        """The next tokens. `filters`, such as `allowed`, replace the Sampler's for this call."""
        tokens: Array = self._next(logits, filters, None)[0]
        return tokens

    def sample_with_logprobs(
        self, logits: Array, *, top_logprobs: int = 0, **filters: Any
    ) -> SampleResult:
        """The next tokens, as `logitkit.sample_with_logprobs` returns them."""
        return SampleResult(*self._next(logits, filters, _count("Sampler", top_logprobs)))

    def _next(self, logits: ArrayLike, changes: dict[str, Any], num_top: int | None) -> Any:
        for name in changes:
            if name not in Filters._fields:
                why = f"is no filter. They are {', '.join(Filters._fields)}."
                raise _errors.refusal(_errors.TypeError, "Sampler", name, None, why)
        filters = self._filters._replace(**changes) if changes else self._filters
        results = _run("Sampler", logits, self._seed, self.step, self._on_invalid, filters, num_top)
        self.step += 1
        return results


def _count(op: str, top_logprobs: Any) -> int:
    count = _options.integer(op, "top_logprobs", top_logprobs)
    if count < 0:
        why = f"is {count}, but must be at least 0."
        raise _errors.refusal(_errors.ValueError, op, "top_logprobs", count, why)
    return count


def _place(op: str, name: str, value: Any, convert: Convert) -> Any:
    return convert(op, name, value)


def _run(
    op: str,
    logits: ArrayLike,
    seed: ArrayLike,
    step: ArrayLike,
    on_invalid: str,
    filters: Filters,
    num_top: int | None,
) -> Any:
    """Returns a sequence of results. `num_top` is None for a call without log-probabilities."""
    flags = flags_invalid_rows(op, on_invalid)
    is_tensor = _arrays.is_tensor(logits)
    if not is_tensor:
        logits = _arrays.as_floats(op, "logits", logits)
    # Before its outputs are allocated, however large it is.
    if num_top and logits.ndim > 0 and num_top > logits.shape[-1]:
        why = f"asks for {num_top} tokens, but the vocabulary has {logits.shape[-1]}."
        raise _errors.refusal(_errors.ValueError, op, "top_logprobs", num_top, why)
    if is_tensor:
        import logitkit._torch.sample as with_torch

        return with_torch.sample(op, logits, seed, step, flags, filters, num_top)

    settings = sample_settings(op, _place, seed, step, flags, filters)
    rows = logits.shape[:-1]
    results: list[Any]
    if op == "sampling_probs":
        results = [np.empty(logits.shape, np.float32)]
    else:
        results = [np.empty(rows, np.int64)]
    if num_top is not None:
        top = topk_shape(logits.shape, num_top, -1)
        results += [np.empty(rows, np.int32), np.empty(rows, np.float32)]
        results += [np.empty(top, np.int64), np.empty(top, np.float32)]
    _native.sample(op, logits, settings, flags, results)
    return results
