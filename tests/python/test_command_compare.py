"""`logitkit compare`: its rows, their order, and the layer where a port diverges."""

import contextlib
import copy
import json
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from safetensors.torch import load_file as load_tensors
from safetensors.torch import save_file as save_tensors
from transformers.models.llama import modeling_llama

import logitkit as lk
from test_record import VERSION_1

S = np.sin(np.arange(12, dtype=np.float32)).reshape(3, 4)
X = np.random.default_rng(0).standard_normal((16, 64), np.float32)


def test_compare_has_a_row_for_each_tensor(run):
    np.save("logits.npy", S)
    wrong = S.copy()
    wrong[1, 2] = np.nan
    ids = np.arange(5)
    ours = {"ids": ids.astype(np.uint32), "h.2": wrong, "h.10": S + 1, "extra": S, "turned": S}
    save_file(ours, "a.safetensors")
    np.savez("b.npz", **{"ids": ids, "h.2": S, "h.10": S, "lost": S, "turned": S.T})
    rows = {row["name"]: row for row in run("compare a.safetensors b.npz --json", 1)["tensors"]}
    assert list(rows) == ["ids", "h.2", "h.10", "lost", "turned", "extra"]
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


def names(found):
    return [row["name"] for row in found["tensors"]]


@pytest.mark.parametrize("order", [["model.layers.1", "lm_head"], ["lm_head", "model.layers.1"]])
def test_the_order_is_the_files(run, order):
    np.savez("golden.npz", **dict.fromkeys(order, S))
    np.savez("port.npz", **dict.fromkeys(order, S + 1))
    Path("port.json").write_text(json.dumps(dict.fromkeys(order[::-1], (S + 1).tolist())))
    save_file(dict.fromkeys(order, S), "sorted.safetensors")
    for pair in "port.npz golden.npz", "port.json golden.npz", "port.npz sorted.safetensors":
        assert f"the first to fail is {order[0]}\n" in run(f"compare {pair}", 1)


