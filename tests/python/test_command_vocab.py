"""`logitkit check-vocab`. Where a tokenizer's ids are in question, transformers decides."""

import json
import struct
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import huggingface_hub
import numpy as np
import peft
import pytest
import sentencepiece
import tokenizers
import transformers
from safetensors.numpy import save_file

from child_process import run_python
from tiny_models import tiny

S = np.zeros((3, 4), np.float32)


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


SIX = {word: id for id, word in enumerate(["<unk>", "<s>", "</s>", "a", "b", "c"])}
PLAIN = {"tokenizer_class": "PreTrainedTokenizerFast"}


def fast_tokenizer(**fields):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(SIX, [], unk_token="<unk>"))
    return json.loads(tokenizer.to_str()) | fields


def added(id, content):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"id": id, "content": content, **flags}


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"pad_token": "[PAD]", "unk_token": "<unk>", "add_bos_token": False}, {}),
        ({"pad_token": {"__type": "AddedToken", "content": "[PAD]"}, "eos_token": "[END]"}, {}),
        ({"additional_special_tokens": ["a", "<x>", "<y>"], "mask_token": "<y>"}, {}),
        ({"extra_special_tokens": {"image_token": "<image>"}}, {}),
        ({"added_tokens_decoder": {"6": {"content": "<x>"}}, "pad_token": "[PAD]"}, {}),
        ({}, {"special_tokens_map.json": {"pad_token": {"content": "[PAD]"}}}),
        ({}, {"tokenizer.json": fast_tokenizer(added_tokens=[added(3, "<x>")])}),
        ({"tokenizer_class": "CodeLlamaTokenizer"}, {}),
    ],
)
def test_tokens_get_the_ids_that_transformers_gives_them(run, config, files):
    model(6, {"tokenizer.json": fast_tokenizer(), "tokenizer_config.json": PLAIN | config, **files})
    vocab = transformers.AutoTokenizer.from_pretrained(".").get_vocab()
    found = run("check-vocab . --json", 1)["tokens_without_a_row"]
    assert {row["token"]: row["id"] for row in found} == {t: i for t, i in vocab.items() if i >= 6}


def test_ids_that_a_post_processor_or_padding_inserts_need_rows(run):
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(fast_tokenizer()))
    processors = tokenizers.processors
    template = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 9)])
    bert = processors.BertProcessing(("[SEP]", 7), ("[CLS]", 8))
    tokenizer.post_processor = processors.Sequence([bert, template])
    tokenizer.enable_padding(pad_id=10, length=8)
    model(6, {"tokenizer.json": tokenizer.to_str()})
    found = run("check-vocab . --json", 1)["tokens_without_a_row"]
    assert {row["id"] for row in found} == set(tokenizer.encode("a").ids) - {3} == {7, 8, 9, 10}


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"config.json": {"eos_token_id": 60000}}, "60000, which config.json's eos_token_id names"),
        ({"config.json": {"pad_token_id": -1}}, "no row for -1,"),
        ({"config.json": {"text_config": {"bos_token_id": 2}}}, "text_config.bos_token_id"),
        ({"generation_config.json": {"eos_token_id": [1, 2, 3]}}, "no row for 2, 3,"),
        ({"generation_config.json": {"suppress_tokens": [0, 5]}}, "no row for 5,"),
        ({"generation_config.json": {"bad_words_ids": [[0], [1, 5]]}}, "no row for 5,"),
        ({"generation_config.json": {"forced_decoder_ids": [[7, None], [8, 5]]}}, "no row for 5,"),
        ({"generation_config.json": {"sequence_bias": [[[5], -9.0]]}}, "no row for 5,"),
        ({"vocab.json": {"a": -1, "b": 0}}, "no row for 'a' (-1). An id cannot be negative."),
    ],
)
def test_ids_that_configs_name_need_rows(run, files, problem):
    model(2, {"vocab.json": VOCAB, **files})
    assert problem in run("check-vocab .", 1)


