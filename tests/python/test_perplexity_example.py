import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples/perplexity.py"
TEXT = "The ferry leaves at noon, and the café by the pier closes an hour later.\n"


def run_example(monkeypatch, path):
    monkeypatch.setattr(sys, "argv", ["perplexity.py", str(path)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")


@pytest.mark.model
def test_it_gives_the_models_own_loss_with_padding_ignored(
    distilgpt2, tmp_path, monkeypatch, capsys
):
    model, tokenizer = distilgpt2
    text = TEXT * 17
    path = tmp_path / "saved on Windows.txt"
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    run_example(monkeypatch, path)
    losses = [float(found) for found in re.findall(r"loss (\S+)", capsys.readouterr().out)]

    ids = tokenizer(text, return_tensors="pt").input_ids
    windows = ids[:, :257], ids[:, 256:]
    assert 1 < windows[1].numel() < 257
    with torch.no_grad():
        outputs = [model(part, labels=part) for part in windows]
    logits = torch.cat([output.logits[0, :-1] for output in outputs])
    counts = [part.numel() - 1 for part in windows]
    own = sum(output.loss.item() * n for output, n in zip(outputs, counts, strict=True)) / sum(
        counts
    )
    # PyTorch's float32 sum drops small probabilities, so only its float64 can judge ours.
    exact = torch.nn.functional.cross_entropy(logits.double(), ids[0, 1:]).item()
    assert losses == pytest.approx([exact, own], rel=2e-6)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot read"),
        (TEXT.encode("utf-16"), "is not UTF-8"),
        pytest.param(b"", "has 0 tokens", marks=pytest.mark.model),
    ],
)
def test_a_file_that_cannot_be_used_is_named(tmp_path, monkeypatch, capsys, content, words):
    pytest.importorskip("transformers")
    path = tmp_path / "input.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match="2"):
        run_example(monkeypatch, path)
    message = capsys.readouterr().err
    assert words in message
    assert "input.txt" in message