def test_safetensors_that_are_not_sorted_keep_their_order(run):
    entries = {"dtype": "U8", "shape": [1]}
    header = {name: {**entries, "data_offsets": [i, i + 1]} for i, name in enumerate("bca")}
    text = json.dumps(header, sort_keys=True).encode()
    Path("a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(3))
    assert names(run("compare a.safetensors a.safetensors --json")) == ["b", "c", "a"]


def test_sorted_safetensors_are_put_in_a_transformers_order(run):
    order = ["wte", "h.2.ln_1", "h.2.attn.c_proj", "h.2.attn", "h.2.ln_2", "h.2.mlp", "h.2", "h.10"]
    order += ["ln_f", "lm_head"]
    save_file(dict.fromkeys(order, S), "a.safetensors")
    found = run("compare a.safetensors a.safetensors --json")
    assert (names(found), found["order"], found["diverges_at"]) == (order, "names", None)


def test_a_recording_of_version_1_sets_the_order_and_a_later_version_is_refused(run):
    Path("a.safetensors").write_bytes(VERSION_1)
    np.savez("b.npz", m=2.0, z=[3.0, 4.0], **{"a#2[1]": [1.0]})
    for pair in "a.safetensors b.npz", "b.npz a.safetensors":
        found = run(f"compare {pair} --json")
        assert (names(found), found["order"]) == (["z", "a#2[1]", "m"], "recorded")
    Path("a.safetensors").write_bytes(VERSION_1.replace(b':"1"', b':"2"'))
    assert "a.safetensors: is a recording of version 2" in run("compare a.safetensors b.npz", 2)
    Path("a.safetensors").write_bytes(VERSION_1.replace(b'"[', b'"{'))
    assert "not a JSON list of names" in run("compare a.safetensors b.npz", 2)


def test_skip_missing_leaves_out_what_one_file_lacks(run):
    np.savez("a.npz", x=S)
    np.savez("b.npz", x=S, y=S)
    np.savez("c.npz", z=S)
    assert "one file lacks 1 of them" in run("compare a.npz b.npz", 1)
    assert names(run("compare a.npz b.npz --skip-missing --json")) == ["x"]
    assert "in common" in run("compare a.npz c.npz --skip-missing", 2)


def noisy(errors):
    """Saves layers whose relative L2 errors are these."""
    noise = np.roll(X, 1)
    np.savez("golden.npz", **{f"h.{i}": X for i in range(len(errors))})
    port = {f"h.{i}": (X + e * noise).astype(ml_dtypes.bfloat16) for i, e in enumerate(errors)}
    np.savez("port.npz", **port)


def test_a_jump_is_named_and_drawn_but_the_tolerance_sets_the_status(run):
    noisy([0.004, 0.01, 0.02, 0.25, 0.9])
    found = run("compare port.npz golden.npz --json --atol 10")
    assert found["diverges_at"] == "h.3"
    assert found["tensors"][3]["rel_l2"] == pytest.approx(0.25, rel=0.01)
    text = run("compare port.npz golden.npz", 1)
    assert text.endswith("diverges at h.3: the relative L2 error jumps from 0.02 to 0.25\n")
    bars = [line for line in text.splitlines() if "#" in line]
    assert [bar.count("#") for bar in bars] == [7, 11, 14, 25, 31]
    assert [bar.endswith("<--") for bar in bars] == [False, False, False, True, False]


def test_noise_has_more_room_where_few_tensors_were_saved(run):
    np.savez("golden.npz", embed_tokens=X, logits=X)
    for error, place in (0.04, None), (0.4, "logits"):
        port = {"embed_tokens": X, "logits": X + error * np.roll(X, 1)}
        np.savez("port.npz", **{name: x.astype(ml_dtypes.bfloat16) for name, x in port.items()})
        assert run("compare port.npz golden.npz --json", 1)["diverges_at"] == place


def test_gradual_growth_and_a_lone_tensor_are_no_jump(run):
    noisy([0.01, 0.025, 0.06, 0.1, 0.05, 0.2])
    assert run("compare port.npz golden.npz --json", 1)["diverges_at"] is None
    assert run("compare port.npz:h.5 golden.npz:h.5 --json", 1)["diverges_at"] is None


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nan_or_an_infinity_diverges_unless_both_have_it(run, bad):
    spoiled = np.where(X > 2, bad, X)
    np.savez("golden.npz", mask=spoiled, zeros=0 * X, empty=X[:0], ids=np.arange(3), h=X, z=X)
    np.savez("port.npz", mask=spoiled, zeros=0 * X, empty=X[:0], ids=np.ones(3), h=spoiled, z=X)
    found = run("compare port.npz golden.npz --json", 1)
    assert [row["rel_l2"] for row in found["tensors"]] == [0, 0, 0, None, "Infinity", 0]
    assert "diverges at h:" in run("compare port.npz golden.npz", 1)


def test_a_mask_is_no_error_whatever_its_dtype_and_hides_none(run):
    def masked(x, dtype):
        return np.where(X > 2, np.finfo(dtype).min, x).astype(dtype)

    np.savez("golden.npz", a=masked(X, np.float32), b=masked(X, np.float32))
    np.savez("port.npz", a=masked(X, np.float16), b=masked(1.5 * X, np.float32))
    found = run("compare port.npz golden.npz --json", 1)
    assert found["diverges_at"] == "b"
    assert found["tensors"][1]["rel_l2"] == pytest.approx(0.5)


def test_a_norm_has_more_room_than_other_modules(run):
    for name, error, place in ("norm", 0.03, None), ("fc", 0.03, "fc"), ("norm", 0.1, "norm"):
        errors = {"attn": 0.005, name: error}
        np.savez("golden.npz", **dict.fromkeys(errors, X))
        port = {
            key: (X + e * np.roll(X, 1)).astype(ml_dtypes.bfloat16) for key, e in errors.items()
        }
        np.savez("port.npz", **port)
        assert run("compare port.npz golden.npz --json", 1)["diverges_at"] == place


def recorded(model, ids, path):
    with torch.no_grad(), lk.record(model, path):
        model(ids)


class Port:
    """Records a model in float32, and then a copy of it in a narrower type."""

    def __init__(self, run, model, ids, dtype=torch.bfloat16):
        self.run, self.ids, self.model = run, ids, copy.deepcopy(model).to(dtype)
        recorded(model, ids, "golden.safetensors")

    def diverges_at(self):
        recorded(self.model, self.ids, "port.safetensors")
        return self.compared()

    def compared(self):
        line = "compare port.safetensors golden.safetensors --json --atol 1e9 --skip-missing"
        return self.run(line)["diverges_at"]


@contextlib.contextmanager
def planted(module, name, value):
    right = getattr(module, name)
    setattr(module, name, value)
    yield
    setattr(module, name, right)


def llama(seed=0, sharpness=1):
    """As it is initialised, attention is nearly uniform. `sharpness` multiplies its scores."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=97, num_hidden_layers=4, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.data *= sharpness
    return model, torch.randint(97, (2, 16))


def transposed(module):
    return module, "weight", torch.nn.Parameter(module.weight.T.contiguous())


def interleave_rotary(attention, monkeypatch):
    """Rotates neighbouring channels together, as GPT-J does, where Llama pairs the two halves."""

    def rotated(q, k, cos, sin):
        cos, sin = (t.chunk(2, -1)[0].repeat_interleave(2, -1)[:, None] for t in (cos, sin))
        turn = lambda x: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)  # noqa: E731
        return q * cos + turn(q) * sin, k * cos + turn(k) * sin

    def forward(*arguments, **keywords):
        with monkeypatch.context() as patch:
            patch.setattr(modeling_llama, "apply_rotary_pos_emb", rotated)
            return type(attention).forward(attention, *arguments, **keywords)

    return attention, "forward", forward


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("index", "sharpness"), [(0, 1), (2, 10)])
def test_bugs_in_a_tiny_llama_are_found_under_the_noise(run, monkeypatch, index, sharpness, dtype):
    port = Port(run, *llama(sharpness=sharpness), dtype)
    port.model.set_attn_implementation("eager")
    assert port.diverges_at() is None
    layer = port.model.model.layers[index]
    for bug, place in (
        ((layer.self_attn, "scaling", 1.0), "self_attn.o_proj"),
        ((layer.mlp, "act_fn", torch.nn.GELU()), "mlp.act_fn"),
        ((layer.input_layernorm, "variance_epsilon", 1e-5), "input_layernorm"),
        (interleave_rotary(layer.self_attn, monkeypatch), "self_attn.o_proj"),
        (transposed(layer.self_attn.v_proj), "self_attn.v_proj"),
    ):
        with planted(*bug):
            assert port.diverges_at() == f"model.layers.{index}.{place}", bug[1]


@pytest.mark.parametrize("seed", range(1, 6))
def test_a_correct_port_has_no_jump_however_it_is_saved(run, seed):
    port = Port(run, *llama(seed, sharpness=seed**2))
    assert port.diverges_at() is None
    widened = {name: value.float() for name, value in load_tensors("port.safetensors").items()}
    save_tensors(widened, "port.safetensors")
    assert port.compared() is None
    blocks = {name: value for name, value in widened.items() if name.count(".") < 3}
    save_tensors(blocks, "port.safetensors")
    assert port.compared() is None


def test_rounded_rotary_frequencies_are_no_jump_but_other_frequencies_are(run):
    port = Port(run, llama(sharpness=10)[0], torch.randint(97, (1, 256)))
    assert port.diverges_at() is None
    port.model.model.rotary_emb.inv_freq **= 1.5
    assert port.diverges_at() == "model.rotary_emb"


@pytest.mark.parametrize("seed", range(3))
def test_tokens_that_go_to_other_experts_are_no_jump_and_hide_no_bug(run, seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_attention_heads": 4}
    config = transformers.Qwen3MoeConfig(
        vocab_size=97, num_hidden_layers=3, num_experts=16, num_experts_per_tok=4, **sizes
    )
    port = Port(run, transformers.Qwen3MoeModel(config).eval(), torch.randint(97, (2, 48)))
    assert port.diverges_at() is None
    ours, theirs = (
        load_tensors(f"{side}.safetensors")["layers.1.mlp.gate[2]"].sort().values
        for side in ("port", "golden")
    )
    assert not torch.equal(ours, theirs)
    layer = port.model.layers[2]
    for bug, place in (
        ((layer.self_attn, "scaling", 1.0), "self_attn.o_proj"),
        ((layer.mlp.experts, "act_fn", torch.nn.ReLU()), "mlp.experts"),
    ):
        with planted(*bug):
            assert port.diverges_at() == f"layers.2.{place}"


def test_a_generation_that_picks_another_token_has_not_diverged(run):
    model, ids = llama()
    for path, dtype, token in ("golden", torch.float32, 5), ("port", torch.bfloat16, 6):
        with lk.record(model.to(dtype), f"{path}.safetensors"):
            model(ids)
            model(torch.tensor([[token]]))
    line = "compare port.safetensors golden.safetensors"
    assert run(f"{line} --json", 1)["diverges_at"] is None
    assert run(line, 1).endswith("up to model.embed_tokens#2, where the runs' tokens differ\n")


def test_a_bug_is_found_in_files_without_an_order(run):
    port = Port(run, *llama())
    port.model.model.layers[1].self_attn.scaling = 2.0
    assert port.diverges_at() == "model.layers.1.self_attn.o_proj"
    for name in "port.safetensors", "golden.safetensors":
        save_file(load_file(name), name)
    assert port.compared() == "model.layers.1.self_attn.o_proj"


@pytest.mark.model
def test_bugs_in_distilgpt2_are_found_under_the_noise(run, distilgpt2):
    model, tokenizer = distilgpt2
    text = "The ferry leaves the old pier at noon, and nobody knows when it will come back."
    port = Port(run, model, tokenizer(text, return_tensors="pt").input_ids)
    assert port.diverges_at() is None
    blocks = port.model.transformer.h
    for bug, place in (
        ((blocks[3].attn, "scaling", 1 / 768**0.5), "3.attn.c_proj"),
        ((blocks[5].attn, "scaling", 1.0), "5.attn.c_proj"),
        ((blocks[2].mlp, "act", torch.nn.SiLU()), "2.mlp.act"),
        ((blocks[0].ln_1, "eps", 1e-3), "0.ln_1"),
        (transposed(blocks[4].attn.c_proj), "4.attn.c_proj"),
    ):
        with planted(*bug):
            assert port.diverges_at() == f"transformer.h.{place}"