def test_what_may_be_on_purpose_is_a_warning(run):
    def warnings():
        return run("check-vocab . --json")["warnings"]

    other = {"pad_token_id": None, "audio_config": {"pad_token_id": 9000}}
    model(128, {"vocab.json": VOCAB, "config.json": other})
    assert warnings() == []
    model(2, {"config.json": {"image_token_index": -200}})
    assert "image_token_index" in warnings()[0]
    model(5000, {"config.json": {}})
    assert "may not belong together" in warnings()[0]
    assert "are padding" not in run("check-vocab .")
    save_file({"wte.weight": S, "lm_head.weight": S[:1]}, "model.safetensors")
    assert "lm_head.weight has only 1 rows" in warnings()[0]


def test_any_file_of_a_model_stands_for_it(run):
    model(1, {"vocab.json": VOCAB, "pytorch_model.bin": ""})
    save_file({"wte.weight": S}, "other.safetensors")
    assert run("check-vocab model.safetensors --json", 1)["rows"] == 1
    assert run("check-vocab vocab.json --json", 1)["rows"] == 1
    assert run("check-vocab other.safetensors --json")["rows"] == 3
    assert "pickle" in run("check-vocab pytorch_model.bin", 2)
    assert "No such file" in run("check-vocab absent.safetensors", 2)
    assert "No such file" in run("check-vocab ./absent", 2)

    Path("model.safetensors").unlink()
    save_file({"norm": S}, "shard.safetensors")
    shards = {"norm": "shard.safetensors", "wte.weight": "other.safetensors"}
    Path("model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert run("check-vocab shard.safetensors --json")["rows"] == 3


def test_a_sentencepiece_model_is_read_with_its_added_tokens(run, monkeypatch):
    with open("tokenizer.model", "wb") as file:
        options = {"model_type": "char", "vocab_size": 3, "bos_id": -1, "eos_id": -1}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a"]), model_writer=file, minloglevel=2, **options
        )
    model(3, {"ids.txt": "2"})
    assert run("check-vocab . --json")["largest_id"] == 2
    model(3, {"added_tokens.json": {"<pad>": 3}})
    assert "no row for '<pad>' (3)" in run("check-vocab .", 1)
    assert "no row for '<pad>' (3)" in run("check-vocab tokenizer.model", 1)
    Path("tokenizer.model").write_text("IQ== 0\n")
    assert "not a SentencePiece model" in run("check-vocab .", 2)
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    assert "pip install 'logitkit[sentencepiece]'" in run("check-vocab .", 2)
    assert "The tokenizer is not checked" in run("check-vocab . --ids ids.txt")


def test_without_transformers_the_files_are_checked_and_the_rest_is_said(run, monkeypatch):
    model(2, {"vocab.json": VOCAB, "tokenizer_config.json": {"tokenizer_class": "GPT2Tokenizer"}})
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "GPT2Tokenizer itself adds are not checked" in run("check-vocab .")


