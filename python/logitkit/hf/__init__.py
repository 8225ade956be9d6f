"""Moves a transformers causal model onto the fused head. Importing this imports both libraries."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from logitkit import _errors
from logitkit._head import budget
from logitkit._linear_cross_entropy import TokenStats
from logitkit._torch.tensors import aligned
from logitkit.hf import _head, _tables
from logitkit.hf._generate import generate
from logitkit.hf._loss import Loss
from logitkit.hf._patch import OWN_LOSS, TRL_HEAD, Patch
from logitkit.hf._probe import Finding, probe

__all__ = ["PatchReport", "generate", "last_stats", "patch", "unpatch"]

# For each choice of `logits`, the values of `model.training` at which a call is fused.
_FUSED_MODES = {"eval": (True,), "always": (), "never": (True, False)}


@dataclass(frozen=True)
class PatchReport:
    """What `patch` found. A later call that cannot be fused says so in a warning."""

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
    `forward` and its state dict. Patching again replaces the earlier patch. Where the loss cannot
    be fused, the model computes its logits as before, and one warning says why.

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
    loss = Loss(bool(return_stats), budget(op, workspace_bytes))
    causal = _causal_model(op, model)
    unpatch(model)

    obstacle = _obstacle(causal)
    findings = {
        training: probe(causal, training) if obstacle is None else Finding(obstacle)
        for training in _FUSED_MODES[logits]
    }
    hooks = Patch(causal, loss, {training: one.reason for training, one in findings.items()})
    hooks.hook(causal)
    # PEFT calls the model's forward directly, past its hooks.
    if model is not causal and hasattr(model, "get_output_embeddings"):
        hooks.hook(model)
    if causal.loss_function is ForCausalLMLoss:
        loss.replaced = vars(causal).get("_loss_function")
        causal.loss_function = loss
    if None in hooks.obstacles.values():
        head = causal.get_output_embeddings()
        head.weight.data = aligned(head.weight.data)  # Once, and not in every call.
        _head.hook(head)
    checks_ids = _tables.hook(causal)

    if not findings:
        return PatchReport(False, 'logits is "always"', 1.0, None, checks_ids)
    reason, scale, cap = findings.get(causal.training, findings[True])
    if reason is not None:
        hooks.warn(reason)
    return PatchReport(reason is None, reason, float(f"{scale:.15g}"), cap, checks_ids)


def unpatch(model: Module) -> None:
    """Undoes `patch`. It does nothing to a model that is not patched."""
    for module in model.modules():
        if isinstance(loss := vars(module).get("_loss_function"), Loss):
            del vars(module)["_loss_function"]
            if loss.replaced is not None:
                vars(module)["_loss_function"] = loss.replaced
        for registered in module._forward_pre_hooks, module._forward_hooks:
            for key in [key for key, hook in registered.items() if _is_ours(hook)]:
                del registered[key]
                module._forward_pre_hooks_with_kwargs.pop(key, None)
                module._forward_hooks_always_called.pop(key, None)


def last_stats(model: Module) -> TokenStats:
    """The statistics of the latest loss of a model that was patched with `return_stats=True`."""
    for module in model.modules():
        loss = vars(module).get("_loss_function")
        if isinstance(loss, Loss) and loss.stats is not None:
            return loss.stats
    why = "has no statistics. Patch it with return_stats=True, and call it with labels."
    raise _errors.refusal(_errors.ValueError, "hf.last_stats", "model", None, why)


def _is_ours(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(f"{__name__}.")


def _obstacle(causal: Any) -> str | None:
    # Accelerate keeps the forward that it wraps under the second name.
    for name in "forward", "_original_forward":
        scope = getattr(vars(causal).get(name), "__globals__", {})
        if scope.get("__name__", "").startswith("trl."):
            return TRL_HEAD
    if causal.loss_function is not ForCausalLMLoss:
        return OWN_LOSS
    return _head.obstacle(causal.get_output_embeddings())


def _causal_model(op: str, model: object) -> Any:
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        if isinstance(module, PreTrainedModel):
            if module.config.is_encoder_decoder or module.get_output_embeddings() is None:
                break
            return module
    kind = type(model).__name__
    why = f"is a {kind}, but must be a causal language model, as from AutoModelForCausalLM."
    raise _errors.refusal(_errors.TypeError, op, "model", kind, why)
