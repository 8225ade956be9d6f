"""softmax, log_softmax and logsumexp for tensors."""

from typing import Any

import torch
from torch import Tensor

from logitkit import _axis, _native
from logitkit._torch import tensors

_HALVES = (torch.float16, torch.bfloat16)


def softmax(input: Tensor, op: str, dim: int, keepdim: bool | None) -> Tensor:
    input = tensors.checked(op, "input", input)
    # PyTorch's autocast runs these in float32 on a GPU, and leaves them alone on a CPU.
    if input.is_cuda and input.dtype in _HALVES and tensors.is_autocasting(input):
        input = input.float()
    result: Tensor = (_run if tensors.can_call_directly(input) else _forward)(
        input, op, dim, keepdim
    )
    return result


def _output(input: Tensor, op: str, dim: int, keepdim: bool | None) -> Tensor:
    if keepdim is None:
        return tensors.empty_like(input)
    return input.new_empty(_axis.reduced_shape(input.shape, dim, keepdim))


def _run(input: Tensor, op: str, dim: int, keepdim: bool | None) -> Tensor:
    out = _output(input, op, dim, keepdim)
    getattr(_native, op)(input, out, dim)
    return out


def _run_backward(input: Tensor, upstream: Tensor, op: str, dim: int) -> Tensor:
    grad = tensors.empty_like(input)
    getattr(_native, op)(input, grad, dim, upstream)
    return grad


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # The input, not the result: callers change results in place.
    ctx.save_for_backward(inputs[0])
    ctx.op, ctx.dim = inputs[1:3]


def _differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    (input,) = ctx.saved_tensors
    run = _run_backward if tensors.can_call_directly(input, upstream) else _backward
    return run(input, upstream, ctx.op, ctx.dim), None, None, None


_forward = torch.library.custom_op("logitkit::softmax", _run, mutates_args=())
_forward.register_fake(_output)
_forward.register_autograd(_differentiate, setup_context=_setup_context)
_backward = torch.library.custom_op("logitkit::softmax_backward", _run_backward, mutates_args=())
_backward.register_fake(lambda input, *_: torch.empty_like(input))
tensors.refuse_double_backward(_backward, "softmax, log_softmax or logsumexp")
