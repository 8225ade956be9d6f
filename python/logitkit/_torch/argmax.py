"""argmax, argmin, max, min and count_nan for tensors."""

from typing import Any

import torch
from torch import Tensor

from logitkit import _axis, _native
from logitkit._torch import operators, tensors, topk


def search(input: Tensor, op: str, dim: int | None, keepdim: bool) -> Tensor:
    result: Tensor = _search(tensors.checked(op, "input", input), op, dim, keepdim)
    return result


def extreme(input: Tensor, op: str, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return topk.with_own_indices(*_extreme(tensors.checked(op, "input", input), op, dim, keepdim))


def _search_output(input: Tensor, op: str, dim: int | None, keepdim: bool) -> Tensor:
    return tensors.empty(input, _axis.reduced_shape(input.shape, dim, keepdim), torch.int64)


def _run_search(input: Tensor, op: str, dim: int | None, keepdim: bool) -> Tensor:
    out = _search_output(input, op, dim, keepdim)
    getattr(_native, op)(input, out, dim)
    return out


def _extreme_outputs(input: Tensor, op: str, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    indices = _search_output(input, op, dim, keepdim)
    return tensors.empty(input, indices.shape, input.dtype), indices


def _run_extreme(input: Tensor, op: str, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    results = _extreme_outputs(input, op, dim, keepdim)
    getattr(_native, op)(input, *results, dim)
    return results


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    topk.save_picks(ctx, inputs[0], output[1], inputs[2])


_search = operators.define("search", _run_search, _search_output)
_extreme = operators.define(
    "extreme",
    _run_extreme,
    _extreme_outputs,
    operators.Autograd(_setup_context, topk.differentiate),
)
