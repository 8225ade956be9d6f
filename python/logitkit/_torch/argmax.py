"""argmax, argmin, max, min and count_nan for tensors."""

from typing import Any

import torch
from torch import Tensor

from logitkit import _axis, _native
from logitkit._torch import tensors, topk


def search(input: Tensor, op: str, dim: int | None, keepdim: bool) -> Tensor:
    input = tensors.checked(op, "input", input)
    if tensors.can_call_directly(input, with_autograd=True):
        return _run_search(input, op, dim, keepdim)
    result: Tensor = _search(input.detach(), op, dim, keepdim)
    return result


def extreme(input: Tensor, op: str, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    input = tensors.checked(op, "input", input)
    if tensors.can_call_directly(input):
        return _run_extreme(input, op, dim, keepdim)
    return topk.with_own_indices(*_extreme(input, op, dim, keepdim))


def _search_output(input: Tensor, op: str, dim: int | None, keepdim: bool) -> Tensor:
    return input.new_empty(_axis.reduced_shape(input.shape, dim, keepdim), dtype=torch.int64)


def _run_search(input: Tensor, op: str, dim: int | None, keepdim: bool) -> Tensor:
    out = _search_output(input, op, dim, keepdim)
    getattr(_native, op)(input, out, dim)
    return out


def _extreme_outputs(input: Tensor, op: str, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    indices = _search_output(input, op, dim, keepdim)
    return input.new_empty(indices.shape), indices


def _run_extreme(input: Tensor, op: str, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    results = _extreme_outputs(input, op, dim, keepdim)
    getattr(_native, op)(input, *results, dim)
    return results


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    topk.save_picks(ctx, inputs[0], output[1], inputs[2])


_search = torch.library.custom_op("logitkit::search", _run_search, mutates_args=())
_search.register_fake(_search_output)
_extreme = torch.library.custom_op("logitkit::extreme", _run_extreme, mutates_args=())
_extreme.register_fake(_extreme_outputs)
_extreme.register_autograd(topk.differentiate, setup_context=_setup_context)
