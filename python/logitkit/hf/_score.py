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
        """Undoes what the model did to the labels, which the targets of its loss show."""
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
