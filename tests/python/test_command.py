import io
import json
import math
import pickle
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import save, save_file

import logitkit as lk
from logitkit._cli.main import main

S = np.sin(np.arange(12, dtype=np.float32)).reshape(3, 4)
LABELS = np.array([2, -100, 1])
LOSS = pytest.approx(1.1282307)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("logits.npy", S)
    np.save("labels.npy", LABELS)


@pytest.fixture
def run(capsys):
    """Runs a command line, checks its exit status, and returns its JSON, text or error."""

    def run(line, status=0):
        try:
            actual = main(line.split())
        except SystemExit as stop:
            actual = stop.code
        out, error = capsys.readouterr()
        assert actual == status, out + error
        assert error.count("\n") == (1 if error or status == 2 else 0)
        return json.loads(out, parse_constant=pytest.fail) if "--json" in line else out + error

    return run


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def npz(content):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", content)
    return file.getvalue()


def test_loss_counts_the_labels(run):
    found = run("loss logits.npy labels.npy --json")
    assert (found["loss"], found["counted"], found["ignored"]) == (LOSS, 2, 1)
    assert found["perplexity"] == pytest.approx(math.exp(1.1282307))


def test_loss_flags_are_the_options_and_leave_the_perplexity(run):
    Path("weight.json").write_text("[1, 2, 3, 4]")
    found = run(
        "loss logits.npy labels.npy --json --weight weight.json --label-smoothing 0.1 "
        "--z-loss 0.01 --softcap 2 --logit-scale 3 --normalizer 7"
    )
    model = {"softcap": 2, "logit_scale": 3}
    training = {"label_smoothing": 0.1, "z_loss": 0.01, "normalizer": 7}
    wanted = lk.cross_entropy(S, LABELS, [1, 2, 3, 4], **model, **training)
    assert found["loss"] == pytest.approx(wanted)
    assert found["perplexity"] == pytest.approx(math.exp(lk.cross_entropy(S, LABELS, **model)))
    assert run("loss logits.npy labels.npy --reduction none --json")["loss"][1] == 0


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.npy", npy(np.asfortranarray(S))),
        ("a.npy", npy(S.astype(">f4"))),
        ("a.NPY", npy(S[None])),
        ("a.npz", npz(npy(np.asfortranarray(S[None, None].astype(">f8"))))),
        ("a.safetensors", save({"x": S})),
        ("a.safetensors", save({"x": S.astype(np.float64)})),
        ("a.json", json.dumps({"x": S.tolist()}).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_logits_as_people_save_them(run, name, content):
    Path(name).write_bytes(content)
    assert run(f"loss {name} labels.npy --json")["loss"] == LOSS
    assert run(f"compare {name} logits.npy --json")["tensors"][0]["max_abs"] == 0


def test_an_eight_bit_float_is_refused_by_name(run):
    save_file({"x": S.astype(ml_dtypes.float8_e4m3fn)}, "a.safetensors")
    assert "is F8_E4M3" in run("loss a.safetensors labels.npy", 2)


def test_bfloat16_is_read_from_every_format(run):
    half = S.astype(ml_dtypes.bfloat16)
    np.save("a.npy", half)
    np.savez("a.npz", x=np.asfortranarray(half))
    save_file({"x": half}, "a.safetensors")
    for name in ("a.npy", "a.npz", "a.safetensors"):
        loss = run(f"loss {name} labels.npy --json")["loss"]
        assert loss == pytest.approx(lk.cross_entropy(half.astype(np.float64), LABELS))
        assert "bfloat16/float32" in run(f"compare {name} logits.npy")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", "\ufeff[2,\r\n -100, 1]\r\n"),
        ("a.json", '{"labels": [[2, -100, 1]]}'),
        ("a.jsonl", '{"labels": [2, -100, 1]}\r\n\r\n'),
        ("a.txt", "\ufeff2\r\n-100\r\n1\r\n\r\n"),
        ("a.txt", "# labels\n2 -100\t1"),
        ("a.txt", "[2, -100, 1]"),
        ("a.txt", "2.000000000000000000e+00\n-1.000000000000000000e+02\n1.0\n"),
        ("a.csv", '2, "-100",1,\n'),
        ("a.json", "[2.0, -100.0, 1.0]"),
    ],
)
def test_ids_as_people_save_them(run, name, text):
    Path(name).write_bytes(text.encode())
    assert run(f"loss logits.npy {name} --json")["loss"] == LOSS


