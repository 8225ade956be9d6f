"""The GPT-2 that is written in candle gives the results of transformers' own."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download

from manual import ROOT

pytestmark = pytest.mark.model


@pytest.fixture(scope="module")
def run_example():
    """Make's targets tell cargo where the library is. Without that it compiles its own."""
    for name in "model.safetensors", "tokenizer.json":
        folder = Path(hf_hub_download("distilbert/distilgpt2", name)).parent
    command = ["cargo", "run", "--quiet", "--locked", "--example", "gpt2", "--", folder]
    return lambda *texts: subprocess.run(
        [*command, *texts], cwd=ROOT / "rust/logitkit-candle", capture_output=True, text=True
    )


def test_the_masked_loss_and_the_greedy_text_are_pytorchs(distilgpt2, run_example):
    model, tokenizer = distilgpt2
    texts = "The café by the pier opens at", " noon, when the first ferry comes in."
    done = run_example(*texts)
    assert done.returncode == 0, done.stderr
    printed = dict(re.findall(r"^(.*?)  +(.*)$", done.stdout, re.MULTILINE))

    prompt, answer = (tokenizer(text, return_tensors="pt").input_ids for text in texts)
    labels = torch.cat([torch.full_like(prompt, -100), answer], dim=1)
    with torch.no_grad():
        loss = model(torch.cat([prompt, answer], dim=1), labels=labels).loss.item()
    # The logits are near -100, where one step of float32 is 8e-6, and the matmuls differ.
    assert float(printed["loss"]) == pytest.approx(loss, rel=2e-5)
    assert float(printed["fused loss"]) == pytest.approx(loss, rel=2e-5)
    greedy = model.generate(prompt, do_sample=False, max_new_tokens=8)[0, prompt.numel() :]
    assert json.loads(printed["greedy"]) == tokenizer.decode(greedy)


def test_a_text_longer_than_the_position_table_is_named(run_example):
    done = run_example(" noon" * 1025, ".")
    assert done.returncode == 1
    assert "embedding: input[1024] is 1024" in done.stderr
