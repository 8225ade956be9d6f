"""The two collectives of a sharded formula, with derivatives of any order and in either mode.

A value is either the same on every rank, or each rank's share of a sum. `Sum` turns shares into the
former, and `Share` hands the former to work that differs by rank. Each is the other's transpose.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

AllReduce: TypeAlias = Callable[[Tensor], None]


class _Linear(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, AllReduce], output: Tensor) -> None:
        ctx.all_reduce = inputs[1]

    @classmethod
    def jvp(cls, ctx: Any, tangent: Tensor, _: None) -> Any:
        return cls.apply(tangent, ctx.all_reduce)

    @classmethod
    def vmap(cls, _: object, axes: tuple[int, None], batch: Tensor, all_reduce: AllReduce) -> Any:
        return cls.apply(batch.movedim(axes[0], 0), all_reduce), 0


class Sum(_Linear):
    @staticmethod
    def forward(share: Tensor, all_reduce: AllReduce) -> Tensor:
        total = share.clone(memory_format=torch.contiguous_format)
        all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return Share.apply(upstream, ctx.all_reduce), None


class Share(_Linear):
    @staticmethod
    def forward(value: Tensor, all_reduce: AllReduce) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return Sum.apply(upstream, ctx.all_reduce), None
