"""The log-probabilities of chosen tokens, and the entropy."""

from typing import TYPE_CHECKING, Literal, TypedDict, overload

from logitkit import _fakes, _head
from logitkit._arrays import Array, ArrayLike, DTypeLike
from logitkit._definition import Gradients
from logitkit._kinds import FLAG, FLOATS, IDS, INTEGER, NUMBER, optional
from logitkit._operator import Operator, Results

if TYPE_CHECKING:
    from torch import Tensor
    from typing_extensions import Unpack


class _Options(TypedDict, total=False):
    temperature: float
    logit_scale: float
    softcap: float | None
    ignore_index: int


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
def token_logprobs(
    logits: Array,
    ids: ArrayLike,
    *,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
) -> Array | tuple[Array, Array]:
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
    logprobs, entropies = _TOKEN_LOGPROBS.entry()(
        logits,
        ids=ids,
        temperature=temperature,
        logit_scale=logit_scale,
        softcap=softcap,
        ignore_index=ignore_index,
        entropy=entropy,
    )
    return (logprobs, entropies) if entropy else logprobs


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
) -> Array | tuple[Array, Array]:
    """`token_logprobs` of `input @ linear_weight.T + linear_bias`, which never exists in full.

    The head's arguments are those of `linear_cross_entropy`. Backward computes the logits again.
    """
    logprobs, entropies = _LINEAR_TOKEN_LOGPROBS.entry()(
        input,
        linear_weight=linear_weight,
        linear_bias=linear_bias,
        logits_dtype=logits_dtype,
        workspace_bytes=workspace_bytes,
        ids=ids,
        temperature=temperature,
        logit_scale=logit_scale,
        softcap=softcap,
        ignore_index=ignore_index,
        entropy=entropy,
    )
    return (logprobs, entropies) if entropy else logprobs


def _fake(logits: "Tensor", entropy: bool, **_: object) -> tuple["Tensor", "Tensor | None"]:
    logprobs = _fakes.empty(logits, logits.shape[:-1], _fakes.real_dtype(logits))
    return logprobs, _fakes.empty_like(logprobs) if entropy else None


_PARAMETERS = {
    "ids": IDS,
    "temperature": NUMBER,
    "logit_scale": NUMBER,
    "softcap": optional(NUMBER),
    "ignore_index": INTEGER,
    "entropy": FLAG,
}
_TOKEN_LOGPROBS = Operator[Results](
    "token_logprobs",
    {"logits": FLOATS, **_PARAMETERS},
    ["logprobs", "entropy"],
    _fake,
    Gradients(["logits"], more_results=["entropy"]),
)
_LINEAR_TOKEN_LOGPROBS = Operator[Results](
    "linear_token_logprobs",
    {**_head.PARAMETERS, **_PARAMETERS},
    ["logprobs", "entropy"],
    lambda input, **others: _fake(input, **others),
    _head.GRADIENTS._replace(more_results=["entropy"]),
    autocast_bytes=4,
)
