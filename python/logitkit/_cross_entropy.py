"""Cross-entropy of logits."""

import math
import sys
from typing import TYPE_CHECKING

from logitkit import _arrays, _fakes, _native
from logitkit._arrays import Array, ArrayLike, DTypeLike
from logitkit._definition import Arguments, Gradients
from logitkit._kinds import ARRAY, INT32, LOSS_PARAMETERS, NUMBER_OR_FLOATS, OUTPUT, optional
from logitkit._operator import Operator, Results

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def cross_entropy(
    input: Array,
    target: ArrayLike,
    weight: "ArrayLike | None" = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    *,
    dim: int | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: "ArrayLike | None" = None,
    out_dtype: DTypeLike = None,
) -> Array:
    """The cross-entropy of logits, as torch.nn.functional.cross_entropy. Gradients flow.

    Args:
        input: Logits of shape (C), (N, C) or (N, C, d1, ...), with any strides.
        target: A class for each position, in any integer type, or probabilities in a float type
            and the shape of `input`.
        weight: A weight for each class.
        size_average: PyTorch's old way to choose the reduction: if false, "sum".
        ignore_index: Positions with this class add nothing to the loss or its denominator.
        reduce: Likewise: if false, "none". Either of the two overrides `reduction`.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of the target that is spread evenly over all classes.
        dim: The class axis: 1 by default, as in PyTorch; -1 for (batch, time, vocabulary).
        logit_scale: Multiplies the logits.
        softcap: Turns a finite scaled logit x into softcap * tanh(x / softcap).
        z_loss: Adds z_loss * logsumexp**2, unweighted, at each counted position.
        normalizer: A number or a one-element tensor that replaces the mean's denominator.
        out_dtype: The loss's dtype. By default that of `input`, or float32 under autocast.

    Raises:
        IndexError: A class is outside [0, C) and is not `ignore_index`.
        TypeError: An argument has the wrong dtype.
        ValueError: A shape, an option or a device is wrong.
    """
    if size_average is not None or reduce is not None:
        reduction = "mean" if size_average is None or size_average else "sum"
        reduction = reduction if reduce is None or reduce else "none"
    loss, _ = _CROSS_ENTROPY.entry()(
        input,
        target=target,
        weight=weight,
        normalizer=normalizer,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        out_dtype=out_dtype,
        dim=dim,
    )
    return loss


def cross_entropy_with_grad(
    input: Array,
    target: ArrayLike,
    weight: "ArrayLike | None" = None,
    *,
    dim: int | None = None,
    upstream: ArrayLike = 1.0,
    out: Array | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: "ArrayLike | None" = None,
    out_dtype: DTypeLike = None,
) -> tuple[Array, Array]:
    """`cross_entropy` and its gradient with respect to `input`, in one pass and without autograd.

    Args:
        upstream: The gradient with respect to the loss: a number, or an array that broadcasts to
            the loss's shape. Pass a loss scale here, before float16 rounds the gradient.
        out: Where the gradient goes. It may be `input` itself, which a failed call leaves as it is.
    """
    loss, grad = _WITH_GRAD.entry()(
        input,
        target=target,
        weight=weight,
        normalizer=normalizer,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        out_dtype=out_dtype,
        dim=dim,
        upstream=upstream,
        out=out,
    )
    return loss, grad if out is None else out


def cross_entropy_loss(
    x: Array, target: ArrayLike, reduction: str = "mean", ignore_index: int = -100
) -> Array:
    """`cross_entropy` with CANN Bench's prototype. It also takes tensors on an Ascend NPU."""
    if getattr(x, "is_npu", False):
        import logitkit._torch.ascend as ascend

        return ascend.cross_entropy_loss(x, target, reduction, ignore_index)  # type: ignore[no-any-return]
    loss, _ = _CROSS_ENTROPY_LOSS.entry()(
        x,
        target=target,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=0.0,
        logit_scale=1.0,
        z_loss=0.0,
    )
    return loss


def autocast_loss(out_dtype: object, **arguments: "Tensor") -> Arguments:
    """Under autocast the loss of half-precision logits, which come first, is float32."""
    logits = next(iter(arguments.values()))
    widens = out_dtype is None and logits.itemsize == 2 and _arrays.is_autocasting(logits)
    return {"out_dtype": sys.modules["torch"].float32} if widens else {}


def _positions(input: "Tensor", dim: int | None) -> list[int]:
    return _fakes.resized(input.shape, (1 if dim is None else dim) % max(input.dim(), 1), None)


def _fake_loss(
    input: "Tensor", dim: int | None, reduction: str, out_dtype: "torch.dtype | None", **_: object
) -> "Tensor":
    return _fakes.empty(input, _positions(input, dim) if reduction == "none" else (), out_dtype)


def _fake(
    input: "Tensor", dim: int | None, is_recorded: bool, **others: object
) -> tuple["Tensor", "Tensor | None"]:
    loss = _fake_loss(input, dim, **others)  # type: ignore[arg-type]
    classes = input.shape[(1 if dim is None else dim) % input.dim()] if input.dim() else 0
    if not is_recorded or classes < _native.fewest_classes_with_stats:
        return loss, None
    shape = _native.cross_entropy_stats, math.prod(_positions(input, dim))
    return loss, _fakes.empty(input, shape, _fakes.real_dtype(input))


def _fake_with_grad(
    input: "Tensor", out: object, **others: object
) -> tuple["Tensor", "Tensor | None"]:
    loss = _fake_loss(input, **others)  # type: ignore[arg-type]
    return loss, _fakes.empty_like(input) if out is None else None


_PARAMETERS = {**LOSS_PARAMETERS, "dim": optional(INT32)}


def define_loss(name: str, logits: str, op: str | None = None) -> Operator[Results]:
    """The loss under another name, or with another name for its logits."""
    # The gradient is computed only in backward, when the loss scale is known. Stored in forward, in
    # float16, most of it would round to zero.
    return Operator(
        name,
        {logits: ARRAY, **_PARAMETERS},
        ["loss", "stats"],
        lambda **arguments: _fake(arguments.pop(logits), **arguments),
        Gradients([logits, "target"], saved_results=["stats"]),
        prepare=autocast_loss,
        autocast_bytes=2,
        op=op,
        binding="cross_entropy",
    )


_CROSS_ENTROPY = define_loss("cross_entropy", "input")
_CROSS_ENTROPY_LOSS = define_loss("cross_entropy_loss", "x")
_WITH_GRAD = Operator[Results](
    "cross_entropy_with_grad",
    {"input": ARRAY, **_PARAMETERS, "upstream": NUMBER_OR_FLOATS, "out": OUTPUT},
    ["loss", "grad"],
    _fake_with_grad,
    prepare=autocast_loss,
    autocast_bytes=2,
)
