"""topk for tensors, and the gradient that it shares with max and min."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from logitkit import _axis, _native
from logitkit._torch import gradient_memory, operators, tensors


def topk(input: Tensor, k: int, dim: int) -> tuple[Tensor, Tensor]:
    return with_own_indices(*_forward(tensors.checked("topk", "input", input), k, dim))


def with_own_indices(values: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """Backward keeps the indices, so the caller gets a copy that it may change."""
    return values, indices.clone() if values.requires_grad else indices


def save_picks(ctx: Any, input: Tensor, indices: Tensor, dim: int) -> None:
    ctx.save_for_backward(indices)
    ctx.mark_non_differentiable(indices)
    ctx.shape, ctx.dim = input.shape, dim


def differentiate(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    grad = _backward(*ctx.saved_tensors, upstream, ctx.shape, ctx.dim)
    return grad, *[None] * (len(ctx.needs_input_grad) - 1)


def _outputs(input: Tensor, k: int, dim: int) -> tuple[Tensor, Tensor]:
    shape = _axis.topk_shape(input.shape, k, dim)
    return tensors.empty(input, shape, input.dtype), tensors.empty(input, shape, torch.int64)


def _run(input: Tensor, k: int, dim: int) -> tuple[Tensor, Tensor]:
    results = _outputs(input, k, dim)
    _native.topk(input, k, *results, dim)
    return results


def _backward_output(indices: Tensor, upstream: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    return gradient_memory.empty(upstream, shape, list(range(len(shape))))


def _run_backward(indices: Tensor, upstream: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    grad = _backward_output(indices, upstream, shape, dim)
    _native.topk_backward(indices, upstream, grad, dim)
    return grad


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    save_picks(ctx, inputs[0], output[1], inputs[2])


_forward = operators.define(
    "topk", _run, _outputs, operators.Autograd(_setup_context, differentiate)
)
_backward = operators.define_backward(
    "topk_backward", _run_backward, _backward_output, "topk, max or min"
)
