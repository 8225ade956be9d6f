"""The log-probabilities of chosen tokens, and statistics of their rows."""

from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, TypedDict, overload

from logitkit import _errors, _fakes, _head
from logitkit._arrays import Array, ArrayLike, DTypeLike, Field
from logitkit._definition import Gradients
from logitkit._kinds import FLAG, FLOATS, IDS, INTEGER, NUMBER, optional
from logitkit._operator import Operator, Results

if TYPE_CHECKING:
    from torch import Tensor
    from typing_extensions import Unpack


class LogprobStats(NamedTuple):
    """What trainers log of each row. They describe the whole row, even if there is a support.

    `is_top1` has the shape of the ids. The others have shape (...), and gradients flow from them.
    """

    entropy: Field  # In nats.
    mean_logit: Field  # After the scale, the cap and the temperature.
    log_sum_sq_probs: Field  # log(sum(p ** 2)).
    is_top1: Field  # Whether the id is the argmax, the lowest index among ties.


_Result: TypeAlias = Array | tuple[Array, Array] | tuple[Array, LogprobStats]


class _Options(TypedDict, total=False):
    temperature: float
    logit_scale: float
    softcap: float | None
    ignore_index: int
    support: "ArrayLike | None"


class _HeadOptions(_Options, total=False):
    linear_bias: "ArrayLike | None"
    logits_dtype: DTypeLike
    workspace_bytes: int | None


@overload
def token_logprobs(
    logits: Array, ids: ArrayLike, *, entropy: Literal[False] = False, **options: "Unpack[_Options]"
) -> Array: ...
@overload
def token_logprobs(
    logits: Array, ids: ArrayLike, *, entropy: Literal[True], **options: "Unpack[_Options]"
) -> tuple[Array, Array]: ...
@overload
def token_logprobs(
    logits: Array, ids: ArrayLike, *, entropy: bool, **options: "Unpack[_Options]"
) -> Array | tuple[Array, Array]: ...
@overload
def token_logprobs(
    logits: Array, ids: ArrayLike, *, return_stats: Literal[True], **options: "Unpack[_Options]"
) -> tuple[Array, LogprobStats]: ...
def token_logprobs(
    logits: Array,
    ids: ArrayLike,
    *,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    support: "ArrayLike | None" = None,
    return_stats: bool = False,
) -> _Result[Array]:
    """The log-probabilities of chosen tokens in each row, from one pass over it. Gradients flow.

    Args:
        logits: Shape (..., V), with any strides. They are scaled, capped, and then divided by the
            temperature.
        ids: In any integer type. Shape (...) for one id a row, or (..., K) for K, which may repeat.
        temperature: Above 0.
        logit_scale: Multiplies the logits.
        softcap: Turns a finite scaled logit x into softcap * tanh(x / softcap).
        ignore_index: This id is padding, whose log-probability is 0. A row whose ids are all
            padding is not read, and its statistics and its gradient are 0.
        entropy: Whether to return (logprobs, entropy). The entropy is that of the whole row, in
            nats, and has shape (...).
        support: Shape (..., S): the set of tokens that each row's softmax is taken over, padded
            with `ignore_index`. An id outside it has the log-probability -inf.
        return_stats: Whether to return (logprobs, LogprobStats).

    Returns:
        The log-probabilities, in the shape of `ids`. Results are float64 for float64 logits, and
        otherwise float32.

    Raises:
        IndexError: An id is outside [0, V) and is not `ignore_index`.
        TypeError: An argument has the wrong dtype.
        ValueError: A shape, an option or a device is wrong.
    """
    results = _TOKEN_LOGPROBS.entry()(
        logits,
        ids=ids,
        support=support,
        temperature=temperature,
        logit_scale=logit_scale,
        softcap=softcap,
        ignore_index=ignore_index,
        entropy=entropy,
        return_stats=return_stats,
    )
    return _chosen("token_logprobs", results, entropy, return_stats)


