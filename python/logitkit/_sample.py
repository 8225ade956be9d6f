"""Draws tokens from logits."""

import enum
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from logitkit import _arrays, _errors, _fakes
from logitkit._arrays import Array, ArrayLike, Field
from logitkit._definition import Arguments
from logitkit._kinds import FLOATS, INTEGER, Kind
from logitkit._operator import OneResult, Operator, Results
from logitkit._sample_settings import DRAW, FILTERS, flags_invalid_rows, split_bias

if TYPE_CHECKING:
    from torch import Tensor

# One value for all rows, or an array or a list with one for each row. A list may hold None.
PerRow: TypeAlias = "ArrayLike | Sequence[PerRow] | None"
_Biases: TypeAlias = Mapping[int, float] | Mapping[str, float] | None
LogitBias: TypeAlias = "_Biases | Sequence[_Biases] | tuple[ArrayLike, ArrayLike]"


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

    tokens: Field  # int64, one a row.
    status: Field  # int32, one a row: a SampleStatus.
    logprobs: Field  # float32, one a row.
    top_ids: Field  # int64, `top_logprobs` a row, the most probable first.
    top_logprobs: Field  # float32, in the same shape.


def sample(
    logits: Array,
    *,
    seed: PerRow = None,
    step: PerRow = None,
    on_invalid: str = "raise",
    temperature: PerRow = 1.0,
    top_k: PerRow = None,
    top_p: PerRow = None,
    min_p: PerRow = None,
    logit_bias: LogitBias = None,
    allowed: PerRow = None,
    prompt_ids: PerRow = None,
    output_ids: PerRow = None,
    repetition_penalty: PerRow = 1.0,
    presence_penalty: PerRow = 0.0,
    frequency_penalty: PerRow = 0.0,
    no_repeat_ngram_size: PerRow = 0,
) -> Array:
    """One token (int64) for each row of `logits`, which has shape (..., vocabulary).

    Equal seed, step and logits give the same token on every device, thread count and release. Each
    setting, the seed and the step are one value or one for each row. The filters apply in the
    order: allowed, bias, penalties, n-grams, temperature, top_k, top_p, min_p.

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
        no_repeat_ngram_size: Bans each token that would repeat an n-gram of this size in the prompt
            and the output, which count as one sequence. 0 bans none.

    Raises:
        ValueError: A row holds NaN or +inf, or has no token left, or a setting or a shape is wrong.
        IndexError: An id is outside the vocabulary.
        TypeError: An argument has the wrong type or dtype.
    """
    filters: Arguments = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "logit_bias": logit_bias,
        "allowed": allowed,
        "prompt_ids": prompt_ids,
        "output_ids": output_ids,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "no_repeat_ngram_size": no_repeat_ngram_size,
    }
    return _SAMPLE.entry()(
        logits, **draw_arguments("sample", logits, seed, step, on_invalid, filters)
    )


def sample_with_logprobs(
    logits: Array,
    *,
    top_logprobs: int = 0,
    seed: PerRow = None,
    step: PerRow = None,
    on_invalid: str = "raise",
    temperature: PerRow = 1.0,
    top_k: PerRow = None,
    top_p: PerRow = None,
    min_p: PerRow = None,
    logit_bias: LogitBias = None,
    allowed: PerRow = None,
    prompt_ids: PerRow = None,
    output_ids: PerRow = None,
    repetition_penalty: PerRow = 1.0,
    presence_penalty: PerRow = 0.0,
    frequency_penalty: PerRow = 0.0,
    no_repeat_ngram_size: PerRow = 0,
) -> SampleResult:
    """`sample`, with each row's status, its token's log-probability and the `top_logprobs` best.

    Log-probabilities are those of `logits` as given, before any filter or temperature.
    """
    filters: Arguments = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "logit_bias": logit_bias,
        "allowed": allowed,
        "prompt_ids": prompt_ids,
        "output_ids": output_ids,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "no_repeat_ngram_size": no_repeat_ngram_size,
    }
    arguments = draw_arguments("sample_with_logprobs", logits, seed, step, on_invalid, filters)
    return SampleResult(*_WITH_LOGPROBS.entry()(logits, top_logprobs=top_logprobs, **arguments))


def sampling_probs(
    logits: Array,
    *,
    temperature: PerRow = 1.0,
    top_k: PerRow = None,
    top_p: PerRow = None,
    min_p: PerRow = None,
    logit_bias: LogitBias = None,
    allowed: PerRow = None,
    prompt_ids: PerRow = None,
    output_ids: PerRow = None,
    repetition_penalty: PerRow = 1.0,
    presence_penalty: PerRow = 0.0,
    frequency_penalty: PerRow = 0.0,
    no_repeat_ngram_size: PerRow = 0,
) -> Array:
    """The probabilities that `sample` draws from, as float32. No gradient flows through them."""
    filters: Arguments = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "logit_bias": logit_bias,
        "allowed": allowed,
        "prompt_ids": prompt_ids,
        "output_ids": output_ids,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "no_repeat_ngram_size": no_repeat_ngram_size,
    }
    return _SAMPLING_PROBS.entry()(logits, **_with_bias_split("sampling_probs", filters, False))


