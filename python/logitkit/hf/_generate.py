"""transformers' generate, with logitkit's sampler in the place of its processors and its draw.

The loop stays transformers' own. It runs in greedy mode, and its only processor draws the tokens
and returns scores whose argmax they are.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from logitkit import _errors
from logitkit._argmax import count_nan
from logitkit._definition import Arguments
from logitkit._sample import NEXT_IN_GENERATE, PerRow, draw_arguments

_OP = "hf.generate"

Processor = Callable[[Tensor, Tensor], Tensor]

# The processors that the sampler has, in its order: each one's keyword, and the attribute for it.
_HISTORY_FILTERS = {
    "RepetitionPenaltyLogitsProcessor": ("repetition_penalty", "penalty"),
    "NoRepeatNGramLogitsProcessor": ("no_repeat_ngram_size", "ngram_size"),
}
_SAMPLING_FILTERS = {
    **_HISTORY_FILTERS,
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
    "MinPLogitsWarper": ("min_p", "min_p"),
}


def generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: Any,
    seed: PerRow = None,
    **model_kwargs: Any,
) -> Any:
    """For `model.generate(..., custom_generate=lk.hf.generate, seed=1)`.

    Greedy text is that of `generate`, and sampled tokens have its distribution. The processors at
    the end of transformers' list that the sampler has are fused into the draw, and those before
    them run as they are.

    Args:
        seed: As in `logitkit.sample`. Without one, torch's generator supplies the entropy.

    Raises:
        ValueError: The logits hold NaN or +inf or leave no token, or the call asks for a mode other
            than greedy search and sampling.
    """
    mode = generation_config.get_generation_mode(model_kwargs.pop("assistant_model", None)).value
    if mode not in ("greedy_search", "sample"):
        why = f"asks for {mode.replace('_', ' ')}, which is not served. Leave custom_generate out."
        raise _errors.refusal(_errors.ValueError, _OP, "generation_config", mode, why)
    if type(model)._sample is not GenerationMixin._sample:
        name = type(model).__name__
        why = f"is a {name}, which has a decoding loop of its own. Leave custom_generate out."
        raise _errors.refusal(_errors.ValueError, _OP, "model", name, why)

    keeps_scores = generation_config.return_dict_in_generate and generation_config.output_scores
    draw = _Draw(logits_processor, generation_config.do_sample, seed, keeps_scores)
    greedy = copy.copy(generation_config)
    greedy.do_sample = False
    output = model._sample(
        input_ids,
        logits_processor=draw,
        stopping_criteria=_Stopping(stopping_criteria, draw),
        generation_config=greedy,
        **model_kwargs,
    )
    if draw.scores is not None:  # The loop may have run one step too many, and undone it.
        output.scores = draw.scores[: len(output.scores)]
    return output


class _Draw:
    """What the loop calls as its list of processors."""

    def __init__(
        self, processors: Sequence[Processor], samples: bool, seed: PerRow, keeps_scores: bool
    ) -> None:
        self.filters: Arguments = {"temperature": 1.0 if samples else 0.0, "logit_bias": None}
        # How many tokens at the start of each row the repetition penalty skips.
        self.skipped: int | Tensor | None = None
        end = self._fuse(processors, samples)
        self.unfused = LogitsProcessorList(processors[:end])
        self.fused = LogitsProcessorList(processors[end:])
        # A processor may hide or spread a NaN, which is fine only if the user has asked for that.
        repairs = transformers.InfNanRemoveLogitsProcessor
        self.checks_first = end > 0 and not any(isinstance(one, repairs) for one in processors)
        self.seed, self.step = seed, 0
        self.scores: tuple[Tensor, ...] | None = () if keeps_scores else None
        # The rows that have stopped, if the loop replaces their tokens with padding.
        self.padded: Tensor | None = None

    def _fuse(self, processors: Sequence[Processor], samples: bool) -> int:
        """Sets the filters from the end of the list, and returns how many processors are left."""
        end = len(processors)
        if samples and end > 0 and type(processors[-1]) is transformers.LogitNormalization:
            end -= 1  # It changes no probability.
        ours = _SAMPLING_FILTERS if samples else _HISTORY_FILTERS
        for name, (keyword, attribute) in reversed(ours.items()):
            last = processors[end - 1] if end > 0 else None
            if type(last) is not getattr(transformers, name):
                continue
            value, skipped = getattr(last, attribute), getattr(last, "prompt_ignore_length", None)
            if (
                getattr(last, "filter_value", -torch.inf) != -torch.inf
                or getattr(last, "min_tokens_to_keep", 1) != 1
                or (keyword == "top_p" and value == 0)
                # The two share one history here, and transformers' n-grams include the padding.
                or (skipped is not None and "no_repeat_ngram_size" in self.filters)
            ):
                break
            self.filters[keyword], self.skipped, end = value, skipped, end - 1
        return end

    def __call__(self, input_ids: Any, logits: Any) -> Tensor:
        if self.checks_first and count_nan(logits) > 0:
            self._tokens(input_ids, logits)  # For its error.
        scores = self.unfused(input_ids, logits)
        tokens = self._tokens(input_ids, scores)
        self.step += 1
        if self.scores is not None:
            self.scores += (self.fused(input_ids, scores),)
        return torch.zeros_like(scores, dtype=torch.uint8).scatter_(1, tokens[:, None], 1)

    def _tokens(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        filters = dict(self.filters)
        if "repetition_penalty" in filters or "no_repeat_ngram_size" in filters:
            filters["prompt_ids"] = input_ids
        if self.skipped is not None:
            places = torch.arange(input_ids.shape[1], device=input_ids.device)
            skipped = torch.as_tensor(self.skipped, device=input_ids.device).reshape(-1, 1)
            filters["prompt_ids"] = input_ids.masked_fill(places < skipped, -1)
        arguments = draw_arguments(_OP, scores, self.seed, self.step, "raise", filters)
        draw: Callable[..., Tensor] = NEXT_IN_GENERATE.entry()
        try:
            return draw(scores, **arguments)
        except _errors.ValueError:
            if self.padded is None:
                raise
        # What a model or a processor makes of a row that has stopped does not matter.
        return draw(scores.masked_fill(self.padded[:, None], 0), **arguments)


class _Stopping(StoppingCriteriaList):
    """Shows the criteria the true scores, and tells the draw which rows have stopped."""

    def __init__(self, criteria: StoppingCriteriaList, draw: _Draw) -> None:
        super().__init__(criteria)
        self.criteria, self.draw = criteria, draw
        self.pads = any(hasattr(one, "eos_token_id") for one in criteria)

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        stops = self.criteria(input_ids, self.draw.scores, **kwargs)
        if self.pads:
            self.draw.padded = stops if self.draw.padded is None else self.draw.padded | stops
        return stops


def _keep_usual_arguments() -> None:
    """generate drops `streamer`, `tokenizer`, `synced_gpus` and `assistant_model` if it is given a
    function. This makes it treat ours as one of its own loops, and changes no other call."""
    extract = GenerationMixin._extract_generation_mode_kwargs

    @functools.wraps(extract)
    def extract_ours(model: Any, function: object, kwargs: Arguments, *usual: Any) -> Arguments:
        if (function.func if isinstance(function, functools.partial) else function) is not generate:
            return extract(model, function, kwargs, *usual)
        seed = {"seed": kwargs.pop("seed")} if "seed" in kwargs else {}
        return {**seed, **extract(model, None, kwargs, *usual)}

    GenerationMixin._extract_generation_mode_kwargs = extract_ours  # type: ignore[method-assign, assignment]


_keep_usual_arguments()