@overload
def linear_token_logprobs(
    input: Array,
    linear_weight: ArrayLike,
    ids: ArrayLike,
    *,
    entropy: Literal[False] = False,
    **options: "Unpack[_HeadOptions]",
) -> Array: ...
@overload
def linear_token_logprobs(
    input: Array,
    linear_weight: ArrayLike,
    ids: ArrayLike,
    *,
    entropy: Literal[True],
    **options: "Unpack[_HeadOptions]",
) -> tuple[Array, Array]: ...
@overload
def linear_token_logprobs(
    input: Array,
    linear_weight: ArrayLike,
    ids: ArrayLike,
    *,
    entropy: bool,
    **options: "Unpack[_HeadOptions]",
) -> Array | tuple[Array, Array]: ...
@overload
def linear_token_logprobs(
    input: Array,
    linear_weight: ArrayLike,
    ids: ArrayLike,
    *,
    return_stats: Literal[True],
    **options: "Unpack[_HeadOptions]",
) -> tuple[Array, LogprobStats]: ...
def linear_token_logprobs(
    input: Array,
    linear_weight: ArrayLike,
    ids: ArrayLike,
    *,
    linear_bias: "ArrayLike | None" = None,
    logits_dtype: DTypeLike = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    workspace_bytes: int | None = None,
    support: "ArrayLike | None" = None,
    return_stats: bool = False,
) -> _Result[Array]:
    """`token_logprobs` of `input @ linear_weight.T + linear_bias`, which never exists in full.

    The head's arguments are those of `linear_cross_entropy`. Backward computes the logits again.
    """
    results = _LINEAR_TOKEN_LOGPROBS.entry()(
        input,
        linear_weight=linear_weight,
        linear_bias=linear_bias,
        logits_dtype=logits_dtype,
        workspace_bytes=workspace_bytes,
        ids=ids,
        support=support,
        temperature=temperature,
        logit_scale=logit_scale,
        softcap=softcap,
        ignore_index=ignore_index,
        entropy=entropy,
        return_stats=return_stats,
    )
    return _chosen("linear_token_logprobs", results, entropy, return_stats)


def _chosen(
    op: str, results: tuple[Array, ...], entropy: bool, return_stats: bool
) -> _Result[Array]:
    if not return_stats:
        return (results[0], results[1]) if entropy else results[0]
    if entropy:
        why = "is set together with return_stats, whose result already holds it. Pass only one."
        raise _errors.refusal(_errors.ValueError, op, "entropy", entropy, why)
    return results[0], LogprobStats(*results[1:])


def _fake(
    rows: "Tensor", ids: "Tensor", entropy: bool, return_stats: bool, **_: object
) -> tuple["Tensor | None", ...]:
    real = _fakes.real_dtype(rows)
    wanted = entropy or return_stats, return_stats, return_stats
    return (
        _fakes.empty(rows, ids.shape, real),
        *[_fakes.empty(rows, rows.shape[:-1], real) if each else None for each in wanted],
        _fakes.empty(rows, ids.shape, "bool") if return_stats else None,
    )


_PARAMETERS = {
    "ids": IDS,
    "support": optional(IDS),
    "temperature": NUMBER,
    "logit_scale": NUMBER,
    "softcap": optional(NUMBER),
    "ignore_index": INTEGER,
    "entropy": FLAG,
    "return_stats": FLAG,
}
_RESULTS = ("logprobs", *LogprobStats._fields)
_TOKEN_LOGPROBS = Operator[Results](
    "token_logprobs",
    {"logits": FLOATS, **_PARAMETERS},
    _RESULTS,
    lambda logits, **others: _fake(logits, **others),
    Gradients(["logits"], more_results=_RESULTS[1:-1]),
)
_LINEAR_TOKEN_LOGPROBS = Operator[Results](
    "linear_token_logprobs",
    {**_head.parameters(_head.TENSORS), **_PARAMETERS},
    _RESULTS,
    lambda input, **others: _fake(input, **others),
    _head.gradients(_head.TENSORS, more_results=_RESULTS[1:-1]),
    autocast_bytes=4,
)
