"""Why a head cannot be fused. Each reason is a clause, or "" where there is none."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn import Linear, Module
from torch.nn.modules import module as every_module

from logitkit._torch.tensors import PLAIN_TYPES
from logitkit.hf import _sharded
from logitkit.hf._compile import may_break_graph
from logitkit.hf._tables import is_served


def layers(head: Any) -> list[Module]:
    """The head, or the copies of it among which PEFT's wrapper for modules_to_save chooses."""
    if type(head).__name__ == "ModulesToSaveWrapper":
        return [head.original_module, *head.modules_to_save.values()]
    return [head]


def is_ours(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("logitkit.hf.")


def obstacle(model: Module, head: Module) -> str:
    """Why the head must run as it is, if the model's structure gives a reason."""
    if (
        every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
    ):
        return "every module has hooks"
    for layer in layers(head):
        kind = type(layer).__bases__[-1] if _sharded.is_fsdp(layer) else type(layer)
        if kind is not Linear:
            return f"the head is a {_name(kind)}, not a plain Linear"
        if additions := _additions(layer):
            if is_dynamo_compiling() and not may_break_graph():
                return "the head is sharded or has hooks, and fullgraph=True allows no graph break"
            if reason := _foreign(layer, additions):
                return str(reason)
        # A hook further out may free the weights, as FSDP's does, before the loss has read them.
        for holder in _holders(model, layer) or ():
            hooks = holder._forward_hooks.values()  # Only the model itself has one of ours.
            if len(hooks) > 0 and not any(is_ours(one) for one in hooks):
                return f"the {type(holder).__name__} that holds the head has hooks"
    return ""


def weight_obstacle(layer: Any) -> str:
    """Why the head must run as it is, if its weight gives a reason."""
    weight = layer.weight
    if _sharded.is_dtensor(weight):
        if not _sharded.is_cut_by_class(weight) or not _additions(layer):
            return "the head's weight is sharded in another way than by ColwiseParallel"
    elif type(weight) not in PLAIN_TYPES:  # The replicas of DataParallel hold plain tensors.
        return f"the head's weight is a {type(weight).__name__}, as when it is quantised"
    # PEFT's copy of a tied head has the two sizes swapped, so only their product is compared.
    is_whole = weight.dim() == 2 and weight.numel() == layer.out_features * layer.in_features
    if not is_whole or hasattr(weight, "_fsdp_flattened"):
        return "the head's weight is sharded, or does not have the size that the head declares"
    if weight.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        return f"the head's weight is quantised to {weight.dtype}"
    return "" if is_served(weight) else f"the head's weight is on {weight.device}"


def _additions(layer: Module) -> list[Any]:
    """What others have added to a layer's call."""
    hooks = (
        *layer._forward_pre_hooks.values(),
        *layer._forward_hooks.values(),
        *layer._backward_pre_hooks.values(),
        *layer._backward_hooks.values(),
    )
    additions = [one for one in hooks if not is_ours(one)]
    return [*additions, layer.forward] if "forward" in vars(layer) else additions


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _foreign(layer: Module, additions: list[Any]) -> str:
    for one in additions:
        if not _sharded.only_moves_data(one):
            is_forward = one is vars(layer).get("forward")
            return "the head's forward has been replaced" if is_forward else "the head has hooks"
    return ""


def _holders(module: Module, layer: Module) -> list[Module] | None:
    """The modules between `module` and `layer`, or None. A head is usually the last child."""
    children = [child for child in module._modules.values() if child is not None][::-1]
    if any(child is layer for child in children):
        return []
    for child in children:
        if (inner := _holders(child, layer)) is not None:
            return [child, *inner]
    return None


def _name(kind: type) -> str:
    """PEFT's adapted layers are called Linear too."""
    return f"{kind.__module__}.Linear" if kind.__name__ == "Linear" else kind.__name__
