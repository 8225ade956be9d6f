"""The fused head's loss."""

from typing import TYPE_CHECKING, Literal, NamedTuple, TypedDict, overload

from logitkit import _arrays, _errors, _fakes, _head, _operands, _unfused_head
from logitkit._arrays import Array, ArrayLike, DTypeLike, Field
from logitkit._kinds import FLAG, LOSS_PARAMETERS
from logitkit._operator import Operator, Results

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from typing_extensions import Unpack

PARAMETERS = {
    **_head.parameters(_head.TENSORS),
    **LOSS_PARAMETERS,
    "return_stats": FLAG,
    **_head.early_flags(_head.TENSORS),
}
RESULTS = ("loss", "counted", "correct", "entropy", *[f"{name}_grad" for name in _head.TENSORS])
GRADIENTS = _head.gradients(_head.TENSORS)


class TokenStats(NamedTuple):
    """Sums over the counted tokens, each of shape (). They have no gradient."""

    counted: Field
    correct: Field  # Tokens whose target is the argmax.
    entropy: Field  # In nats.


class _Options(TypedDict, total=False):
    linear_bias: "ArrayLike | None"
    weight: "ArrayLike | None"
    logits_dtype: DTypeLike
    ignore_index: int | None
    reduction: str
    label_smoothing: float
    logit_scale: float
    softcap: float | None
    z_loss: float
    normalizer: "ArrayLike | None"
    out_dtype: DTypeLike
    workspace_bytes: int | None
    options: "torch.nn.LinearCrossEntropyOptions | None"


@overload
def linear_cross_entropy(
    input: Array,
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    return_stats: Literal[False] = False,
    **options: "Unpack[_Options]",
) -> Array: ...
@overload
def linear_cross_entropy(
    input: Array,
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    return_stats: Literal[True],
    **options: "Unpack[_Options]",
) -> tuple[Array, TokenStats]: ...
@overload
def linear_cross_entropy(
    input: Array,
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    return_stats: bool,
    **options: "Unpack[_Options]",
) -> Array | tuple[Array, TokenStats]: ...
def linear_cross_entropy(
    input: Array,
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    linear_bias: "ArrayLike | None" = None,
    weight: "ArrayLike | None" = None,
    logits_dtype: DTypeLike = None,
    return_stats: bool = False,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: "ArrayLike | None" = None,
    out_dtype: DTypeLike = None,
    workspace_bytes: int | None = None,
    options: "torch.nn.LinearCrossEntropyOptions | None" = None,
) -> Array | tuple[Array, TokenStats]:
    """`cross_entropy` of `input @ linear_weight.T + linear_bias`, which never exists in full.

    Ignored tokens are dropped before the matmuls. Gradients flow to those of the head's three
    tensors that require one. For a mean or a sum they are computed during this call, so evaluate
    under `torch.no_grad()`.

    Two forms do compute all logits: a target of probabilities, of shape (..., V), and a weight of
    shape (V, d1, ..., H), whose bias, logits and target have the axes d1, ... at their end.

    Args:
        input: Hidden states of shape (..., H).
        linear_weight: Shape (V, H), in the dtype of `input`. Autocast casts both.
        target: A class for each token: shape (...), in any integer type.
        linear_bias: Shape (V).
        weight: A weight for each class.
        logits_dtype: float32 keeps the logits of a half-precision head from being rounded.
        return_stats: Whether to return (loss, TokenStats).
        out_dtype: The loss's dtype. By default that of the logits, or float32 under autocast.
        workspace_bytes: The memory to stay within, beside the gradients and their float32 sums. By
            default 128 MiB on the CPU, 256 MiB on Metal and 1 GiB on CUDA.
        options: PyTorch's. If they accumulate in float32, as they do by default, a half-precision
            head gets float32 logits. `workspace_bytes` decides the chunks in their place.

    The other keywords, and the errors, are those of `cross_entropy`.
    """
    if options is not None and _widens_logits(options, input) and logits_dtype is None:
        logits_dtype = _operands.library(input).float32
        if out_dtype is None and not (_arrays.is_tensor(input) and _arrays.is_autocasting(input)):
            out_dtype = input.dtype
    arguments = {
        "linear_weight": linear_weight,
        "linear_bias": linear_bias,
        "logits_dtype": logits_dtype,
        "workspace_bytes": workspace_bytes,
        "target": target,
        "weight": weight,
        "normalizer": normalizer,
        "ignore_index": -100 if ignore_index is None else ignore_index,
        "reduction": reduction,
        "label_smoothing": label_smoothing,
        "logit_scale": logit_scale,
        "softcap": softcap,
        "z_loss": z_loss,
        "out_dtype": out_dtype,
        "return_stats": return_stats,
    }
    try:
        results = _LINEAR_CROSS_ENTROPY.entry()(input, **arguments)
    except (_errors.TypeError, _errors.ValueError):
        results = ()  # The kernel refuses the unfused forms, which `fallback` serves.
    loss, counted, correct, entropy, *_ = results or _LINEAR_CROSS_ENTROPY.fallback(
        input, **arguments
    )
    return (loss, TokenStats(counted, correct, entropy)) if return_stats else loss


def _widens_logits(options: object, input: object) -> bool:
    """Whether torch.nn.LinearCrossEntropyOptions ask for more precision than `input` has."""
    if not (hasattr(options, "acc_dtype") and hasattr(options, "acc_policy")):
        kind = type(options).__name__
        why = f"is a {kind}, but must be a torch.nn.LinearCrossEntropyOptions."
        raise _errors.refusal(_errors.TypeError, "linear_cross_entropy", "options", kind, why)
    dtype = options.acc_dtype
    is_wide = options.acc_policy == "auto" if dtype is None else dtype.itemsize > 2
    return bool(is_wide and getattr(input, "itemsize", None) == 2)


def _fake(
    input: "Tensor",
    reduction: str,
    logits_dtype: "torch.dtype | None",
    out_dtype: "torch.dtype | None",
    return_stats: bool,
    **others: "Tensor",
) -> tuple["Tensor | None", ...]:
    shape = input.shape[:-1] if reduction == "none" else ()
    stats = "int64", "int64", _fakes.real_dtype(input)
    return (
        _fakes.empty(input, shape, out_dtype or logits_dtype),
        *[_fakes.empty(input, (), dtype) if return_stats else None for dtype in stats],
        *_head.fake_grads(_head.TENSORS, "_grad_is_early", {"input": input, **others}),
    )


_LINEAR_CROSS_ENTROPY = Operator[Results](
    "linear_cross_entropy",
    PARAMETERS,
    RESULTS,
    _fake,
    GRADIENTS,
    autocast_bytes=4,
    compose=_unfused_head.compose,
)
