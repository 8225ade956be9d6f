"""The replacements for TRL's two autograd functions. Each `compute` has TRL's parameters."""

import warnings
from collections.abc import Callable, Sequence
from typing import ClassVar, TypeAlias

import torch
from torch import Tensor

from logitkit import _arrays
from logitkit._divergence import linear_divergence
from logitkit._token_logprobs import linear_token_logprobs
from logitkit._torch.tensors import PLAIN_TYPES

# A hook's results, or why TRL must compute them.
Outcome: TypeAlias = tuple[Tensor | None, ...] | str

STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
_PADDING = -100


class Hook:
    """Stands in for the function `name` of `module`, of which TRL calls only `apply`."""

    module: ClassVar[str]
    name: ClassVar[str]
    compute: Callable[..., Outcome]

    def __init__(self, original: type[torch.autograd.Function]) -> None:
        self.original = original

    def apply(self, *arguments: object) -> object:
        outcome = self.compute(*arguments)
        if not isinstance(outcome, str):
            return outcome
        warnings.warn(f"logitkit.trl: TRL computes this head, because {outcome}.", stacklevel=1)
        return self.original.apply(*arguments)


class LogprobsHook(Hook):
    module = "trl.trainer.utils"
    name = "_ChunkedLogProbFunction"

    @staticmethod
    def compute(
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: Sequence[str] = STATISTICS,
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
    ) -> Outcome:
        if why := _obstacle(hidden, weight, bias, logit_scale, final_logit_softcapping):
            return why
        ids = targets.unsqueeze(-1)
        if score_ids is not None:
            ids = torch.cat([ids, _padded(score_ids)], dim=-1)
        logprobs, stats = linear_token_logprobs(
            hidden,
            _as_operand(weight, hidden),
            ids,
            linear_bias=None if bias is None else _as_operand(bias, hidden),
            temperature=temperature,
            logit_scale=logit_scale,
            softcap=final_logit_softcapping,
            ignore_index=_PADDING,
            support=None if support_ids is None else _padded(support_ids),
            return_stats=True,
        )
        if support_ids is not None and logprobs.isneginf().any():
            return "a token lies outside its support, to which TRL gives a finite log-probability"
        # TRL lets no gradient flow from log_sum_sq_probs and mean_logits.
        values = (
            stats.entropy,
            stats.log_sum_sq_probs.detach(),
            stats.mean_logit.detach(),
            stats.is_top1[:, 0],
        )
        return (
            logprobs[:, 0].contiguous(),
            *[x if name in outputs else None for name, x in zip(STATISTICS, values, strict=True)],
            None if score_ids is None else logprobs[:, 1:].contiguous(),
        )


class DivergenceHook(Hook):
    module = "trl.trainer.distillation_trainer"
    name = "ChunkedDivergenceFunction"

    @staticmethod
    def compute(
        student_hidden: Tensor,
        student_weight: Tensor,
        student_bias: Tensor | None,
        teacher_hidden: Tensor,
        teacher_weight: Tensor,
        teacher_bias: Tensor | None,
        beta: float,
        temperature: float = 1.0,
        student_logit_scale: float = 1.0,
        student_final_logit_softcapping: float | None = None,
        teacher_logit_scale: float = 1.0,
        teacher_final_logit_softcapping: float | None = None,
    ) -> Outcome:
        student_cap, teacher_cap = student_final_logit_softcapping, teacher_final_logit_softcapping
        if why := (
            _obstacle(
                student_hidden, student_weight, student_bias, student_logit_scale, student_cap
            )
            or _obstacle(
                teacher_hidden, teacher_weight, teacher_bias, teacher_logit_scale, teacher_cap
            )
            or _rounded_bias(student_hidden, student_bias)
            or _rounded_bias(teacher_hidden, teacher_bias)
        ):
            return why
        return linear_divergence(
            student_hidden,
            _as_operand(student_weight, student_hidden),
            teacher_hidden,
            _as_operand(teacher_weight, teacher_hidden),
            student_bias=None
            if student_bias is None
            else _as_operand(student_bias, student_hidden),
            teacher_bias=None
            if teacher_bias is None
            else _as_operand(teacher_bias, teacher_hidden),
            student_logit_scale=student_logit_scale,
            teacher_logit_scale=teacher_logit_scale,
            student_softcap=student_cap,
            teacher_softcap=teacher_cap,
            beta=beta,
            temperature=temperature,
            reduction="none",
            # TRL reads only as many of the teacher's rows as the student has.
            vocab_size=student_weight.shape[0],
            logits_dtype=torch.float32,
            entropy=True,
        )


HOOKS = (LogprobsHook, DivergenceHook)


def _obstacle(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, scale: float, softcap: float | None
) -> str | None:
    """Why logitkit cannot compute this head as TRL would, if it cannot."""
    if not (hidden.is_cpu or hidden.is_cuda):
        return f"it is on {hidden.device.type}"
    if hidden.dtype == torch.float64:
        return "it is in float64, whose logits TRL rounds to float32"
    for tensor in (hidden, weight, bias):
        if hasattr(tensor, "ds_id"):
            return "DeepSpeed's ZeRO-3 frees its weight between forward and backward"
        if tensor is not None and type(tensor) not in PLAIN_TYPES:
            return f"it has a tensor of type {type(tensor).__name__}"
    if scale <= 0 or (softcap is not None and softcap <= 0):
        return f"its logit scale is {scale} and its softcap {softcap}"
    return None


def _rounded_bias(hidden: Tensor, bias: Tensor | None) -> str | None:
    """TRL's divergence adds the bias in float32, and ours takes it in the dtype of the products."""
    dtype = hidden.dtype
    if _arrays.is_autocasting(hidden):
        dtype = torch.get_autocast_dtype(hidden.device.type)
    if bias is None or dtype in (bias.dtype, torch.float32):
        return None
    return f"its {bias.dtype} bias would be rounded to {dtype}"


def _as_operand(parameter: Tensor, hidden: Tensor) -> Tensor:
    """TRL multiplies in the dtype of the hidden states, unless autocast chooses one."""
    return parameter if _arrays.is_autocasting(hidden) else parameter.to(hidden.dtype)


def _padded(ids: Tensor) -> Tensor:
    """TRL pads lists of ids with -1. The ignore_index is not -1, since it applies to labels too."""
    return ids.masked_fill(ids == -1, _PADDING)
