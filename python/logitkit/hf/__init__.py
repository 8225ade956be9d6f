"""Moves a transformers model onto the fused head. Importing this imports both libraries."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from logitkit import _errors, _options
from logitkit._head import budget
from logitkit._linear_cross_entropy import TokenStats
from logitkit._torch.tensors import PLAIN_TYPES, aligned, float_dtype
from logitkit.hf import _loss_function, _obstacles, _sharded, _tables
from logitkit.hf._compile import WholeCall
from logitkit.hf._generate import generate
from logitkit.hf._loss import Loss
from logitkit.hf._patch import TRL_HEAD, Patch, end_interrupted_calls
from logitkit.hf._score import Scorer, TokenScores, check_ids

__all__ = ["PatchReport", "generate", "last_report", "last_stats", "patch", "score", "unpatch"]


@dataclass(frozen=True)
class PatchReport:
    """What `patch` expects from the model's structure and config, or what a call did."""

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
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logits_dtype: torch.dtype | None = None,
) -> PatchReport:
    """Makes `model` compute its loss without the logits, and check the ids of its tables.

    Only a call with labels is fused, and its output has no logits. The model is not run, and keeps
    its class, its `forward` and its state dict. Patching again replaces the earlier patch. Where
    the loss cannot be fused, the model computes its logits as before, and one warning says why.

    Args:
        model: A causal, masked or encoder-decoder language model, or a wrapper that holds one, such
            as PEFT's.
        logits: When a call with labels still returns logits, and so takes the unfused loss: "eval"
            (in eval mode, for metrics), "always" or "never".
        return_stats: Whether each loss also computes what `last_stats` returns.
        label_smoothing: As in `cross_entropy`, whether a call is fused or not. So is `z_loss`.
        workspace_bytes: As in `linear_cross_entropy`, for fused calls. So is `logits_dtype`.
    """
    op = "hf.patch"
    if logits not in ("eval", "always", "never"):
        why = f'is {logits!r}, but must be "eval", "always" or "never".'
        raise _errors.refusal(_errors.ValueError, op, "logits", logits, why)
    loss = Loss(
        *_head_options(op, workspace_bytes, logits_dtype),
        bool(return_stats),
        _number_up_to(op, "label_smoothing", label_smoothing, 1),
        _number_up_to(op, "z_loss", z_loss, torch.finfo(torch.float32).max),
    )
    inner = _language_model(op, model)
    unpatch(model)
    hooks = Patch(inner, loss, logits)
    hooks.hook(model, inner)
    _loss_function.wrap(inner, loss)
    hooks.scale, hooks.cap = _declared_scale_and_cap(inner.config.get_text_config(decoder=True))
    if logits == "always":
        hooks.reason = hooks.unfused_by_choice()
    elif reason := _obstacle(inner):
        hooks.reason = reason
        hooks.warn(reason)
    else:
        for layer in _obstacles.layers(inner.get_output_embeddings()):
            weight: Any = layer.weight
            if type(weight) in PLAIN_TYPES:
                weight.data = aligned(weight.data)  # Otherwise each call would copy it.
    return last_report(model)


def unpatch(model: Module) -> None:
    """Undoes `patch`. It does nothing to a model that is not patched."""
    for module in model.modules():
        end_interrupted_calls(module)
        if (hooks := _patch_on(module)) is not None:
            hooks.is_undone = True
        if isinstance(vars(module).get("__call__"), WholeCall):
            del vars(module)["__call__"]
        _loss_function.unwrap(module)
        for registered in module._forward_pre_hooks, module._forward_hooks:
            for key in [key for key, hook in registered.items() if _obstacles.is_ours(hook)]:
                del registered[key]
                module._forward_pre_hooks_with_kwargs.pop(key, None)
                module._forward_hooks_always_called.pop(key, None)


def last_report(model: Module) -> PatchReport:
    """What a patched model's latest call with labels did. Before one, what `patch` returned."""
    op = "hf.last_report"
    if (hooks := _patch_of(model)) is None:
        raise _errors.refusal(_errors.ValueError, op, "model", None, "is not patched.")
    scale, cap = (float(f"{number:.15g}") for number in (hooks.scale, hooks.cap))
    checks_ids = _tables.checks_input_ids(_language_model(op, model))
    return PatchReport(not hooks.reason, hooks.reason or None, scale, cap or None, checks_ids)


def last_stats(model: Module) -> TokenStats:
    """The statistics of the latest loss of a model that was patched with `return_stats=True`."""
    if (hooks := _patch_of(model)) is not None and hooks.loss.stats is not None:
        return hooks.loss.stats
    why = "has no statistics. Patch it with return_stats=True, and call it with labels."
    raise _errors.refusal(_errors.ValueError, "hf.last_stats", "model", None, why)


