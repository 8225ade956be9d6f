"""Cross-entropy over a vocabulary that is cut among the ranks of torch.distributed.

Every rank of the group makes the same call, with the same targets and options and its own slice of
the classes, and gets the whole loss. Logits never travel. If one rank refuses its arguments or a
label, all of them raise. Importing this imports torch.
"""

from typing import Any

import torch
from torch import Tensor

from logitkit import _errors, _masked, _native
from logitkit._arrays import ArrayLike
from logitkit._loss_options import LossOptions, loss_options
from logitkit._torch import cross_entropy, head, linear_cross_entropy, tensors
from logitkit.distributed._ranks import Ranks

__all__ = ["vocab_parallel_cross_entropy", "vocab_parallel_linear_cross_entropy"]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def vocab_parallel_cross_entropy(
    shard: Tensor,
    target: ArrayLike,
    *,
    vocab_start: int,
    vocab_size: int,
    group: Any = None,
    weight: ArrayLike | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: ArrayLike | None = None,
    out_dtype: Any = None,
) -> Tensor:
    """`cross_entropy` of logits whose last axis is cut among the ranks. Gradients flow.

    Five numbers a position travel in forward, and nothing in backward.

    Args:
        shard: This rank's logits, of shape (..., classes). Ranks may hold different numbers of
            classes, at least one each, which together cover the vocabulary once.
        target: Classes of the whole vocabulary, of shape (...).
        vocab_start: The first class of `shard`.
        vocab_size: The number of classes on all ranks together.
        group: The process group; by default, the world.
        weight: A weight for each class of the whole vocabulary.
    """
    op = "vocab_parallel_cross_entropy"
    ranks = Ranks(op, group, shard)
    with ranks.together():
        options = loss_options(
            op, -1, ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss
        )
        shard = tensors.checked(op, "shard", _local(op, "shard", shard))
        operands = cross_entropy.accept(shard, target, weight, normalizer, options)
        if torch.is_grad_enabled():
            cross_entropy.refuse_constants_with_grad(operands, op)
        dtype = cross_entropy.loss_dtype(shard, options, out_dtype)
        classes = shard.shape[-1] if shard.ndim else 0
        ranks.describe(vocab_start, vocab_size, classes, operands.target, (options, shard.dtype))
        loss: Tensor = _ShardLoss.apply(*operands, options, dtype, ranks)
    return loss


@torch.compiler.disable  # type: ignore[untyped-decorator]
def vocab_parallel_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: ArrayLike,
    *,
    vocab_start: int,
    vocab_size: int,
    group: Any = None,
    linear_bias: Tensor | None = None,
    weight: ArrayLike | None = None,
    logits_dtype: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: ArrayLike | None = None,
    out_dtype: Any = None,
    workspace_bytes: int | None = None,
) -> Tensor:
    """`linear_cross_entropy` of a head whose rows are cut among the ranks. Gradients flow.

    `input` is the same on every rank, and backward sums its gradient over them. `linear_weight` and
    `linear_bias` hold this rank's classes. `workspace_bytes` holds for a slice of the average size.
    The other arguments are those of `vocab_parallel_cross_entropy`.
    """
    op = "vocab_parallel_linear_cross_entropy"
    ranks = Ranks(op, group, input)
    with ranks.together():
        options = loss_options(
            op, None, ignore_index, reduction, label_smoothing, logit_scale, softcap, z_loss
        )
        rows = _local(op, "linear_weight", linear_weight)
        arguments = _local(op, "input", input), rows, linear_bias, logits_dtype, workspace_bytes
        request = linear_cross_entropy.forward_request(
            arguments, target, weight, normalizer, options, out_dtype, False
        )
        wanted = request.head.wanted_grads()
        shared = options, input.shape, input.dtype, request.head[3:], wanted[0], any(wanted)
        ranks.describe(
            vocab_start, vocab_size, len(rows) if rows.ndim else 0, request.target, shared
        )
        loss: Tensor = _HeadLoss.apply(*request.head[:3], request, ranks)
    return loss


def _local(op: str, name: str, value: object) -> Tensor:
    if isinstance(value, Tensor) and type(value) in (Tensor, torch.nn.Parameter):
        return value.resolve_neg()
    _masked.refuse(op, name, value)
    kind = type(value).__name__
    why = f"is a {kind}, but must be a plain tensor. Of a DTensor, pass to_local()."
    raise _errors.refusal(_errors.TypeError, op, name, kind, why)


def _readable(upstream: Tensor) -> Tensor:
    return tensors.aligned(upstream.resolve_neg())


def _refuse_graph(op: str) -> None:
    if torch.is_grad_enabled():  # Within backward, that means create_graph=True.
        raise RuntimeError(f"{op}: double backward is not supported.")


class _ShardLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        shard: Tensor,
        target: Tensor,
        weight: Tensor | None,
        normalizer: Tensor | None,
        divisor: float | None,
        options: LossOptions,
        dtype: torch.dtype,
        ranks: Ranks,
    ) -> Tensor:
        loss = tensors.empty(shard, options.loss_shape(shard.shape), dtype)
        shape = _native.vocab_parallel_stats, shard.shape[:-1].numel()
        stats = tensors.empty(shard, shape, head.real_dtype(shard))
        ctx.save_for_backward(shard, target, weight, normalizer, stats)
        ctx.settings = divisor, options, ranks
        by = divisor if normalizer is None else normalizer
        _native.vocab_parallel_cross_entropy(shard, target, weight, by, options, ranks, loss, stats)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_graph("vocab_parallel_cross_entropy")
        shard, target, weight, normalizer, stats = ctx.saved_tensors
        divisor, options, ranks = ctx.settings
        by = divisor if normalizer is None else normalizer
        grad = tensors.empty_like(shard)
        _native.vocab_parallel_cross_entropy(
            shard, target, weight, by, options, ranks, None, stats, _readable(upstream), grad
        )
        return grad, *[None] * 7


class _HeadLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        request, ctx.ranks = arguments[3:]
        results = linear_cross_entropy.run(request, ctx.ranks)
        linear_cross_entropy.save(ctx, request, results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        _refuse_graph("vocab_parallel_linear_cross_entropy")
        return linear_cross_entropy.differentiate(
            ctx,
            None if upstream is None else _readable(upstream),
            lambda request: linear_cross_entropy.run(request, ctx.ranks),
            ctx.ranks.sum,
        )
