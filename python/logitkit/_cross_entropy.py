"""Cross-entropy's public functions, and their NumPy side."""

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from logitkit import _arrays, _native
from logitkit._arrays import ArrayLike, NumpyArray
from logitkit._loss_options import LossOptions, loss_options

if TYPE_CHECKING:
    import torch

Array = TypeVar("Array", NumpyArray, "torch.Tensor")


def cross_entropy(
    input: Array,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    dim: int | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: ArrayLike | None = None,
    out_dtype: Any = None,
) -> Array:
    """The cross-entropy of logits, as torch.nn.functional.cross_entropy. Gradients flow.

    Args:
        input: Logits of shape (C), (N, C) or (N, C, d1, ...), with any strides.
        target: A class for each position, in any integer type, or probabilities in a float type
            and the shape of `input`.
        weight: A weight for each class.
        dim: The class axis: 1 by default, as in PyTorch; -1 for (batch, time, vocabulary).
        ignore_index: Positions with this class add nothing to the loss or its denominator.
        reduction: "mean", "sum" or "none".
        label_smoothing: The share of the target that is spread evenly over all classes.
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
    options = loss_options(
        "cross_entropy", dim, ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss
    )
    return _loss(input, target, weight, normalizer, options, out_dtype)


def cross_entropy_with_grad(
    input: Array,
    target: ArrayLike,
    weight: ArrayLike | None = None,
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
    normalizer: ArrayLike | None = None,
    out_dtype: Any = None,
) -> tuple[Array, Array]:
    """`cross_entropy` and its gradient with respect to `input`, in one pass and without autograd.

    Args:
        upstream: The gradient with respect to the loss: a number, or an array that broadcasts to
            the loss's shape. Pass a loss scale here, before float16 rounds the gradient.
        out: Where the gradient goes. It may be `input` itself, which a failed call leaves as it is.
    """
    op = "cross_entropy_with_grad"
    options = loss_options(
        op, dim, ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss
    )
    if _arrays.is_tensor(input):
        import logitkit._torch.cross_entropy as with_torch

        results: Any = with_torch.loss_and_grad(
            input, target, weight, normalizer, options, out_dtype, upstream, out
        )
    else:
        operands = _operands(input, target, weight, normalizer, options)
        loss = _empty_loss(operands[0], options, out_dtype)
        grad = np.empty_like(operands[0]) if out is None else _arrays.as_output(op, "out", out)
        _native.cross_entropy(
            *operands, options, loss, None, _factor(op, "upstream", upstream), grad
        )
        results = loss, grad
    return results[0], results[1]


def cross_entropy_loss(
    x: Array, target: ArrayLike, reduction: str = "mean", ignore_index: int = -100
) -> Array:
    """`cross_entropy` with CANN Bench's prototype."""
    options = loss_options("cross_entropy_loss", None, ignore_index, reduction)
    return _loss(x, target, None, None, options, None)


def _loss(
    input: Array,
    target: ArrayLike,
    weight: ArrayLike,
    normalizer: ArrayLike,
    options: LossOptions,
    out_dtype: Any,
) -> Array:
    if _arrays.is_tensor(input):
        import logitkit._torch.cross_entropy as with_torch

        loss: Any = with_torch.loss(input, target, weight, normalizer, options, out_dtype)
    else:
        operands = _operands(input, target, weight, normalizer, options)
        loss = _empty_loss(operands[0], options, out_dtype)
        _native.cross_entropy(*operands, options, loss)
    return loss  # type: ignore[no-any-return]


def _operands(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike,
    normalizer: ArrayLike,
    options: LossOptions,
) -> tuple[NumpyArray, NumpyArray, NumpyArray | None, NumpyArray | float | None]:
    op = options.op
    return (
        _arrays.as_array(op, options.input_name, input),
        _arrays.as_ids(op, "target", target),
        None if weight is None else _arrays.as_floats(op, "weight", weight),
        None if normalizer is None else _factor(op, "normalizer", normalizer),
    )


def _factor(op: str, name: str, value: ArrayLike) -> NumpyArray | float:
    if isinstance(value, (np.integer, np.floating)):
        return float(value)
    return value if isinstance(value, (int, float)) else _arrays.as_floats(op, name, value)


def _empty_loss(input: NumpyArray, options: LossOptions, out_dtype: Any) -> NumpyArray:
    if out_dtype is not None:
        out_dtype = _arrays.float_dtype(options.op, "out_dtype", out_dtype)
    return np.empty(
        options.loss_shape(input.shape), input.dtype if out_dtype is None else out_dtype
    )