def score(
    model: Module,
    input_ids: Tensor | None,
    labels: Tensor,
    *,
    workspace_bytes: int | None = None,
    logits_dtype: torch.dtype | None = None,
    **inputs: Any,
) -> TokenScores:
    """Each label's log-probability, and whether it is the greedy choice, without the logits.

    The model need not be patched. It runs in eval mode and without gradients, and is left as it
    was. Where its loss cannot be fused, the scores come from its logits, and one warning says why.

    Args:
        model: As in `patch`.
        input_ids: Shape (B, T), or None for a model that takes others, such as `input_features`.
        labels: Shape (B, L), as the model takes them: not shifted, and -100 where not to be scored.
        inputs: Further arguments of the model, such as `attention_mask`.

    Returns:
        (logprobs, is_greedy), of shape (B, L). Element [b, t] is that of labels[b, t]. It is 0 or
        False at -100, and at t = 0 for a causal model, which does not predict its first token.
    """
    op = "hf.score"
    check_ids(input_ids, labels)
    scorer = Scorer(*_head_options(op, workspace_bytes, logits_dtype))
    inner = _language_model(op, model)
    if input_ids is not None:
        inputs["input_ids"] = input_ids
    if (hooks := _patch_of(model)) is None:
        hooks = Patch(inner, scorer, "never")
        hooks.hook(model, inner)
    modes = [(one, one.training) for _, one in model.named_modules(remove_duplicate=False)]
    try:
        with hooks.taking(scorer), torch.no_grad(), torch.compiler.set_stance("force_eager"):
            model.eval()(**inputs, labels=labels)
    finally:
        for module, training in modes:
            end_interrupted_calls(module)
            if module.training != training:
                module.train(training)  # It may do more than set the flag, such as swap kernels.
        if hooks.loss is scorer:
            unpatch(model)
    return scorer.scores_of(labels)


def _head_options(
    op: str, workspace_bytes: object, dtype: object
) -> tuple[int | None, torch.dtype | None]:
    logits_dtype = None if dtype is None else float_dtype(op, "logits_dtype", dtype)
    return budget(op, workspace_bytes), logits_dtype


def _patch_of(model: Module) -> Patch | None:
    return next(filter(None, map(_patch_on, model.modules())), None)


def _patch_on(module: Module) -> Patch | None:
    for hook in module._forward_pre_hooks.values():
        if isinstance(owner := getattr(hook, "__self__", None), Patch) and not owner.is_undone:
            return owner
    return None


def _number_up_to(op: str, name: str, value: object, most: float) -> float:
    number = _options.number(op, name, value)
    if not 0 <= number <= most:
        why = f"is {number}, but must be in [0, {most:g}]."
        raise _errors.refusal(_errors.ValueError, op, name, number, why)
    return number


def _obstacle(model: Any) -> str:
    """Why the head cannot be fused, as far as that shows without a call, or ""."""
    # Accelerate keeps the forward that it wraps under the second name.
    for name in "forward", "_original_forward":
        scope = getattr(vars(model).get(name), "__globals__", {})
        if scope.get("__name__", "").startswith("trl."):
            return TRL_HEAD
    head = model.get_output_embeddings()
    layer = _obstacles.layers(head)[0]
    # Between calls, FSDP shows a shard in place of the weight that the head will have.
    is_hidden = _sharded.is_fsdp(model) or _sharded.is_fsdp(layer)
    reason = _obstacles.obstacle(model, head)
    return reason if reason or is_hidden else _obstacles.weight_obstacle(layer)


def _declared_scale_and_cap(config: Any) -> tuple[float, float]:
    """The config's scale and cap, for the first report. A call fuses what the model applies."""

    def declared(*names: str) -> float:
        values = [getattr(config, name, None) for name in names]
        return next((float(value) for value in values if isinstance(value, (int, float))), 0.0)

    scale = declared("logit_scale", "lm_head_multiplier", "output_multiplier") or 1.0
    if config.model_type.startswith("granite"):
        scale /= declared("logits_scaling") or 1.0
    elif config.model_type.startswith("hyperclova"):
        scale *= declared("logits_scaling") or 1.0
    return scale, declared("final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap")


def _language_model(op: str, model: object) -> Any:
    for module in model.modules() if isinstance(model, Module) else ():
        if isinstance(module, PreTrainedModel):
            if not isinstance(module.get_output_embeddings(), Module):
                break
            return module
    kind = type(model).__name__
    why = f"is a {kind}, but must be a causal, masked or encoder-decoder model with a head."
    raise _errors.refusal(_errors.TypeError, op, "model", kind, why)
