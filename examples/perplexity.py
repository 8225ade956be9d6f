"""A language model's loss and perplexity on a text file, from logitkit and from PyTorch."""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import logitkit as lk

WINDOW = 256  # Tokens in a sequence.
BATCH = 4


def batches(ids: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Inputs and labels that predict every token but the first, once. Padding is labelled -100."""
    length = min(WINDOW, len(ids) - 1)
    padding = -(len(ids) - 1) % length
    inputs = torch.tensor(ids[:-1] + [0] * padding).view(-1, length)
    labels = torch.tensor(ids[1:] + [-100] * padding).view(-1, length)
    return zip(inputs.split(BATCH), labels.split(BATCH), strict=True)


def with_logitkit(logits: Tensor, labels: Tensor) -> Tensor:
    return lk.cross_entropy(logits, labels, dim=-1, reduction="sum")


def with_pytorch(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


@torch.inference_mode()
def evaluate(model: Any, ids: list[int]) -> dict[str, tuple[float, float]]:
    """For each implementation, the mean loss and the seconds that it took."""
    ways: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
        "logitkit": with_logitkit,
        "PyTorch": with_pytorch,
    }
    losses, seconds = dict.fromkeys(ways, 0.0), dict.fromkeys(ways, 0.0)
    for inputs, labels in batches(ids):
        # Padding comes last, so no real token attends to it.
        logits = model(inputs, attention_mask=torch.ones_like(inputs)).logits
        for name, way in ways.items():
            way(logits[:1, :1], labels[:1, :1])  # Keeps imports out of the time.
            start = time.perf_counter()
            losses[name] += way(logits, labels).item()
            seconds[name] += time.perf_counter() - start
    return {name: (losses[name] / (len(ids) - 1), seconds[name]) for name in ways}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    arguments = parser.parse_args()
    try:
        text = arguments.text.read_text(encoding="utf-8-sig")
    except OSError as error:
        parser.error(f"cannot read {arguments.text}: {error.strerror}")
    except UnicodeDecodeError as error:
        parser.error(f"{arguments.text} is not UTF-8 text (byte {error.start}); save it as UTF-8")

    try:
        ids = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False)["input_ids"]
        if len(ids) < 2:
            parser.error(f"{arguments.text} has {len(ids)} tokens; a prediction needs at least 2")
        model = AutoModelForCausalLM.from_pretrained(arguments.model)
    except OSError as error:
        parser.error(f"cannot load {arguments.model}: {str(error).splitlines()[0]}")
    print(f"{arguments.model} on {arguments.text}: {len(ids) - 1} predicted tokens")
    for name, (loss, seconds) in evaluate(model, ids).items():
        print(f"{name:9} loss {loss:.6f}  perplexity {math.exp(loss):.3f}  {1e3 * seconds:.1f} ms")


if __name__ == "__main__":
    main()
