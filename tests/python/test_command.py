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
from child_process import run_python

S = np.sin(np.arange(12, dtype=np.float32)).reshape(3, 4)
LABELS = np.array([2, -100, 1])
LOSS = pytest.approx(1.1282307)


@pytest.fixture(autouse=True)
def samples(run):
    np.save("logits.npy", S)
    np.save("labels.npy", LABELS)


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


def saved_text(array, **options):
    file = io.StringIO()
    np.savetxt(file, array, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        saved_text(S),
        saved_text(S, fmt="%.3f", delimiter=",", header="logits"),
        saved_text(S, fmt="%g", delimiter="\t", header="c0\tc1\tc2\tc3", comments=""),
        saved_text(np.c_[0:3, S], fmt="%g", delimiter=",", header=",0,1,2,3", comments=""),
        str(S),
        repr(S),
        repr(torch.tensor(S, requires_grad=True) * 1),
        "\n".join(str(row.tolist()) for row in S),
    ],
)
def test_logits_as_people_print_them(run, text):
    Path("a.txt").write_text(text)
    assert run("loss a.txt labels.npy --json")["loss"] == pytest.approx(1.1282307, abs=1e-3)
    run("compare a.txt logits.npy --atol 1e-3")


@pytest.mark.parametrize("text", ["1\n2\n-inf\n", "1.000\n2.000\n-Inf", "1e0, 2., -1e9", "1 2 -99"])
def test_one_position_is_a_column_or_a_row_of_logits(run, text):
    Path("a.txt").write_text(text)
    Path("b.txt").write_text("1")
    assert run("loss a.txt b.txt --json")["loss"] == pytest.approx(math.log(1 + 1 / math.e))


@pytest.mark.parametrize("text", ["0,5\n1,25\n", "0,5;1\n2;-1,5e-3\n"])
def test_a_decimal_comma_is_not_taken_for_a_separator(run, text):
    Path("a.csv").write_text(text)
    assert "line 1 has '0,5', which may hold a decimal comma" in run("loss a.csv labels.npy", 2)


def test_a_label_that_is_no_id_is_named_with_its_place(run):
    np.save("a.npy", S[None, :2])
    for text, named in (
        ("[[NaN, 2]]", "NaN at [0, 0]"),
        ("[[1, -Infinity]]", "-Infinity at [0, 1]"),
        ("[[1, 2.5]]", "2.5 at [0, 1]"),
        ("[[1e30, 2]]", "1e+30 at [0, 0]"),
    ):
        Path("b.json").write_text(text)
        assert f"b.json: holds {named}, which is not an id" in run("loss a.npy b.json", 2)
    Path("b.json").write_text("[[1.0, 0, 0, 0], [0, 1, NaN, 0]]")
    assert "first [0, 1], where b.json holds NaN for class 2" in run("loss a.npy b.json", 1)


def test_whole_floats_are_ids_unless_they_have_the_logits_shape(run):
    np.save("a.npy", LABELS.astype(np.float32))
    assert run("loss logits.npy a.npy --json")["loss"] == LOSS
    np.savetxt("a.txt", np.eye(3, 4))
    wanted = lk.cross_entropy(S, [0, 1, 2])
    assert run("loss logits.npy a.txt --json")["loss"] == pytest.approx(wanted)


def test_ids_that_were_saved_as_floats_are_compared_exactly(run):
    np.savetxt("a.txt", [50256, 11])
    np.savetxt("b.txt", [50257, 11])
    found = run("compare a.txt b.txt --rule cann --json", 1)
    assert found["tensors"][0]["dtypes"] == ["int64", "int64"]


def test_rows_of_three_digit_ids_are_not_taken_for_millions(run):
    Path("m").mkdir()
    save_file({"wte.weight": np.zeros((300, 1))}, "m/model.safetensors")
    Path("a.csv").write_text("101,102,103\n7\n104,105,300\n")
    assert "ids[2, 2] is 300" in run("check-vocab m --ids a.csv", 1)


def test_names_stay_text(run):
    forged = "a\x1b[2J\nfake  ok\u202e"
    save_file({forged: S, "my z_loss a": S}, "a.safetensors")
    save_file({forged: S + 1, "my z_loss a": S + 0.001}, "b.safetensors")
    np.savez("my z_loss b.npz", **{"my z_loss a": np.array(["x"])})
    for line, status in (
        ("compare a.safetensors b.safetensors", 1),
        ("loss a.safetensors labels.npy", 2),
        (["loss", forged, "labels.npy"], 2),
        (["info", forged], 2),
    ):
        text = run(line, status)
        assert r"a\x1b[2J\nfake  ok\u202e" in text
        assert text.replace("\n", "").isprintable()
    assert run("compare a.safetensors b.safetensors --json", 1)["tensors"][0]["name"] == forged
    assert "my z_loss a" in run("loss a.safetensors labels.npy", 2)
    both = ["compare", "my z_loss b.npz", "my z_loss b.npz"]
    assert "my z_loss b.npz, tensor my z_loss a: compare:" in run(both, 2)


def test_text_past_the_limit_is_refused_unread(run):
    with open("a.txt", "wb") as file:
        file.truncate((1 << 30) + 1)
    assert "larger than 1024 MiB" in run("loss logits.npy a.txt", 2)


