"""The cross-entropy that a patched model asks torch for, computed by us."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitkit import _errors
from logitkit._cross_entropy import cross_entropy
from logitkit._linear_cross_entropy import TokenStats, linear_cross_entropy
from logitkit._token_logprobs import token_logprobs
from logitkit._torch.tensors import PLAIN_TYPES
from logitkit.hf import _sharded
from logitkit.hf._call import Labels
from logitkit.hf._formula import Formula
from logitkit.hf._lazy import LazyLogits
from logitkit.hf._tables import find_label, is_served, reworded


class CrossEntropy(NamedTuple):
    """The arguments of torch.nn.functional.cross_entropy."""

    input: Tensor
    target: Tensor
    weight: Tensor | None = None
    size_average: bool | None = None
    ignore_index: int = -100
    reduce: bool | None = None
    reduction: str = "mean"
    label_smoothing: float = 0.0

    def has_class_targets(self) -> bool:
        """Whether our operators can compute it. If not, torch computes it or raises its error."""
        input, target = self.input, self.target
        return (
            (type(input) in PLAIN_TYPES or isinstance(input, LazyLogits))
            and type(target) is Tensor
            and input.dim() >= 2
            and is_served(target)
            and target.dtype in (torch.int64, torch.int32, torch.int16)
            and target.device == input.device
            and tuple(target.shape) == (input.shape[0], *input.shape[2:])
            and (self.weight is None or not self.weight.requires_grad)
            and self.size_average is None
            and self.reduce is None
        )

    def dtype(self) -> torch.dtype:
        autocasts = torch.is_autocast_enabled(self.target.device.type)
        return torch.float32 if autocasts and self.input.dtype.itemsize < 4 else self.input.dtype


class Loss:
    """The options of a patch, and the statistics of its latest loss."""

    op = "hf.patch"

    def __init__(
        self,
        workspace_bytes: int | None,
        logits_dtype: torch.dtype | None,
        return_stats: bool = False,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
    ) -> None:
        self.workspace_bytes, self.logits_dtype = workspace_bytes, logits_dtype
        self.return_stats, self.label_smoothing, self.z_loss = return_stats, label_smoothing, z_loss
        self.stats: TokenStats | None = None

    def compute(self, asked: CrossEntropy, formula: Formula | None, labels: Labels) -> Tensor:
        """Computes the loss from the formula if there is one, and otherwise from the logits."""
        try:
            if formula is None:
                return self._unfused(asked)
            with formula.autocasting():
                loss = self._fused(asked, formula)
        except _errors.IndexError as error:
            raise self.reworded(error, labels, asked.ignore_index) from None
        if asked.reduction == "sum":
            # Trainer divides the sum by the number of labels. With none, backward would multiply
            # the fused head's zero gradients by infinity, where torch's stay zero.
            loss = loss.where((asked.target != asked.ignore_index).any(), loss.detach())
        return loss.to(asked.dtype())

    def reworded(
        self, error: _errors.IndexError, labels: Labels, ignore_index: int
    ) -> _errors.IndexError:
        name, position = find_label(labels, error) or ("target", error.position)
        advice = f"Only {ignore_index} marks a label to skip."
        return reworded(error, self.op, name, position, "classes of the head", advice)

    def note_stats(self, logits: Tensor, target: Tensor, ignore_index: int) -> None:
        """The classes are the last axis of `logits`."""
        logits = logits.detach()
        _, entropy = token_logprobs(logits, target, ignore_index=ignore_index, entropy=True)
        counted = target != ignore_index
        correct = counted & (logits.argmax(-1) == target)
        self.stats = TokenStats(counted.sum(), correct.sum(), entropy.sum())

    def _options(self, asked: CrossEntropy) -> dict[str, Any]:
        return {
            "weight": asked.weight,
            "ignore_index": asked.ignore_index,
            "reduction": asked.reduction,
            "label_smoothing": self.label_smoothing or asked.label_smoothing,
            "z_loss": self.z_loss,
        }

    def _head_options(self, formula: Formula) -> dict[str, Any]:
        return {
            "logit_scale": formula.scale,
            "softcap": formula.cap,
            "logits_dtype": self.logits_dtype,
            "workspace_bytes": self.workspace_bytes,
        }

    def _fused(self, asked: CrossEntropy, formula: Formula) -> Tensor:
        hidden, weight, bias = formula.hidden, formula.weight, formula.bias
        options = {**self._options(asked), **self._head_options(formula)}
        options["out_dtype"] = torch.promote_types(weight.dtype, torch.float32)
        if type(weight) not in PLAIN_TYPES:
            return _sharded.loss(hidden, weight, bias, asked.target, options)
        result = linear_cross_entropy(
            hidden,
            weight,
            asked.target,
            linear_bias=bias,
            return_stats=self.return_stats,
            **options,
        )
        if self.return_stats:
            result, self.stats = result
        return result  # type: ignore[return-value]

    def _unfused(self, asked: CrossEntropy) -> Tensor:
        logits, target, ignore_index = asked.input, asked.target, asked.ignore_index
        loss = cross_entropy(logits, target, dim=1, out_dtype=asked.dtype(), **self._options(asked))
        if self.return_stats:
            self.note_stats(logits.movedim(1, -1), target, ignore_index)
        return loss
