"""The hooks and the loss function of a patched model.

They are methods of one object that holds no module, so a copy or a pickle of the model runs on its
own weights. In a fused call the head's hook keeps the hidden states and gives the head none of
them. The model's own code then works on logits of no tokens, and calls the loss function.
"""

import inspect
import threading
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from logitkit import _errors
from logitkit._check_indices import check_indices
from logitkit._cross_entropy import cross_entropy
from logitkit._linear_cross_entropy import TokenStats, linear_cross_entropy
from logitkit._token_logprobs import token_logprobs
from logitkit.hf._probe import head_obstacle

# Of this thread's call: `head` is the head to fuse, and `hidden` what it was given.
_call = threading.local()


class Patch:
    def __init__(self, logits: str, return_stats: bool, workspace_bytes: int | None) -> None:
        self.logits = logits
        self.return_stats = return_stats
        self.workspace_bytes = workspace_bytes
        self.scale_and_cap: tuple[float, float | None] | None = None  # None if it cannot fuse.
        self.own_loss: object = None
        self.stats: TokenStats | None = None
        self.labels_at: int | None = None

    def hook_model(self, module: Module) -> None:
        module.register_forward_pre_hook(self.before_model, with_kwargs=True)
        module.register_forward_hook(self.after_model, always_call=True)

    def find_labels(self, model: Module) -> None:
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        self.labels_at = names.index("labels") if "labels" in names else None

    def before_model(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        _call.head = _call.hidden = None
        labels = kwargs.get("labels")
        if self.labels_at is not None and self.labels_at < len(args):
            labels = args[self.labels_at]
        keeps_logits = self.logits == "always" or (self.logits == "eval" and not model.training)
        if labels is None or keeps_logits or self.scale_and_cap is None:
            return
        # A loss function that was set since the patch needs real logits, and a tuple has no way to
        # leave them out.
        loss_owner = getattr(getattr(model, "loss_function", self.loss), "__self__", None)
        if loss_owner is not self or kwargs.get("return_dict") is False:
            return
        # The head may have been wrapped, sharded or resized since the patch.
        head = model.get_output_embeddings()
        if head_obstacle(head, self) is None:
            if not head._forward_pre_hooks:
                head.register_forward_pre_hook(self.before_head)
            _call.head = head

    def before_head(self, head: Module, args: tuple[Tensor, ...]) -> Tensor | None:
        if getattr(_call, "head", None) is not head:
            return None
        _call.hidden = args[0]
        return args[0][..., :0, :]

    def after_model(self, _: Module, __: tuple[Any, ...], output: Any) -> Any:
        fused = getattr(_call, "hidden", None) is not None
        _call.head = _call.hidden = None
        if not fused or not isinstance(output, dict):
            return None
        return type(output)(**{name: value for name, value in output.items() if name != "logits"})

    def before_embedding(self, table: Any, args: tuple[Tensor, ...]) -> None:
        if not args or not (args[0].is_cpu or args[0].is_cuda):
            return
        try:
            check_indices(args[0], table.num_embeddings)
        except _errors.IndexError as error:
            advice = (
                "If tokens were added to the tokenizer, call "
                "model.resize_token_embeddings(len(tokenizer)). Only labels may hold -100."
            )
            raise _reworded(error, "input_ids", 0, "rows of the embedding", advice) from None

    def loss(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """The arguments and the result of transformers' loss for causal models."""
        hidden = getattr(_call, "hidden", None)
        rows = logits if hidden is None else hidden
        target = shift_labels
        if target is None:
            target = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
        if target.numel() == rows.shape[:-1].numel():
            target = target.reshape(rows.shape[:-1])
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.to(rows.device)
        options: dict[str, Any] = {
            "ignore_index": ignore_index,
            "normalizer": num_items_in_batch,
            "out_dtype": torch.float32,
        }
        try:
            if hidden is None:
                return self._unfused_loss(logits, target.to(rows.device), options)
            return self._fused_loss(hidden, _call.head, target.to(rows.device), options)
        except _errors.IndexError as error:
            name, shift = ("labels", 1) if shift_labels is None else ("shift_labels", 0)
            advice = f"Only {ignore_index} marks a label to skip."
            raise _reworded(error, name, shift, "classes of the head", advice) from None

    def _fused_loss(self, hidden: Tensor, head: Any, target: Tensor, options: Any) -> Tensor:
        assert self.scale_and_cap is not None
        result = linear_cross_entropy(
            hidden,
            head.weight,
            target,
            linear_bias=head.bias,
            logit_scale=self.scale_and_cap[0],
            softcap=self.scale_and_cap[1],
            return_stats=self.return_stats,
            workspace_bytes=self.workspace_bytes,
            **options,
        )
        if self.return_stats:
            result, self.stats = result
        return result  # type: ignore[no-any-return]

    def _unfused_loss(self, logits: Tensor, target: Tensor, options: Any) -> Tensor:
        loss = cross_entropy(logits, target, dim=-1, **options)
        if self.return_stats:
            logits, ignore_index = logits.detach(), options["ignore_index"]
            _, entropy = token_logprobs(logits, target, ignore_index=ignore_index, entropy=True)
            counted = target != ignore_index
            correct = counted & (logits.argmax(-1) == target)
            self.stats = TokenStats(counted.sum(), correct.sum(), entropy.sum())
        return loss


def _reworded(
    error: _errors.IndexError, argument: str, shift: int, what: str, advice: str
) -> _errors.IndexError:
    """`error` in the words of the model's arguments, whose last axis is `shift` further on."""
    position = (*error.position[:-1], *(index + shift for index in error.position[-1:]))
    message = (
        f"hf.patch: {argument}{list(position)} is {error.value}, outside the {error.bound} {what} "
        f"[0, {error.bound}). {advice}"
    )
    return _errors.IndexError(message, "hf.patch", argument, position, error.value, error.bound)
