"""Cross-entropy over a vocabulary that is cut among the ranks of torch.distributed.

Every rank of the group makes the same call, with the same targets and options and its own slice of
the classes, and gets the whole loss. Logits travel only under torch.func and for higher
derivatives. If one rank refuses its arguments or a label, all of them raise. Importing this imports
torch.
"""

from typing import cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from logitkit import _errors, _linear_cross_entropy, _masked
from logitkit._arrays import ArrayLike
from logitkit._cross_entropy import autocast_loss
from logitkit._definition import Arguments, Definition, Gradients
from logitkit._kinds import ANYTHING, ARRAY, INT32, LOSS_PARAMETERS
from logitkit._torch import registry, tensors
from logitkit.distributed._ranks import Ranks

__all__ = ["vocab_parallel_cross_entropy", "vocab_parallel_linear_cross_entropy"]

_SHARD_LOSS = registry.for_tensors(
    Definition(
        "vocab_parallel_cross_entropy",
        {"shard": ARRAY, **LOSS_PARAMETERS, "dim": INT32, "ranks": ANYTHING},
        ["loss", "stats"],
        gradients=Gradients(["shard"], saved_results=["stats"]),
        prepare=autocast_loss,
    )
)
_HEAD_LOSS = registry.for_tensors(
    Definition(
        "vocab_parallel_linear_cross_entropy",
        {**_linear_cross_entropy.PARAMETERS, "ranks": ANYTHING},
        _linear_cross_entropy.RESULTS,
        gradients=_linear_cross_entropy.GRADIENTS,
    )
)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def vocab_parallel_cross_entropy(
    shard: Tensor,
    target: ArrayLike,
    *,
    vocab_start: int,
    vocab_size: int,
    group: "ProcessGroup | None" = None,
    weight: "ArrayLike | None" = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: "ArrayLike | None" = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`cross_entropy` of logits whose last axis is cut among the ranks. Gradients flow.

    Forward gathers five numbers for each position. Backward exchanges nothing.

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
        arguments = _SHARD_LOSS.accept(
            {
                "target": target,
                "weight": weight,
                "normalizer": normalizer,
                "ignore_index": ignore_index,
                "reduction": reduction,
                "label_smoothing": label_smoothing,
                "logit_scale": logit_scale,
                "softcap": softcap,
                "z_loss": z_loss,
                "out_dtype": out_dtype,
                "shard": _local(op, "shard", shard),
                "dim": -1,
                "ranks": ranks,
            }
        )
        classes = shard.shape[-1] if shard.ndim else 0
        shared = _options(arguments), shard.dtype
        ranks.describe(vocab_start, vocab_size, classes, cast(Tensor, arguments["target"]), shared)
        loss, _ = cast(tuple[Tensor, ...], _SHARD_LOSS.dispatch(arguments))
    return loss


@torch.compiler.disable  # type: ignore[untyped-decorator]
def vocab_parallel_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: ArrayLike,
    *,
    vocab_start: int,
    vocab_size: int,
    group: "ProcessGroup | None" = None,
    linear_bias: Tensor | None = None,
    weight: "ArrayLike | None" = None,
    logits_dtype: torch.dtype | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: "ArrayLike | None" = None,
    out_dtype: torch.dtype | None = None,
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
        arguments = _HEAD_LOSS.accept(
            {
                "target": target,
                "weight": weight,
                "normalizer": normalizer,
                "ignore_index": ignore_index,
                "reduction": reduction,
                "label_smoothing": label_smoothing,
                "logit_scale": logit_scale,
                "softcap": softcap,
                "z_loss": z_loss,
                "out_dtype": out_dtype,
                "linear_bias": linear_bias,
                "logits_dtype": logits_dtype,
                "workspace_bytes": workspace_bytes,
                "input": _local(op, "input", input),
                "linear_weight": _local(op, "linear_weight", linear_weight),
                "ranks": ranks,
            }
        )
        classes = len(linear_weight) if linear_weight.ndim else 0
        modes = [arguments[name] for name in ("autocast", "logits_dtype", "workspace_bytes")]
        records = arguments["is_recorded"], arguments["is_recorded"] and input.requires_grad
        shared = _options(arguments), input.shape, input.dtype, modes, records
        ranks.describe(vocab_start, vocab_size, classes, cast(Tensor, arguments["target"]), shared)
        loss, *_ = cast(tuple[Tensor, ...], _HEAD_LOSS.dispatch(arguments))
    return loss


def _local(op: str, name: str, value: object) -> Tensor:
    if isinstance(value, Tensor) and type(value) in tensors.PLAIN_TYPES:
        return value.resolve_neg()
    _masked.refuse(op, name, value)
    kind = type(value).__name__
    why = f"is a {kind}, but must be a plain tensor. Of a DTensor, pass to_local()."
    raise _errors.refusal(_errors.TypeError, op, name, kind, why)


def _options(arguments: Arguments) -> list[object]:
    """The options of the loss that must be the same on every rank."""
    names = "ignore_index", "reduction", "label_smoothing", "logit_scale", "softcap", "z_loss"
    return [arguments[name] for name in names]
