"""Lookups with gradients that only torch computes: sparse ones, and those scaled by frequency.

Each takes the result of the kernel, which has checked the call. Under deferred checks that result
stands wherever an id is bad, and torch never sees the id.
"""

import torch
from torch import Tensor
from torch.nn import functional

from logitkit._torch.formulas import in_range


def embedding(
    checked: Tensor,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None,
    scale_grad_by_freq: bool,
    sparse: bool,
) -> Tensor:
    if weight.shape[0] == 0 and input.numel() > 0:
        return _of_empty_table(checked, weight)
    ids, is_inside = in_range(input, weight.shape[0])
    rows = functional.embedding(
        ids, weight, padding_idx, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse
    )
    return torch.where(is_inside.unsqueeze(-1), rows, checked)


def gather(checked: Tensor, input: Tensor, dim: int, index: Tensor) -> Tensor:
    if input.numel() == 0 and index.numel() > 0:
        return _of_empty_table(checked, input)
    ids, is_inside = in_range(index, input.shape[dim] if input.dim() else 1)
    return torch.where(is_inside, input.gather(dim, ids, sparse_grad=True), checked)


def _of_empty_table(checked: Tensor, table: Tensor) -> Tensor:
    """Every id is bad, and no entry can stand in for it. Backward must still reach the table."""
    return checked + table.sum() if table.requires_grad else checked
