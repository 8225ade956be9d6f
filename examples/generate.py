"""A language model continues a prompt, with its tokens drawn by logitkit."""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import logitkit as lk


@torch.inference_mode()
def generate(model: Any, prompt: list[int], sampler: lk.Sampler, limit: int) -> Iterator[int]:
    """Up to `limit` tokens, ending before the model's end-of-text token."""
    ends = model.generation_config.eos_token_id
    output: list[int] = []
    cache = None
    while len(output) < limit:
        fresh = torch.tensor([output[-1:] or prompt], device=model.device)
        result = model(fresh, past_key_values=cache, use_cache=True)
        cache = result.past_key_values
        token = int(sampler.sample(result.logits[0, -1], prompt_ids=prompt, output_ids=output))
        if token in (ends if isinstance(ends, list) else [ends]):
            return
        output.append(token)
        yield token


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The old lighthouse keeper")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most to write")
    parser.add_argument("--seed", type=int, help="the same seed writes the same text")
    parser.add_argument("--temperature", type=float, default=0.8, help="0 is greedy")
    parser.add_argument("--top-k", type=int)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--min-p", type=float)
    parser.add_argument("--repetition-penalty", type=float, default=1.0)
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error(f"--tokens is {arguments.tokens}, but must be at least 1")
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model)
    except OSError as error:
        parser.error(f"cannot load {arguments.model}: {str(error).splitlines()[0]}")

    prompt = tokenizer(arguments.prompt, verbose=False)["input_ids"]
    if not prompt:
        parser.error("the prompt is empty")
    positions = getattr(model.config, "max_position_embeddings", None)
    if positions is not None and len(prompt) + arguments.tokens > positions:
        parser.error(
            f"the prompt's {len(prompt)} tokens and {arguments.tokens} new ones exceed the "
            f"model's {positions} positions"
        )
    sampler = lk.Sampler(
        arguments.seed,
        temperature=arguments.temperature,
        top_k=arguments.top_k,
        top_p=arguments.top_p,
        min_p=arguments.min_p,
        repetition_penalty=arguments.repetition_penalty,
    )
    try:
        output = list(generate(model, prompt, sampler, arguments.tokens))
    except lk.Error as error:
        parser.exit(1, f"{parser.prog}: error: {error}\n")
    print(tokenizer.decode(prompt + output))


if __name__ == "__main__":
    main()
