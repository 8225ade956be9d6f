"""What `score` computes in place of a model's loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from logitkit import _errors
from logitkit._token_logprobs import linear_token_logprobs, token_logprobs
from logitkit.hf._formula import Formula
from logitkit.hf._loss import CrossEntropy, Loss


class TokenScores(NamedTuple):
    """Both have the shape of the labels, and are 0 where a label is not scored."""

    logprobs: Tensor
    is_greedy: Tensor  # Whether the label is the argmax, which is the lowest index among ties.


def check_ids(input_ids: object, labels: object) -> None:
    op = Scorer.op
    if not isinstance(labels, Tensor) or labels.dtype != torch.int64:
        kind = str(labels.dtype) if isinstance(labels, Tensor) else type(labels).__name__
        why = f"is of type {kind}, but must be a tensor of torch.int64."
        raise _errors.refusal(_errors.TypeError, op, "labels", kind, why)
    if labels.dim() != 2 or not labels.numel():
        why = f"has the shape {tuple(labels.shape)}, but must be (B, L) and not empty."
        raise _errors.refusal(_errors.ValueError, op, "labels", tuple(labels.shape), why)
    if input_ids is None:
        return
    if not isinstance(input_ids, Tensor):
        kind = type(input_ids).__name__
        why = f"is of type {kind}, but must be a tensor or None."
        raise _errors.refusal(_errors.TypeError, op, "input_ids", kind, why)
    if input_ids.dim() < 2 or len(input_ids) != len(labels):
        shape = tuple(input_ids.shape)
        why = f"has the shape {shape}, but must be (B, T) with the {len(labels)} rows of labels."
        raise _errors.refusal(_errors.ValueError, op, "input_ids", shape, why)


class Scorer(Loss):
    op = "hf.score"

    def __init__(self, workspace_bytes: int | None, logits_dtype: torch.dtype | None) -> None:
        super().__init__(workspace_bytes, logits_dtype, return_stats=True)
        self.found: list[tuple[CrossEntropy, TokenScores]] = []

    def _fused(self, asked: CrossEntropy, formula: Formula) -> Tensor:
        options = {"linear_bias": formula.bias, **self._head_options(formula)}
        return self._keep(asked, linear_token_logprobs, formula.hidden, formula.weight, **options)

    def _unfused(self, asked: CrossEntropy) -> Tensor:
        return self._keep(asked, token_logprobs, asked.input.movedim(1, -1))

    def _keep(
        self, asked: CrossEntropy, operator: Any, *operands: Tensor, **options: Any
    ) -> Tensor:
        target, ignore_index = asked.target, asked.ignore_index
        logprobs, stats = operator(
            *operands, target, ignore_index=ignore_index, return_stats=True, **options
        )
        scores = TokenScores(logprobs, stats.is_top1)
        self.found.append((asked._replace(input=target), scores))  # Lazy logits must not be kept.
        return scores.logprobs.new_zeros(target.shape if asked.reduction == "none" else ())

    def scores_of(self, labels: Tensor) -> TokenScores:
        """Aligns the scores with `labels`, by finding those among the targets of the loss."""
        rows, length = labels.shape
        for asked, scores in self.found:
            if asked.target.numel() % rows:
                continue
            targets = asked.target.reshape(rows, -1).to(labels.device)
            # A causal model drops the first label, and may pad the end. A prompt may come first.
            for first, padding in (0, 0), (1, 1), (1, 0):
                end = targets.shape[1] - padding
                kept = slice(end - (length - first), end)
                is_padded = bool((targets[:, end:] == asked.ignore_index).all())
                if kept.start >= 0 and is_padded and targets[:, kept].equal(labels[:, first:]):
                    return TokenScores(
                        *(pad(one.reshape(rows, -1)[:, kept], (first, 0)) for one in scores)
                    )
        why = "does not pass its labels to torch's cross_entropy, so its tokens cannot be scored."
        raise _errors.refusal(_errors.ValueError, self.op, "model", None, why)
