"""The loss function of a patched model."""

from typing import Any

import torch
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from logitkit import _errors
from logitkit._cross_entropy import cross_entropy
from logitkit._linear_cross_entropy import TokenStats, linear_cross_entropy
from logitkit._token_logprobs import token_logprobs
from logitkit.hf._call import is_transformed
from logitkit.hf._lazy import LazyLogits, real
from logitkit.hf._tables import reworded


class Loss:
    """Has the arguments and the result of transformers' loss for causal models."""

    def __init__(self, return_stats: bool, workspace_bytes: int | None) -> None:
        self.return_stats = return_stats
        self.workspace_bytes = workspace_bytes
        self.replaced: object = None  # None if the model had the default of its class.
        self.stats: TokenStats | None = None

    def __call__(
        self,
        logits: Tensor | LazyLogits,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Any = None,  # A tensor, a number or None.
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        if isinstance(logits, LazyLogits) and not logits.can_fuse():
            logits = real(logits)
        positions, classes, device = logits.shape[:-1], logits.shape[-1], logits.device
        target = labels if shift_labels is None else shift_labels
        if (
            is_transformed()
            or type(logits) not in (Tensor, LazyLogits)
            or device.type not in ("cpu", "cuda")
            or vocab_size not in (None, classes)
            or type(target) is not Tensor
            or target.numel() != positions.numel()
        ):
            vocab_size = classes if vocab_size is None else vocab_size
            theirs: Tensor = ForCausalLMLoss(
                real(logits), labels, vocab_size, num_items_in_batch, ignore_index, shift_labels
            )
            return theirs

        if shift_labels is None:
            target = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        target = target.reshape(positions).to(device)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(device)
        options: dict[str, Any] = {
            "ignore_index": ignore_index,
            "normalizer": num_items_in_batch,
            "out_dtype": torch.float32,
        }
        try:
            if isinstance(logits, LazyLogits):
                return self._fused(logits, target, options)
            return self._unfused(logits, target, options)
        except _errors.IndexError as error:
            name, shift = ("labels", 1) if shift_labels is None else ("shift_labels", 0)
            advice = f"Only {ignore_index} marks a label to skip."
            raise reworded(error, name, shift, "classes of the head", advice) from None

    def _fused(self, logits: LazyLogits, target: Tensor, options: dict[str, Any]) -> Tensor:
        head_call, (scale, cap) = logits.head_call, logits.scale_and_cap()
        with head_call.autocasting():
            result = linear_cross_entropy(
                head_call.hidden,
                head_call.weight,
                target,
                linear_bias=head_call.bias,
                logit_scale=scale,
                softcap=cap,
                return_stats=self.return_stats,
                workspace_bytes=self.workspace_bytes,
                **options,
            )
        head_call.call.fused = True
        if self.return_stats:
            result, self.stats = result
        return result  # type: ignore[return-value]

    def _unfused(self, logits: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
        loss = cross_entropy(logits, target, dim=-1, **options)
        if self.return_stats:
            logits, ignore_index = logits.detach(), options["ignore_index"]
            _, entropy = token_logprobs(logits, target, ignore_index=ignore_index, entropy=True)
            counted = target != ignore_index
            correct = counted & (logits.argmax(-1) == target)
            self.stats = TokenStats(counted.sum(), correct.sum(), entropy.sum())
        return loss
