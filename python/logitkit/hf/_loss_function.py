"""A wrapper of a model's `loss_function`, for two cases that its hooks do not cover.

A direct call of `model.forward` or `model.loss_function` runs no hook, but still has statistics.
And where a model names no `loss_type`, as GPT-2 does not, transformers logs a warning in each call,
which would break a compiled graph. The loss itself is always transformers' own.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from logitkit import _errors
from logitkit.hf._call import is_transformed, running
from logitkit.hf._loss import Loss
from logitkit.hf._tables import is_served


def wrap(model: Any, loss: Loss) -> None:
    is_default = type(model).loss_function is PreTrainedModel.loss_function
    is_needed = loss.return_stats or getattr(model, "loss_type", None) not in LOSS_MAPPING
    if is_default and is_needed and not hasattr(model, "_loss_function"):
        model.loss_function = _LossFunction(model, loss)


def unwrap(model: Any) -> None:
    if isinstance(vars(model).get("_loss_function"), _LossFunction):
        del vars(model)["_loss_function"]


class _LossFunction:
    def __init__(self, model: Any, loss: Loss) -> None:
        self.model = weakref.ref(model)  # No cycle, so that `del model` frees its memory.
        self.loss = loss

    def __reduce__(self) -> tuple[type, tuple[object, Loss]]:
        return _LossFunction, (self.model(), self.loss)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        loss_type: Any = getattr(self.model(), "loss_type", None)
        function: Any = LOSS_MAPPING.get(loss_type, ForCausalLMLoss)
        is_watched = len(running.calls) > 0 and running.calls[-1].watches
        if function is ForCausalLMLoss and self.loss.return_stats and not is_watched:
            self._note_stats(*args, **kwargs)
        return function(*args, **kwargs)

    def _note_stats(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: object = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> None:
        """Has the parameters of ForCausalLMLoss."""
        if is_transformed() or type(logits) is not Tensor or not is_served(logits):
            return
        target = shift_labels
        if target is None:
            target = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        try:
            target = target.flatten().to(logits.device)
            self.loss.note_stats(logits.reshape(-1, vocab_size), target, ignore_index)
        except _errors.IndexError as error:
            given = {"shift_labels": shift_labels, "labels": labels}
            raise self.loss.reworded(error, given, ignore_index) from None
