"""softmax, log_softmax and logsumexp for tensors."""

from typing import Any

import torch
from torch import Tensor

from logitkit import _axis, _native
from logitkit._torch import gradient_memory, operators, tensors

_HALVES = (torch.float16, torch.bfloat16)


def softmax(input: Tensor, op: str, dim: int, keepdim: bool | None) -> Tensor:
    input = tensors.checked(op, "input", input)
    # PyTorch's autocast runs these in float32 on a GPU, and leaves them alone on a CPU.
    if input.is_cuda and input.dtype in _HALVES and tensors.is_autocasting(input):
        input = input.float()
    result: Tensor = _forward(input, op, dim, keepdim)
    return result


def _output(input: Tensor, op: str, dim: int, keepdim: bool | None) -> Tensor:
    if keepdim is None:
        return tensors.empty_like(input)
    return tensors.empty(input, _axis.reduced_shape(input.shape, dim, keepdim), input.dtype)


def _run(input: Tensor, op: str, dim: int, keepdim: bool | None) -> Tensor:
    out = _output(input, op, dim, keepdim)
    getattr(_native, op)(input, out, dim)
    return out


def _run_backward(input: Tensor, upstream: Tensor, op: str, dim: int) -> Tensor:
    grad = gradient_memory.empty_like(input)
    getattr(_native, op)(input, grad, dim, upstream)
    return grad


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # The input, not the result: callers change results in place.
    ctx.save_for_backward(inputs[0])
    ctx.op, ctx.dim = inputs[1:3]


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    return _backward(*ctx.saved_tensors, upstream, ctx.op, ctx.dim), None, None, None


_forward = operators.define(
    "softmax", _run, _output, operators.Autograd(_setup_context, _differentiate)
)
_backward = operators.define_backward(
    "softmax_backward",
    _run_backward,
    lambda input, *_: torch.empty_like(input),
    "softmax, log_softmax or logsumexp",
)
