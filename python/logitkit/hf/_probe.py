"""Finds out whether a model's head can be fused, and what its code does to the logits.

Config names mislead: `logits_scaling` divides in one model and multiplies in another. So known
values are sent through the code after the head, and the rule that fits them is verified.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

_TOKENS = 2
# Far below and far above any cap.
_TINY, _HUGE = 2.0**-30, 2.0**40


class CannotFuse(Exception):
    """Its message is the reason."""


def head_obstacle(head: Any, patch: object = None) -> str | None:
    """Why the head's output may not be the product with its weight, if there is a reason."""
    if type(head) is not torch.nn.Linear:
        return f"the head is a {type(head).__name__}, not a plain Linear"
    if "forward" in vars(head):
        return "the head's forward has been replaced"
    owners = [getattr(hook, "__self__", hook) for hook in head._forward_pre_hooks.values()]
    hooked = head._forward_hooks or torch.nn.modules.module._global_forward_hooks
    if hooked or any(owner is not patch for owner in owners):
        return "the head has hooks"
    weight = head.weight
    if type(weight) is not torch.nn.Parameter:
        return f"the head's weight is a {type(weight).__name__}, as when it is quantised or sharded"
    if weight.shape != (head.out_features, head.in_features) or hasattr(weight, "_fsdp_flattened"):
        return "the head's weight is sharded"
    if weight.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        return f"the head's weight is quantised to {weight.dtype}"
    if not (weight.is_cpu or weight.is_cuda):
        return f"the head's weight is on {weight.device}"
    return None


def find_scale_and_cap(model: Any) -> tuple[float, float | None]:
    """Runs the model twice, on two tokens. Raises CannotFuse if no scale and cap explain it."""
    head = model.get_output_embeddings()
    count = _TOKENS * head.out_features
    values = 64 * torch.arange(count, dtype=torch.float64, device=head.weight.device).sin()
    values[0], values[1] = _TINY, _HUGE
    values = values.view(1, _TOKENS, -1)
    seen, loss = _run(model, lambda: values.clone())
    if seen.shape != values.shape:
        raise CannotFuse("the model reshapes its logits after the head")
    seen = seen.to(values)
    scale = float(seen.flatten()[0]) / _TINY
    top = float(seen.flatten()[1])
    cap = top if top < scale * _HUGE / 2 else None
    expected = scale * values if cap is None else cap * torch.tanh(scale * values / cap)
    if not (scale > 0 and top > 0 and torch.allclose(seen, expected, rtol=1e-5, atol=0)):
        raise CannotFuse("the model does more to its logits than scale and cap them")
    # The fused path hands that code logits of no tokens, which must not change the loss.
    if not torch.allclose(_run(model, lambda: values[:, :0])[1], loss, rtol=1e-6, atol=0):
        raise CannotFuse("the model's loss uses the logits outside its loss_function")
    return float(f"{scale:.15g}"), cap


def _run(model: Any, head_output: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """What reaches the loss function, and the model's loss if that function returns 0."""
    head: Module = model.get_output_embeddings()
    calls: list[str] = []
    seen: list[Tensor] = []

    def replace(*_: Any) -> Tensor:
        calls.append("head")
        return head_output()

    def record(logits: Tensor, *_: Any, **__: Any) -> Tensor:
        calls.append("loss")
        seen.append(logits)
        return logits.new_zeros(())

    modes = [(module, module.training) for module in model.modules()]
    own_loss = vars(model).get("_loss_function")
    hook = head.register_forward_hook(replace)
    try:
        model.loss_function = record
        model.eval()  # So that no dropout draws from the caller's generator.
        for module, _ in modes:
            # RWKV rescales its weights in place when it runs in another mode than the last time.
            if hasattr(module, "layers_are_rescaled"):
                module.training = not module.layers_are_rescaled
        ids = torch.ones((1, _TOKENS), dtype=torch.int64, device=model.device)
        with torch.no_grad():
            loss = model(input_ids=ids, labels=ids, return_dict=True, use_cache=False).loss
    except Exception as error:
        raise CannotFuse(f"the model failed on a probe of {_TOKENS} tokens: {error!r}") from error
    finally:
        hook.remove()
        restore_loss(model, own_loss)
        for module, training in modes:
            module.training = training
    if calls != ["head", "loss"]:
        raise CannotFuse("the model does not call its head and then its loss_function, once each")
    return seen[0], loss


def restore_loss(model: Any, own_loss: object) -> None:
    """`own_loss` is None if the model had the default of its class."""
    del model._loss_function
    if own_loss is not None:
        model.loss_function = own_loss
