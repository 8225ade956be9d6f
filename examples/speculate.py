"""Speculative decoding: a small model drafts for a large one, and the text stays the same."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import logitkit as lk


class Model:
    """A model with the cache of the tokens that it last read."""

    def __init__(self, name: str) -> None:
        self.model = AutoModelForCausalLM.from_pretrained(name)
        self.cache: Any = None
        self.cached: list[int] = []

    @torch.inference_mode()
    def logits(self, tokens: list[int], count: int) -> Any:
        """Those after each of the last `count` tokens."""
        kept = min(len(self.cached), len(tokens) - count)
        while self.cached[:kept] != tokens[:kept]:  # It read a draft that was rejected.
            kept -= 1
        if kept < len(self.cached):
            self.cache.crop(kept - len(self.cached))
        result = self.model(torch.tensor([tokens[kept:]]), cache=self.cache, logits_to_keep=count)
        self.cache, self.cached = result.cache, tokens
        return result.logits[0]


def write(
    target: Model, drafter: Model, prompt: list[int], length: int, k: int, **settings: Any
) -> tuple[list[int], int]:
    """`length` tokens, with drafts of `k`, and the number of calls of the target that they took."""
    text: list[int] = []
    calls = 0
    while len(text) < length:
        draft: list[int] = []
        for _ in range(min(k, length - len(text) - 1)):
            # With the target's seed and step, a drafter that agrees with it draws the same token.
            logits = drafter.logits(prompt + text + draft, 1)[0]
            draft.append(int(lk.sample(logits, step=len(text + draft), **settings)))
        logits = target.logits(prompt + text + draft, len(draft) + 1)
        tokens, count = lk.verify_draft(logits, draft, step=len(text), **settings)
        text += tokens[:count].tolist()
        calls += 1
    return text, calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The old lighthouse keeper")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--drafter", default="distilbert/distilgpt2")
    parser.add_argument("--tokens", type=int, default=40)
    parser.add_argument("--draft", type=int, default=4, help="tokens in a draft")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--temperature", type=float, default=0.5)
    options = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(options.prompt).input_ids
    if not prompt:
        parser.error("the prompt is empty")
    target, drafter = Model(options.model), Model(options.drafter)
    settings = {"seed": options.seed, "temperature": options.temperature, "top_p": 0.9}
    for k in 0, options.draft:
        start = time.perf_counter()
        text, calls = write(target, drafter, prompt, options.tokens, k, **settings)
        print(f"drafts of {k}: {calls} calls of the model, {time.perf_counter() - start:.1f} s")
        print(repr(tokenizer.decode(prompt + text)))


if __name__ == "__main__":
    main()
