"""The fused head's loss: the public function, and its NumPy side."""

from typing import Any, NamedTuple

import numpy as np

from logitkit import _arrays, _head, _native
from logitkit._arrays import ArrayLike
from logitkit._loss_options import loss_options


class TokenStats(NamedTuple):
    """Sums over the counted tokens, each of shape (). They have no gradient."""

    counted: Any
    correct: Any  # Tokens whose target is the argmax.
    entropy: Any  # In nats.


def linear_cross_entropy(
    input: ArrayLike,
    linear_weight: ArrayLike,
    target: ArrayLike,
    *,
    linear_bias: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    logits_dtype: Any = None,
    return_stats: bool = False,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: ArrayLike | None = None,
    out_dtype: Any = None,
    workspace_bytes: int | None = None,
) -> Any:
    """`cross_entropy` of `input @ linear_weight.T + linear_bias`, which never exists in full.

    Ignored tokens are dropped before the products. Gradients flow to those of the head's three
    tensors that require one. For a mean or a sum they are computed during this call, so evaluate
    under `torch.no_grad()`.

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
            default 128 MiB on the CPU and 1 GiB on a GPU.

    The other keywords, and the errors, are those of `cross_entropy`.
    """
    op = "linear_cross_entropy"
    options = loss_options(
        op, None, ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss
    )
    arguments = input, linear_weight, linear_bias, logits_dtype, workspace_bytes
    if _arrays.is_tensor(input):
        import logitkit._torch.linear_cross_entropy as with_torch

        results = with_torch.loss(
            arguments, target, weight, normalizer, options, out_dtype, bool(return_stats)
        )
        return (results[0], TokenStats(*results[1:4])) if return_stats else results[0]

    head = _head.numpy_head(op, *arguments)
    if out_dtype is not None:
        dtype = _arrays.float_dtype(op, "out_dtype", out_dtype)
    else:
        dtype = head.input.dtype if logits_dtype is None else logits_dtype
    loss = np.empty(head.input.shape[:-1] if reduction == "none" else (), dtype)
    real = np.float64 if head.input.dtype == np.float64 else np.float32
    stats = TokenStats(np.empty((), np.int64), np.empty((), np.int64), np.empty((), real))
    if not (normalizer is None or isinstance(normalizer, (int, float))):
        normalizer = _arrays.as_floats(op, "normalizer", normalizer)
    _native.linear_cross_entropy(
        head,
        _arrays.as_ids(op, "target", target),
        None if weight is None else _arrays.as_floats(op, "weight", weight),
        normalizer,
        options,
        loss,
        stats if return_stats else None,
    )
    return (loss, stats) if return_stats else loss