HUGE = npy(S).replace(b"(3, 4), }" + b" " * 12, b"(3000000000000, 4), }")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.npy", None, "No such file"),
        ("a.npy", b"", "truncated"),
        ("a.npy", npy(S)[:40], "truncated"),
        ("a.npy", npy(S)[:-1], "claims 48 bytes"),
        ("a.npy", HUGE, "claims 48000000000000 bytes"),
        ("a.npy", pickle.dumps(S), "not in NumPy's .npy format"),
        ("a.npy", npy(np.array([{}])), "pickled"),
        ("a.npy", npy(np.array(["a", "b", "c"])), "dtype"),
        ("a.npz", npz(npy(S))[:-9], "truncated"),
        ("a.npz", npz(HUGE), "claims"),
        ("a.safetensors", save({"x": S})[:-1], "truncated"),
        ("a.safetensors", struct.pack("<Q", 1 << 60) + b"{}", "truncated"),
        ("a.safetensors", save({"x": S, "y": S}), "a.safetensors:x"),
        ("a.safetensors", save({}), "no tensors"),
        ("a.pt", b"PK", "pickle"),
        ("a.bin", npy(S), "not UTF-8"),
        ("a.txt", b" \n", "empty"),
        ("a.txt", b"2\n1.000\n1", "line 2 has '1.000'"),
        ("a.csv", b"2,#N/A,1", "line 1 has '#N/A'"),
        ("a.txt", b"2 1\n1", "row 1 has 1 values"),
        ("a.json", b"[2, -100,", "not valid JSON"),
        ("a.json", b"[2, null, 1]", "null at [1]"),
        ("a.json", b"[2, true, 1]", "true at [1]"),
        ("a.json", b"[2, 1, 99999999999999999999]", "64-bit"),
        ("a.json", b"[" * 100000, "recursion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_file_gets_one_line(run, name, content, cause):
    if content is not None:
        Path(name).write_bytes(content)
    for line in (f"loss logits.npy {name}", f"compare labels.npy {name}"):
        error = run(line, 2)
        assert name in error
        assert cause in error


def test_a_bad_label_fails_and_a_bad_flag_is_unusable(run):
    np.save("a.npy", [2, -1, 1])
    assert "--ignore-index=-1" in run("loss logits.npy a.npy", 1)
    assert run("loss logits.npy a.npy --json", 1)["position"] == [1]
    assert run("loss logits.npy a.npy --ignore-index -1 --json")["loss"] == LOSS
    assert "--label-smoothing is 2" in run("loss logits.npy labels.npy --label-smoothing 2", 2)
    assert "--softcap" in run("loss logits.npy labels.npy --softcap x", 2)
    assert "--dim is 2" in run("loss logits.npy labels.npy --dim 2", 2)


def test_nan_logits_fail_only_where_they_count(run):
    np.save("a.npy", np.where([[0], [1], [0]], np.nan, S))
    assert run("loss a.npy labels.npy --json")["loss"] == LOSS
    np.save("b.npy", [0, 0, 0])
    assert run("loss a.npy b.npy --json", 1)["loss"] == "NaN"
    assert "first [1]" in run("loss a.npy b.npy", 1)


def test_the_class_axis_follows_the_shapes_or_is_asked_for(run):
    logits, labels = torch.randn(2, 5, 3), torch.randint(3, (2, 3))
    soft = logits.flip(0).softmax(1)
    np.savez("a.npz", first=logits, last=logits.mT, square=logits[:, :3], labels=labels, soft=soft)

    def loss(arguments):
        return pytest.approx(run(f"loss --json a.npz:{arguments}")["loss"], rel=1e-5)

    assert loss("first a.npz:labels") == F.cross_entropy(logits, labels).item()
    assert loss("last a.npz:labels") == F.cross_entropy(logits, labels).item()
    assert loss("first a.npz:soft --dim 1") == F.cross_entropy(logits, soft).item()
    shifted = F.cross_entropy(logits[..., :-1], labels[:, 1:])
    assert loss("last a.npz:labels --shift") == shifted.item()
    assert "--dim 1 or --dim 2" in run("loss a.npz:square a.npz:labels", 2)
    assert "labels.npy has shape (3,)" in run("loss a.npz:last labels.npy", 2)
    assert "no tensor 'other'" in run("loss a.npz:other labels.npy", 2)


def test_compare_has_a_row_for_each_tensor(run):
    wrong = S.copy()
    wrong[1, 2] = np.nan
    ids = np.arange(5)
    ours = {"ids": ids.astype(np.uint32), "h.2": wrong, "h.10": S + 1, "extra": S, "turned": S}
    save_file(ours, "a.safetensors")
    np.savez("b.npz", **{"ids": ids, "h.2": S, "h.10": S, "lost": S, "turned": S.T})
    rows = {row["name"]: row for row in run("compare a.safetensors b.npz --json", 1)["tensors"]}
    assert list(rows) == ["extra", "h.2", "h.10", "ids", "lost", "turned"]
    assert [name for name in rows if rows[name]["passed"]] == ["ids"]
    assert rows["lost"]["problem"] == "missing from a.safetensors"
    assert rows["turned"]["problem"] == "shape (3, 4) against (4, 3)"
    assert (rows["h.2"]["nan_count"], rows["h.2"]["worst_index"]) == (1, [1, 2])
    assert rows["h.2"]["argmax"] == {"agreeing": 2, "rows": 3}
    assert "1 of 6 passed" in run("compare a.safetensors b.npz", 1)
    run("compare a.safetensors:h.10 logits.npy --atol 1.1")
    run("compare a.safetensors:h.10 logits.npy --rule cann", 1)
    run("compare a.safetensors:h.2 a.safetensors:h.2 --equal-nan")
    assert "Pick one" in run("compare a.safetensors logits.npy", 2)


def model(rows, files, name="model.embed_tokens.weight"):
    save_file({name: np.zeros((rows, 2), np.float16), "wpe.weight": S}, "model.safetensors")
    for file, content in files.items():
        Path(file).write_text(content if isinstance(content, str) else json.dumps(content))


VOCAB = {"a": 0, "b": 1}
ADDED = {"added_tokens": [{"id": 2, "content": "<pad>"}]}


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer.json": {"model": {"vocab": VOCAB}, **ADDED}},
        {"tokenizer.json": {"model": {"vocab": [["a", 0.0], ["b", -1.0], ["<pad>", 0.0]]}}},
        {"vocab.json": VOCAB, "added_tokens.json": {"<pad>": 2}},
        {
            "vocab.txt": "a\r\nb\r\n",
            "tokenizer_config.json": {"added_tokens_decoder": {"2": {"content": "<pad>"}}},
        },
    ],
)
def test_every_token_needs_a_row(run, files):
    model(2, files)
    assert "no row for '<pad>' (2)" in run("check-vocab .", 1)
    for rows in (3, 64):
        model(rows, files)
        assert run("check-vocab . --json")["largest_id"] == 2