@pytest.mark.linux
def test_with_little_memory_large_files_say_so_and_ragged_ids_fit():
    large = np.zeros((1 << 13, 1 << 12), np.float32)  # 128 MiB
    np.savez_compressed("a.npz", x=large)
    np.lib.format.open_memmap("a.npy", "w+", large.dtype, (1 << 14, 1 << 12))
    save_file({"x": large}, "a.safetensors")
    Path("m").mkdir()
    save_file({"wte.weight": S}, "m/model.safetensors")
    Path("ids.json").write_text(json.dumps([[1] * 32768] + [[2] * 20] * 5000 + [[0, 3]]))
    done = run_python(
        "import resource, logitkit\n"
        "from logitkit._cli.main import main\n"
        "logitkit.set_num_threads(1)\n"
        "used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize()\n"
        "for spare, line in (100, 'a.npz'), (100, 'a.npy'), (100, 'a.safetensors'), "
        "(200, 'a.safetensors'):\n"
        "    resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), -1))\n"
        "    assert main(['loss', line, 'labels.npy']) == 2\n"
        "assert main('check-vocab m --ids ids.json'.split()) == 1",
        PYTHONPATH=str(Path(lk.__file__).parents[1]),
    )
    assert done.returncode == 0, done.stderr
    assert ["does not fit in memory" in line for line in done.stderr.splitlines()] == [True] * 4
    assert "ids[5001, 1] is 3" in done.stdout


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
        ("a.json", '{"labels": 2}\n{"labels": -100}\n{"labels": 1}\n'),
        ("a.txt", repr(torch.tensor(LABELS[None], dtype=torch.int32))),
        ("a.txt", "labels = tensor([   2, -100,\n    1], device='cuda:0')  # a batch\n"),
        ("a.txt", repr({"labels": torch.tensor(LABELS)})),
        ("a.txt", repr(list(torch.tensor(LABELS)))),
        ("a.txt", repr(LABELS.astype(np.int16))),
        ("a.txt", repr(list(LABELS))),
        ("a.txt", str(LABELS[None].astype(float))),
        ("a.txt", "(2, −100, 1,)"),
        ("a.txt", "tf.Tensor([2 -100 1], shape=(3,), dtype=int32)"),
        ("a.txt", "[[   2, -100,    1]]\nTensor[[1, 3], i64, cuda:0]\n"),
        ("a.txt", "Tensor[2, -100, 1; i64]"),
        ("a.txt", "Token ids:\n[2, -100, 1]"),
        ("a.txt:Token", "mask = [1]\nToken ids: [0]\nToken: [2, -100, 1]"),
        ("a.txt", "Token ids: tensor([2, -100, 1])"),
        ("a.csv:labels", "# A data set\ntext,labels\n# A heading,2\nb,-100\n# c,1\n"),
        ("a.csv", "labels\n2\n-100\n1\n"),
        ("a.csv", '\r\n"token ids",\r\n"2",\r\n,\r\n"-100",\r\n"1",\r\n'),
        ("a.csv", ",labels\n0,2\n1,-100\n2,1\n"),
        ("a.csv", ",0\n0,2\n1,-100\n2,1\n"),
        ("a.csv", 'labels\n"[2, -100, 1]"\n'),
        ("a.csv:labels", 'text;labels\n"a; b";2\nit\'s;-100\n[c;1\n'),
        ("a.csv:labels", 'text,labels\nno # 1,"[   2 -100\n 1]"\n'),
        ("a.tsv:labels", "\tword\tlabels\n0\ta\t2\n1\t\t-100\n2\tc\t1\n"),
        ("a.txt:labels", repr({"mask": np.ones(3, bool), "labels": torch.tensor(LABELS)})),
    ],
)
def test_ids_as_people_save_them(run, name, text):
    Path(name.partition(":")[0]).write_bytes(text.encode())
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
        ("a.json", b"[" * 100000, "more than 32 deep"),
        ("a.json", b"[" * 40 + b"]" * 40, "more than 32 deep"),
        ("a.txt", b"(" * 100000, "more than 32 deep"),
        ("a.json", b"[[[1], [2]], [[3], [4, 5]]]", "row 1, 1 has 2 values, but row 0, 0 has 1"),
        ("a.json", b"[[1], 2]", "2 at [1], not a row"),
        ("a.jsonl", b'{"a": 1}\n{}\n{"a": 2}', "null at [1]"),
        ("a.txt", str(torch.arange(5000)).encode(), "line 1 has '...', so values were left out"),
        ("a.txt", b"tensor([2,\n-100", "ends on line 2"),
        ("a.txt", b"tensor([2, -100, 1], dtype=", "ends on line 1"),
        ("a.txt", b"Tensor(2, 3)", "line 1 has '3'"),
        ("a.txt", b"[2-100, 1]", "line 1 has '2-100'"),
        ("a.txt", b"[2,, 1]", "line 1 has ','"),
        ("a.txt", b"exit([2])", "line 1 has 'exit'"),
        ("a.csv", b"labels\n", "holds no numbers"),
        ("a.csv", b"NA\n2\n1", "line 1 has 'NA'"),
        ("a.csv", b"A title\n\nlabels\n2", "line 3 has 'labels'"),
        ("a.csv", b"labels\n2\n1,234\n1", "line 3 has '1,234', which may hold a thousands"),
        ("a.csv", b"a,b\n1,2\n3", "line 3 has 1 values"),
        ("a.csv", b",labels\n0,(100)\n", '"(100)" at [0]'),
        ("a.csv", b"a,a\n1,2", "two columns named 'a'"),
        ("a.csv", b",labels\n0,2\n1,\n", '"" at [1]'),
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


def test_the_module_is_the_command():
    line = [sys.executable, "-m", "logitkit", "info", "--json"]
    done = subprocess.run(line, cwd=Path(lk.__file__).parents[1], capture_output=True, check=True)
    assert json.loads(done.stdout)["version"] == lk.__version__
