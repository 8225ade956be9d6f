"""The two collectives of a sharded formula, with derivatives of any order and in either mode.

A value is either the same on every rank, or each rank's share of a sum. `Sum` turns shares into the
former, and `Share` hands the former to work that differs by rank. Each is the other's transpose.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from logitkit.distributed._ranks import Ranks


class _Linear(torch.autograd.Function):
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, "Ranks"], output: Tensor) -> None:
        ctx.ranks = inputs[1]

    @classmethod
    def jvp(cls, ctx: Any, tangent: Tensor, _: None) -> Any:
        return cls.apply(tangent, ctx.ranks)

    @classmethod
    def vmap(cls, _: object, axes: tuple[int, None], batch: Tensor, ranks: "Ranks") -> Any:
        return cls.apply(batch.movedim(axes[0], 0), ranks), 0


class Sum(_Linear):
    @staticmethod
    def forward(share: Tensor, ranks: "Ranks") -> Tensor:
        total = share.clone(memory_format=torch.contiguous_format)
        ranks.sum(total)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return Share.apply(upstream, ctx.ranks), None


class Share(_Linear):
    @staticmethod
    def forward(value: Tensor, ranks: "Ranks") -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return Sum.apply(upstream, ctx.ranks), None
