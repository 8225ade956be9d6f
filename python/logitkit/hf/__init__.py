"""Moves a transformers causal model onto the fused head. Importing this imports both libraries."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from logitkit import _errors, _head
from logitkit._linear_cross_entropy import TokenStats
from logitkit._torch.tensors import aligned
from logitkit.hf import _probe
from logitkit.hf._patch import Patch

__all__ = ["PatchReport", "last_stats", "patch", "unpatch"]


@dataclass(frozen=True)
class PatchReport:
    """What `patch` did."""

    fused: bool
    reason: str | None  # Why the head is not fused.
    logit_scale: float
    softcap: float | None
    checks_input_ids: bool

    def __str__(self) -> str:
        head = f"fused head (logit_scale={self.logit_scale:g}, softcap={self.softcap})"
        ids = "checked" if self.checks_input_ids else "not checked"
        return f"{head if self.fused else f'unfused loss: {self.reason}'}; input ids are {ids}"


def patch(
    model: Module,
    *,
    logits: str = "eval",
    return_stats: bool = False,
    workspace_bytes: int | None = None,
) -> PatchReport:
    """Makes `model` compute its loss without the logits, and check its input ids.

    Only a call with labels is fused, and its output has no logits. The model keeps its class, its
    `forward` and its state dict. Patching again replaces the earlier patch.

    Args:
        model: A causal language model, or a wrapper that holds one, such as PEFT's.
        logits: When a call with labels still returns logits, and so takes the unfused loss: "eval"
            (in eval mode, for metrics), "always" or "never".
        return_stats: Whether each loss also computes what `last_stats` returns.
        workspace_bytes: As in `linear_cross_entropy`.
    """
    op = "hf.patch"
    if logits not in ("eval", "always", "never"):
        why = f'is {logits!r}, but must be "eval", "always" or "never".'
        raise _errors.refusal(_errors.ValueError, op, "logits", logits, why)
    hooks = Patch(logits, bool(return_stats), _head.budget(op, workspace_bytes))
    causal = _causal_model(op, model)
    unpatch(model)

    head = causal.get_output_embeddings()
    has_usual_loss = causal.loss_function is ForCausalLMLoss
    reason = (
        _probe.head_obstacle(head) if has_usual_loss else "the model keeps its own loss_function"
    )
    if reason is None and logits == "always":
        reason = 'logits is "always"'
    if reason is None:
        try:
            hooks.scale_and_cap = _probe.find_scale_and_cap(causal)
            head.register_forward_pre_hook(hooks.before_head)
            head.weight.data = aligned(head.weight.data)  # Once, and not in every call.
        except _probe.CannotFuse as obstacle:
            reason = str(obstacle)
    if has_usual_loss:
        hooks.own_loss = vars(causal).get("_loss_function")
        causal.loss_function = hooks.loss
    hooks.find_labels(causal)
    hooks.hook_model(causal)
    # PEFT calls the model's forward directly, past its hooks.
    if model is not causal and hasattr(model, "get_output_embeddings"):
        hooks.hook_model(model)
    table = causal.get_input_embeddings()
    checks_ids = isinstance(getattr(table, "num_embeddings", None), int)
    if checks_ids:
        table.register_forward_pre_hook(hooks.before_embedding)
    return PatchReport(reason is None, reason, *(hooks.scale_and_cap or (1.0, None)), checks_ids)


def unpatch(model: Module) -> None:
    """Undoes `patch`. It does nothing to a model that is not patched."""
    for module in model.modules():
        if (hooks := _patch_of(vars(module).get("_loss_function"))) is not None:
            _probe.restore_loss(module, hooks.own_loss)
        for registered in module._forward_pre_hooks, module._forward_hooks:
            for key in [key for key, hook in registered.items() if _patch_of(hook)]:
                del registered[key]
                module._forward_pre_hooks_with_kwargs.pop(key, None)
                module._forward_hooks_always_called.pop(key, None)


def last_stats(model: Module) -> TokenStats:
    """The statistics of the latest loss of a model that was patched with `return_stats=True`."""
    for module in model.modules():
        hooks = _patch_of(vars(module).get("_loss_function"))
        if hooks is not None and hooks.stats is not None:
            return hooks.stats
    why = "has no statistics. Patch it with return_stats=True, and call it with labels."
    raise _errors.refusal(_errors.ValueError, "hf.last_stats", "model", None, why)


def _patch_of(method: object) -> Patch | None:
    owner = getattr(method, "__self__", None)
    return owner if isinstance(owner, Patch) else None


def _causal_model(op: str, model: object) -> Any:
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            if module.config.is_encoder_decoder or module.get_output_embeddings() is None:
                break
            return module
    kind = type(model).__name__
    why = f"is a {kind}, but must be a causal language model, as from AutoModelForCausalLM."
    raise _errors.refusal(_errors.TypeError, op, "model", kind, why)
