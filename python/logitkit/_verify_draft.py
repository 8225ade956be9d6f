"""Speculative decoding's test of a draft."""

from typing import TYPE_CHECKING

from logitkit import _fakes
from logitkit._arrays import Array, ArrayLike
from logitkit._definition import Arguments
from logitkit._operator import Operator, Results
from logitkit._sample import TOKENS, LogitBias, PerRow, draw_arguments, fake_tokens
from logitkit._sample_settings import DRAFT

if TYPE_CHECKING:
    from torch import Tensor


def verify_draft(
    logits: Array,
    draft_ids: ArrayLike,
    *,
    draft_probs: "ArrayLike | None" = None,
    seed: PerRow = None,
    step: PerRow = None,
    on_invalid: str = "raise",
    temperature: PerRow = 1.0,
    top_k: PerRow = None,
    top_p: PerRow = None,
    min_p: PerRow = None,
    logit_bias: LogitBias = None,
    allowed: PerRow = None,
    prompt_ids: PerRow = None,
    output_ids: PerRow = None,
    repetition_penalty: PerRow = 1.0,
    presence_penalty: PerRow = 0.0,
    frequency_penalty: PerRow = 0.0,
    no_repeat_ngram_size: PerRow = 0,
) -> tuple[Array, Array]:
    """The tokens of a draft that the target model accepts, and one more. They follow the target.

    The keywords are those of `sample`, with each sequence as one row. At place i the step is
    `step + i`, and `output_ids` go on with the first i draft tokens. So add a sequence's count to
    its step before the next call.

    Args:
        logits: Shape (..., K + 1, V): the target's, before each draft token and after the last.
        draft_ids: Shape (..., K), or ragged lists. -1 ends a shorter draft, and the logits past its
            end are not read.
        draft_probs: Shape (..., K, V): the probabilities q that the draft was drawn from. A token x
            is then accepted with probability min(1, p(x) / q(x)), and otherwise one is drawn from
            max(p - q, 0). Without them each place draws as `sample` does, and a draft token is
            accepted if it is the one drawn, so that a draft changes no token of a seeded text.
        on_invalid: "flag" gives a sequence with a bad row the count 0.
        allowed: It may also have a mask for each place.

    Returns:
        The tokens, of shape (..., K + 1) and padded with -1, and their counts, of shape (...).
    """
    filters: Arguments = {
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "logit_bias": logit_bias,
        "allowed": allowed,
        "prompt_ids": prompt_ids,
        "output_ids": output_ids,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "no_repeat_ngram_size": no_repeat_ngram_size,
    }
    arguments = draw_arguments("verify_draft", logits, seed, step, on_invalid, filters)
    tokens, counts = _VERIFY_DRAFT.entry()(
        logits, draft_ids=draft_ids, draft_probs=draft_probs, **arguments
    )
    return tokens, counts


def _fake(logits: "Tensor", **_: object) -> tuple["Tensor", "Tensor"]:
    return fake_tokens(logits), _fakes.empty(logits, logits.shape[:-2], "int64")


_VERIFY_DRAFT = Operator[Results]("verify_draft", {**TOKENS, **DRAFT}, ["tokens", "counts"], _fake)