class Sampler:
    """Calls `sample` with steps 0, 1, 2, ..., and names the step in its errors.

    It keeps its settings as given and reads them at each call, so a list of `output_ids` may grow.
    It remembers no tokens itself. A call that raises uses no step.

    Attributes:
        step: The step of the next call.
    """

    def __init__(
        self,
        seed: PerRow = None,
        *,
        on_invalid: str = "raise",
        temperature: PerRow = 1.0,
        top_k: PerRow = None,
        top_p: PerRow = None,
        min_p: PerRow = None,
        logit_bias: LogitBias = None,
        allowed: PerRow = None,
        prompt_ids: PerRow = None,
        output_ids: PerRow = None,
        repetition_penalty: PerRow = 1.0,
        presence_penalty: PerRow = 0.0,
        frequency_penalty: PerRow = 0.0,
        no_repeat_ngram_size: PerRow = 0,
    ) -> None:
        self.step = 0
        self._seed = seed
        self._on_invalid = on_invalid
        self._filters: Arguments = {
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "min_p": min_p,
            "logit_bias": logit_bias,
            "allowed": allowed,
            "prompt_ids": prompt_ids,
            "output_ids": output_ids,
            "repetition_penalty": repetition_penalty,
            "presence_penalty": presence_penalty,
            "frequency_penalty": frequency_penalty,
            "no_repeat_ngram_size": no_repeat_ngram_size,
        }

    def sample(self, logits: Array, **filters: "PerRow | LogitBias") -> Array:
        """The next tokens. `filters`, such as `allowed`, replace the Sampler's for this call."""
        tokens = _NEXT.entry()(logits, **self._arguments(logits, filters))
        self.step += 1
        return tokens

    def sample_with_logprobs(
        self, logits: Array, *, top_logprobs: int = 0, **filters: "PerRow | LogitBias"
    ) -> SampleResult:
        """The next tokens, as `logitkit.sample_with_logprobs` returns them."""
        arguments = self._arguments(logits, filters)
        results = _NEXT_WITH_LOGPROBS.entry()(logits, top_logprobs=top_logprobs, **arguments)
        self.step += 1
        return SampleResult(*results)

    def _arguments(self, logits: object, changes: Mapping[str, object]) -> Arguments:
        for name in changes:
            if name not in self._filters:
                why = f"is no filter. They are {', '.join(self._filters)}."
                raise _errors.refusal(_errors.TypeError, "Sampler", name, None, why)
        filters = {**self._filters, **changes}
        return draw_arguments("Sampler", logits, self._seed, self.step, self._on_invalid, filters)


def draw_arguments(
    op: str, logits: object, seed: object, step: object, on_invalid: str, filters: Arguments
) -> Arguments:
    """Turns `filters` into the arguments of an operator that draws."""
    flags = flags_invalid_rows(op, on_invalid)
    if type(seed) is not int and _arrays.is_tensor(logits):
        import logitkit._torch.sample as with_torch

        temperature = filters["temperature"]
        is_greedy = isinstance(temperature, (int, float)) and temperature == 0
        if seed is not None:
            seed = with_torch.with_fresh_seeds(op, seed, logits, is_greedy)
        elif not is_greedy:
            seed, step = with_torch.fresh_seeds((), logits), 0 if step is None else step
    filters["seed"], filters["step"], filters["flags_invalid_rows"] = seed, step, flags
    return _with_bias_split(op, filters, flags)


def _with_bias_split(op: str, filters: Arguments, flags: bool) -> Arguments:
    bias = filters.pop("logit_bias")
    if bias is not None:
        filters["bias_ids"], filters["bias_values"] = split_bias(op, bias, flags)
    return filters


def fake_tokens(logits: "Tensor", **_: object) -> "Tensor":
    return _fakes.empty(logits, logits.shape[:-1], "int64")


def _fake_result(logits: "Tensor", top_logprobs: int, **_: object) -> tuple["Tensor", ...]:
    rows, top = logits.shape[:-1], _fakes.top(logits.shape, top_logprobs, -1)
    return (
        *[_fakes.empty(logits, rows, dtype) for dtype in ("int64", "int32", "float32")],
        *[_fakes.empty(logits, top, dtype) for dtype in ("int64", "float32")],
    )


def _fake_probs(logits: "Tensor", **_: object) -> "Tensor":
    return _fakes.empty(logits, logits.shape, "float32")


_PROBS = {"logits": FLOATS, **FILTERS}
TOKENS: dict[str, Kind] = {**_PROBS, **DRAW}
_RESULT = {**TOKENS, "top_logprobs": INTEGER}

_SAMPLING_PROBS = Operator[OneResult]("sampling_probs", _PROBS, ["probs"], _fake_probs)
_SAMPLE = Operator[OneResult]("sample", TOKENS, ["tokens"], fake_tokens)
_WITH_LOGPROBS = Operator[Results](
    "sample_with_logprobs", _RESULT, SampleResult._fields, _fake_result
)
# A Sampler's errors name it and its step.
_NEXT = Operator[OneResult](
    "sample_next", TOKENS, ["tokens"], fake_tokens, op="Sampler", binding="sample"
)
_NEXT_WITH_LOGPROBS = Operator[Results](
    "sample_next_with_logprobs",
    _RESULT,
    SampleResult._fields,
    _fake_result,
    op="Sampler",
    binding="sample_with_logprobs",
)
# As a Sampler's, except that top_k keeps all the ties, as transformers does.
NEXT_IN_GENERATE = Operator[OneResult](
    "generate", TOKENS, ["tokens"], fake_tokens, op="hf.generate"
)