def test_check_vocab_follows_an_index_of_shards(run):
    model(3, {"vocab.json": VOCAB}, "lm_head.weight")
    Path("model.safetensors").rename("two.safetensors")
    index = {"weight_map": {"norm": "one.safetensors", "lm_head.weight": "two.safetensors"}}
    Path("model.safetensors.index.json").write_text(json.dumps(index))
    assert "one.safetensors: No such file" in run("check-vocab .", 2)
    save_file({"norm": S}, "one.safetensors")
    assert run("check-vocab . --json")["table"] == "lm_head.weight"


def test_check_vocab_checks_ragged_ids_and_says_what_it_lacks(run):
    assert "no .safetensors" in run("check-vocab .", 2)
    model(3, {"ids.json": [[1], [2, 0, 3]]}, "unusual")
    assert "--table" in run("check-vocab .", 2)
    assert "no tokenizer.json" in run("check-vocab . --table unusual", 2)
    assert "ids[1, 2] is 3" in run("check-vocab . --table unusual --ids ids.json", 1)
    run("check-vocab . --table unusual --ids ids.json --ignore-index 3")
    Path("tokenizer.json").write_text("{}")
    assert "tokenizer.json: is not laid out" in run("check-vocab . --table unusual", 2)


@pytest.mark.model
def test_a_token_added_to_a_real_tokenizer_is_found(run, distilgpt2):
    for part in distilgpt2:
        part.save_pretrained(".")
    assert run("check-vocab . --json")["largest_id"] == 50256
    tokenizer = type(distilgpt2[1]).from_pretrained(".")
    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(".")
    assert "resize_token_embeddings(50258)" in run("check-vocab .", 1)


def test_the_module_is_the_command():
    line = [sys.executable, "-m", "logitkit", "info", "--json"]
    done = subprocess.run(line, cwd=Path(lk.__file__).parents[1], capture_output=True, check=True)
    assert json.loads(done.stdout)["version"] == lk.__version__
