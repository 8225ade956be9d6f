"""Heads under FSDP2 and tensor parallelism."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

# torch.distributed is imported only where a model already uses it, since some builds lack it.
_FSDP, _DTENSOR = "torch.distributed.fsdp", "torch.distributed.tensor"


def is_fsdp(module: Module) -> bool:
    return hasattr(type(module), "unshard") and isinstance(module, sys.modules[_FSDP].FSDPModule)


def is_dtensor(value: object) -> bool:
    return type(value).__name__ == "DTensor" and isinstance(value, sys.modules[_DTENSOR].DTensor)


def only_moves_data(function: Any) -> bool:
    """Whether a hook or a forward of a head gives every rank the whole of the usual logits."""
    home = str(getattr(function, "__module__", ""))
    if home.startswith(_FSDP):
        return True
    if home not in (f"{_DTENSOR}._api", "transformers.distributed.tensor_parallel"):
        return False
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel

    closure = inspect.getclosurevars(function).nonlocals
    if (style := closure.get("self")) is not None:
        forward = getattr(closure.get("original_forward"), "__func__", None)
        return (
            type(style) is sys.modules[home].ColwiseParallel
            and forward is torch.nn.Linear.forward
            and style.input_layouts == style.output_layouts == Replicate()
            and style.use_local_output
        )
    prepare = closure.get("output_fn", closure.get("input_fn"))
    if getattr(prepare, "func", None) is ColwiseParallel._prepare_output_fn:
        return bool(prepare.args == ((Replicate(),), True))
    return getattr(prepare, "func", None) is ColwiseParallel._prepare_input_fn


def is_cut_by_class(weight: Any) -> bool:
    """Whether each rank of one group holds some of the weight's rows."""
    ranks = weight.device_mesh.size()
    return (
        weight.device_mesh.ndim == 1
        and type(weight.placements[0]) is sys.modules[_DTENSOR].Shard
        and weight.placements[0].dim == 0
        and _rows_per_rank(weight) * (ranks - 1) < len(weight)
    )


def linear(hidden: Tensor, weight: Any, bias: Any) -> Tensor:
    """The whole logits, on every rank."""
    whole = type(weight).from_local(hidden, weight.device_mesh)
    logits: Any = torch.nn.functional.linear(whole, weight, bias)
    return logits.full_tensor().contiguous()  # type: ignore[no-any-return]


def loss(hidden: Tensor, weight: Any, bias: Any, target: Tensor, options: dict[str, Any]) -> Tensor:
    from logitkit.distributed import vocab_parallel_linear_cross_entropy

    return vocab_parallel_linear_cross_entropy(  # type: ignore[no-any-return]
        hidden,
        weight.to_local(),
        target,
        linear_bias=None if bias is None else bias.to_local(),
        vocab_start=_rows_per_rank(weight) * weight.device_mesh.get_local_rank(),
        vocab_size=len(weight),
        group=weight.device_mesh.get_group(),
        **options,
    )


def _rows_per_rank(weight: Any) -> int:
    return -(-len(weight) // int(weight.device_mesh.size()))
