"""Cross-entropy for tensors: the registered operators and their autograd."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from logitkit import _arrays, _errors, _native
from logitkit._arrays import ArrayLike
from logitkit._loss_options import LossOptions, positions_of
from logitkit._torch import gradient_memory, operators, tensors

# Below this, computing a row's statistics again costs less than saving and loading them.
_FEWEST_CLASSES_WITH_STATS = 32

# Every operator begins with _Operands and ends with LossOptions.
_OPERANDS = "Tensor input, Tensor target, Tensor? weight, Tensor? normalizer, Scalar? divisor"
OPTIONS = (
    "str op, int? dim, int ignore_index, str reduction, float label_smoothing, float logit_scale, "
    "float? softcap, float z_loss"
)


class _Operands(NamedTuple):
    input: Tensor
    target: Tensor
    weight: Tensor | None
    normalizer: Tensor | None
    divisor: float | None  # The normalizer, if it is a number.


def loss(
    input: Tensor,
    target: ArrayLike,
    weight: ArrayLike,
    normalizer: ArrayLike,
    options: LossOptions,
    out_dtype: Any,
) -> Tensor:
    operands = accept(input, target, weight, normalizer, options)
    dtype = loss_dtype(input, options, out_dtype)
    if operators.can_call_directly(*operands):
        result = tensors.empty(input, options.loss_shape(input.shape), dtype)
        _call(operands, options, result)
        return result
    saves = torch.is_grad_enabled() and _needs_gradient(operands, options.op)
    results: tuple[Tensor, Tensor] = _forward(*operands, dtype, saves, *options)
    return results[0]


def loss_and_grad(
    input: Tensor,
    target: ArrayLike,
    weight: ArrayLike,
    normalizer: ArrayLike,
    options: LossOptions,
    out_dtype: Any,
    upstream: ArrayLike,
    out: object,
) -> tuple[Tensor, Tensor]:
    operands = accept(input, target, weight, normalizer, options)
    dtype = loss_dtype(input, options, out_dtype)
    seed, factor = _tensor_or_number(options.op, "upstream", upstream, input)
    with torch.no_grad():
        grad = None if out is None else tensors.as_output(options.op, "out", out)
        if not operators.can_call_directly(*operands, seed, grad):
            grad = torch.empty_like(input) if grad is None else grad
            return _fused(*operands, dtype, seed, factor, grad, *options), grad
        grad = tensors.empty_like(input) if grad is None else grad
        result = _run_fused(*operands, dtype, seed, factor, grad, *options)
    # Autograd must learn that values it may have saved are gone.
    torch.autograd.graph.increment_version(grad)
    return result, grad


def accept(
    input: Tensor, target: ArrayLike, weight: ArrayLike, normalizer: ArrayLike, options: LossOptions
) -> _Operands:
    op = options.op
    input = tensors.checked(op, options.input_name, input)
    target = tensors.as_tensor(op, "target", target, input, _arrays.as_ids)
    if weight is not None:
        weight = tensors.as_tensor(op, "weight", weight, input, _arrays.as_floats)
    if normalizer is None:
        return _Operands(input, target, weight, None, None)
    return _Operands(input, target, weight, *_tensor_or_number(op, "normalizer", normalizer, input))


def refuse_constants_with_grad(operands: _Operands, op: str) -> None:
    for name, constant in ("weight", operands.weight), ("normalizer", operands.normalizer):
        if constant is not None and constant.requires_grad:
            why = "requires a gradient, which is not computed. Detach it."
            raise _errors.refusal(_errors.ValueError, op, name, None, why)


def _needs_gradient(operands: _Operands, op: str) -> bool:
    refuse_constants_with_grad(operands, op)
    return operands.input.requires_grad or operands.target.requires_grad


def _tensor_or_number(
    op: str, name: str, value: ArrayLike, like: Tensor
) -> tuple[Tensor | None, float | None]:
    if isinstance(value, (int, float)):
        return None, value
    if isinstance(value, (np.integer, np.floating)):
        return None, float(value)
    return tensors.as_tensor(op, name, value, like, _arrays.as_floats), None


def loss_dtype(input: Tensor, options: LossOptions, out_dtype: Any) -> torch.dtype:
    if out_dtype is not None:
        return tensors.float_dtype(options.op, "out_dtype", out_dtype)
    dtype = input.dtype
    return torch.float32 if dtype.itemsize == 2 and tensors.is_autocasting(input) else dtype


def _call(operands: tuple[Any, ...], options: tuple[Any, ...], *outputs: Any) -> None:
    input, target, weight, normalizer, divisor = operands
    normalizer = divisor if normalizer is None else normalizer
    _native.cross_entropy(input, target, weight, normalizer, options, *outputs)


def _forward_outputs(*arguments: Any) -> tuple[Tensor, Tensor]:
    input, _, _, _, _, dtype, saves, _, dim, _, reduction = arguments[:11]
    shape = positions_of(input.shape, dim)
    positions = math.prod(shape)
    saves = saves and input.numel() >= positions * _FEWEST_CLASSES_WITH_STATS
    real = torch.float64 if input.dtype == torch.float64 else torch.float32
    stats = tensors.empty(input, (_native.cross_entropy_stats if saves else 0, positions), real)
    return tensors.empty(input, shape if reduction == "none" else (), dtype), stats


def _run_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    result, stats = _forward_outputs(*arguments)
    _call(arguments[:5], arguments[7:], result, stats if stats.shape[0] else None)
    return result, stats


def _backward_outputs(*arguments: Any) -> tuple[Tensor, Tensor]:
    # A pair in any case, since torch cannot batch an operator that returns a list.
    input, target, _, _, _, _, _, for_input, for_target = arguments[:9]
    return (
        gradient_memory.empty_like(input) if for_input else input.new_empty(0),
        gradient_memory.empty_like(target) if for_target else input.new_empty(0),
    )


def _run_backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    stats, upstream, for_input, for_target = arguments[5:9]
    grads = _backward_outputs(*arguments)
    wanted = grads[0] if for_input else None, grads[1] if for_target else None
    # A hook for saved tensors may have changed the strides.
    saved = stats.contiguous() if stats.shape[0] else None
    _call(arguments[:5], arguments[9:], None, saved, upstream, *wanted)
    return grads


def _fused_output(*arguments: Any) -> Tensor:
    input, dtype = arguments[0], arguments[5]
    return tensors.empty(input, LossOptions(*arguments[9:]).loss_shape(input.shape), dtype)


def _run_fused(*arguments: Any) -> Tensor:
    seed, factor, grad = arguments[6:9]
    result = _fused_output(*arguments)
    _call(arguments[:5], arguments[9:], result, None, factor if seed is None else seed, grad)
    return result


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    # The gradient is computed only in backward, when the loss scale is known: stored now, in
    # float16, most of it would round to zero.
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    ctx.divisor, ctx.options = inputs[4], inputs[7:]


def _differentiate(ctx: Any, upstream: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
    *operands, stats = ctx.saved_tensors
    for_input, for_target, *others = ctx.needs_input_grad
    rest = (None,) * len(others)
    if upstream is None:
        return None, None, *rest
    grads = _backward(*operands, ctx.divisor, stats, upstream, for_input, for_target, *ctx.options)
    return grads[0] if for_input else None, grads[1] if for_target else None, *rest


def _schema(middle: str, returns: str) -> str:
    return f"({_OPERANDS}, {middle}, {OPTIONS}) -> {returns}"


_forward = operators.define(
    "cross_entropy",
    _run_forward,
    _forward_outputs,
    operators.Autograd(_save, _differentiate),
    schema=_schema("ScalarType dtype, bool saves", "(Tensor, Tensor)"),
)
_backward = operators.define_backward(
    "cross_entropy_backward",
    _run_backward,
    _backward_outputs,
    "cross_entropy",
    schema=_schema(
        "Tensor stats, Tensor upstream, bool for_input, bool for_target", "(Tensor, Tensor)"
    ),
)
_fused = operators.register(
    "cross_entropy_with_grad",
    _run_fused,
    _fused_output,
    schema=_schema("ScalarType dtype, Tensor? upstream, Scalar? factor, Tensor(a!) grad", "Tensor"),
    mutates=["grad"],
    never_copied=[8],  # `grad`, which is written.
)
