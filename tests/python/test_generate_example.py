import copy
import math
import runpy
import sys
from pathlib import Path

import pytest
import torch

import logitkit as lk

pytestmark = pytest.mark.model

EXAMPLE = str(Path(__file__).parents[2] / "examples/generate.py")
PROMPT = "The ferry leaves at noon, and"


@pytest.fixture(scope="module")
def generate():
    return runpy.run_path(EXAMPLE)["generate"]


@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_greedy_decoding_gives_transformers_own_tokens(distilgpt2, generate, penalty):
    model, tokenizer = distilgpt2
    inputs = tokenizer(PROMPT, return_tensors="pt")
    prompt = inputs.input_ids[0].tolist()
    own = model.generate(**inputs, do_sample=False, max_new_tokens=16, repetition_penalty=penalty)
    sampler = lk.Sampler(temperature=0, repetition_penalty=penalty)
    assert prompt + list(generate(model, prompt, sampler, 16)) == own[0].tolist()


def test_a_nan_in_the_model_stops_it(distilgpt2, generate):
    model, tokenizer = copy.deepcopy(distilgpt2[0]), distilgpt2[1]
    prompt = tokenizer(PROMPT).input_ids
    with torch.no_grad():
        model.transformer.wpe.weight[len(prompt) + 1, 0] = math.nan
    with pytest.raises(lk.ValueError, match=r"is NaN \(at step 2\)"):
        list(generate(model, prompt, lk.Sampler(temperature=0), 5))


def test_a_seed_repeats_the_text_and_a_bad_flag_is_named(monkeypatch, capsys):
    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["generate.py", PROMPT, "--tokens", "6", *flags])
        runpy.run_path(EXAMPLE, run_name="__main__")
        return capsys.readouterr().out

    text = run("--seed", "1")
    assert text.startswith(PROMPT)
    assert run("--seed", "1") == text != run("--seed", "2")
    with pytest.raises(SystemExit, match="1"):
        run("--top-p", "2")
    assert "top_p is 2" in capsys.readouterr().err


def test_a_draft_from_distilgpt2_leaves_gpt2s_text_as_it_is(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["speculate.py", PROMPT, "--tokens", "16"])
    runpy.run_path(str(Path(EXAMPLE).with_name("speculate.py")), run_name="__main__")
    alone, text, drafted, same_text = capsys.readouterr().out.splitlines()
    assert text == same_text and PROMPT in text
    assert int(drafted.split()[3]) < int(alone.split()[3]) == 16
