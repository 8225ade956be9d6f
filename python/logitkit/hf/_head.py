"""The hooks that make a head return lazy logits, and the test for heads that cannot be fused."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as every_module

from logitkit._torch.tensors import PLAIN_TYPES
from logitkit.hf._call import running, saved_tensor_hooks
from logitkit.hf._lazy import HeadCall, LazyLogits


def hook(head: Module) -> None:
    """Hooks a head that has no obstacle. Any hooks that it already has are therefore ours."""
    if not head._forward_pre_hooks:
        head.register_forward_pre_hook(before_head)
        head.register_forward_hook(after_head)


def obstacle(head: Any) -> str | None:
    """Why the head must run as it is, if there is a reason."""
    if type(head) is not torch.nn.Linear:
        return f"the head is a {type(head).__name__}, not a plain Linear"
    if "forward" in vars(head):
        return "the head's forward has been replaced"
    if (
        any(one is not before_head for one in head._forward_pre_hooks.values())
        or any(one is not after_head for one in head._forward_hooks.values())
        or head._backward_hooks
        or head._backward_pre_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_backward_pre_hooks
        or every_module._global_backward_hooks
    ):
        return "the head has hooks"
    weight = head.weight
    # The replicas of DataParallel hold plain tensors.
    if type(weight) not in PLAIN_TYPES:
        return f"the head's weight is a {type(weight).__name__}, as when it is quantised or sharded"
    if weight.shape != (head.out_features, head.in_features) or hasattr(weight, "_fsdp_flattened"):
        return "the head's weight is sharded"
    if weight.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        return f"the head's weight is quantised to {weight.dtype}"
    if not (weight.is_cpu or weight.is_cuda):
        return f"the head's weight is on {weight.device}"
    return None


def before_head(head: Module, args: tuple[Tensor, ...]) -> Tensor | None:
    """Saves the hidden states and passes on an empty slice, so that the head computes nothing."""
    call = running.calls[-1] if running.calls else None
    if call is None or not call.is_lazy or call.head is not head:
        return None
    if len(args) != 1 or type(args[0]) not in PLAIN_TYPES or args[0].dim() < 2:
        call.reason = "the head's input is not a plain tensor of hidden states"
    elif torch.is_grad_enabled() != call.grad_enabled:
        call.reason = "the model turns gradients on or off for its head"
    elif saved_tensor_hooks() not in (None, call.saved_tensor_hooks):
        # Backward would run the head again after this call has ended, and so on real logits.
        call.reason = "the model checkpoints its head, or hooks the tensors that it saves"
    else:
        call.hidden = args[0].clone()  # The model may change its own in place after the head.
        return args[0][:0]
    return None


def after_head(head: Any, _: tuple[Tensor, ...], no_logits: Tensor) -> LazyLogits | None:
    call = running.calls[-1] if running.calls else None
    if call is None or not call.is_lazy or call.head is not head or call.hidden is None:
        return None
    hidden, call.hidden = call.hidden, None
    return LazyLogits(HeadCall(call, hidden, head.weight, head.bias), no_logits.dtype)