def write_gguf(rows, eos, **options):
    writer = gguf.GGUFWriter("m.gguf", "llama", **options)
    writer.add_token_list([b"a", b"\xff", b"<pad>"])
    writer.add_eos_token_id(eos)
    writer.add_tensor("output_norm.weight", np.zeros(32, np.float32))
    kind = gguf.GGMLQuantizationType.Q8_0
    table = gguf.quantize(np.ones((rows, 32), np.float32), kind)
    writer.add_tensor("token_embd.weight", table, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_gguf_file_is_checked(run):
    write_gguf(2, eos=1)
    assert "no row for '<pad>' (2)" in run("check-vocab m.gguf", 1)
    write_gguf(3, eos=3)
    assert "tokenizer.ggml.eos_token_id" in run("check-vocab .", 1)
    write_gguf(3, eos=2, split_max_tensors=1)
    assert run("check-vocab m-00001-of-00002.gguf --json")["rows"] == 3


def test_a_damaged_gguf_file_is_refused_at_once(run):
    write_gguf(3, eos=2)
    sound = Path("m.gguf").read_bytes()
    count = b"tokens" + struct.pack("<IIQ", 9, 8, 3)
    endless = sound.replace(count, b"tokens" + struct.pack("<IIQ", 9, 0, 1 << 60))
    for content, cause in (sound[:90], "ends at byte 90"), (endless, "limit"), (b"text", "magic"):
        Path("m.gguf").write_bytes(content)
        assert cause in run("check-vocab m.gguf", 2)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"modules_to_save": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"]},
        {"trainable_token_indices": [3]},
    ],
    ids=str,
)
def test_an_adapter_has_its_own_table_or_that_of_its_base(run, options):
    tiny().save_pretrained("base")
    Path("base/vocab.json").write_text(json.dumps({"a": 96}))

    def save_adapter(folder, rows):
        base = transformers.AutoModelForCausalLM.from_pretrained("base")
        base.resize_token_embeddings(rows, mean_resizing=False)
        peft.get_peft_model(base, peft.LoraConfig(**options)).save_pretrained(folder)

    save_adapter("plain", 97)
    assert run("check-vocab plain --json")["largest_id"] == 96
    save_adapter("resized", 98)
    for folder in "plain", "resized":
        Path(folder, "vocab.json").write_text(json.dumps({"<new>": 97}))
    assert "no row for '<new>' (97)" in run("check-vocab plain", 1)
    assert run("check-vocab resized/adapter_model.safetensors --json")["rows"] == 98


def test_an_adapter_says_that_its_base_is_missing(run):
    config = {"base_model_name_or_path": "./gone"}
    model(2, {"vocab.json": VOCAB, "adapter_config.json": config})
    Path("model.safetensors").rename("adapter_model.safetensors")
    assert "Only the adapter's own files are checked" in run("check-vocab .")
    save_file({"q_proj.lora_A.weight": S}, "adapter_model.safetensors")
    assert "is an adapter, whose base model gone: No such file" in run("check-vocab .", 2)


@pytest.mark.model
def test_a_hub_name_is_checked_without_its_weights(tmp_path):
    line = ["check-vocab", "distilbert/distilgpt2", "--json"]
    code = f"from logitkit._cli.main import main; main({line})"
    done = run_python(code, HF_HUB_CACHE=str(tmp_path / "cache"))
    assert done.stdout, done.stderr
    found = json.loads(done.stdout)
    assert (found["rows"], found["largest_id"], found["warnings"]) == (50257, 50256, [])
    fetched = {path.name for path in tmp_path.glob("cache/*/snapshots/*/*")}
    assert "tokenizer.json" in fetched and all(name.endswith(".json") for name in fetched)


def test_of_a_hub_models_shards_only_the_tables_header_is_read(run, monkeypatch):
    shards = {"norm.weight": "1.safetensors", "wte.weight": "2.safetensors"}
    model(2, {"vocab.json": VOCAB, "model.safetensors.index.json": {"weight_map": shards}})
    asked = []

    class Hub:
        def list_repo_files(self, name, revision):
            return ["vocab.json", "model.safetensors.index.json", *shards.values()]

        def hf_hub_download(self, name, file, revision):
            assert file.endswith(".json")
            return file

        def parse_safetensors_file_metadata(self, name, file, revision):
            asked.append((name, file, revision))
            return SimpleNamespace(tensors={"wte.weight": SimpleNamespace(shape=[1, 8])})

    monkeypatch.setattr(huggingface_hub, "HfApi", Hub)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    assert "no row for 'b' (1)" in run("check-vocab some/model@v2", 1)
    assert asked == [("some/model", "2.safetensors", "v2")]


def test_a_name_that_is_nowhere_gets_one_line(run, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "absent/model: is no file or folder, and offline" in run("check-vocab absent/model", 2)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert "pip install 'logitkit[hub]'" in run("check-vocab absent/model", 2)
