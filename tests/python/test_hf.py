"""Patched transformers models against the same models without the patch."""

import copy
import pickle
import re
import subprocess
import sys

import pytest
import torch

import logitkit as lk
from manual import ROOT, blocks

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 97,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 32,
    "initializer_range": 0.5,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
LLAMA = {"intermediate_size": 16, "num_key_value_heads": 2}
# The config, and the scale and cap that it means.
MODELS = {
    "gpt2": ({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}, 1, None),
    "llama": (LLAMA, 1, None),
    "qwen2": (LLAMA, 1, None),
    "gemma2": ({**LLAMA, "head_dim": 8, "final_logit_softcapping": 3.0}, 1, 3),
    "cohere": ({**LLAMA, "logit_scale": 0.3}, 0.3, None),
    "granite": ({**LLAMA, "logits_scaling": 8.0}, 0.125, None),
    "mixtral": ({**LLAMA, "num_local_experts": 4, "output_router_logits": True}, 1, None),
}


def tiny(kind="llama", device="cpu"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **MODELS[kind][0])
    return transformers.AutoModelForCausalLM.from_config(config).to(device).train()


def patched(kind="llama", device="cpu", **keywords):
    model = tiny(kind, device)
    assert lk.hf.patch(model, **keywords).fused
    return model


def examples(count, length=12, vocabulary=97):
    generator = torch.Generator().manual_seed(1)
    ids = torch.randint(3, vocabulary, (count, length), generator=generator)
    mask = torch.arange(length) < torch.randint(3, length, (count, 1), generator=generator)
    labels = ids.masked_fill(~mask, -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def rows_of(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


@pytest.fixture
def batch(device):
    return {name: value.to(device) for name, value in examples(2).items()}


def loss_and_grads(model, batch):
    loss = model(**batch).loss
    return loss, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def assert_same_training(model, original, batch):
    torch.testing.assert_close(
        loss_and_grads(model, batch), loss_and_grads(original, batch), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("kind", MODELS)
def test_gives_the_unpatched_loss_and_gradients(kind, device, batch):
    model = tiny(kind, device)
    report = lk.hf.patch(model)
    assert (report.fused, report.logit_scale, report.softcap) == (True, *MODELS[kind][1:])
    assert report.checks_input_ids and "fused head" in str(report)
    assert model(**batch).logits is None
    assert_same_training(model, tiny(kind, device), batch)


def test_takes_the_loss_functions_keywords(device, batch):
    extra = {"shift_labels": batch["labels"].roll(3), "num_items_in_batch": torch.tensor(50)}
    assert_same_training(patched(device=device), tiny(device=device), {**batch, **extra})


def test_patching_disturbs_nothing_else():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)).train()
    model.transformer.h[0].eval()

    def state():
        modes = [module.training for module in model.modules()]
        return type(model), model.forward, list(model.state_dict()), modes, model.config.to_dict()

    before, generator = state(), torch.get_rng_state()
    assert lk.hf.patch(model).fused
    assert state() == before and torch.equal(torch.get_rng_state(), generator)
    assert type(model.get_input_embeddings()) is torch.nn.Embedding
    assert model.lm_head.weight is model.get_input_embeddings().weight


def rwkv():
    """From its seventh layer on, it rescales its weights for inference."""
    torch.manual_seed(0)
    config = transformers.RwkvConfig(vocab_size=97, hidden_size=16, num_hidden_layers=7)
    return transformers.RwkvForCausalLM(config)


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_patching_leaves_the_weights_of_a_model_that_rescales_them(training, has_run):
    model = rwkv().train(training)
    if has_run:
        model(examples(1)["input_ids"])
    before = copy.deepcopy(model.state_dict())
    assert lk.hf.patch(model).fused
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_large_gradients_agree_relative_to_their_size():
    # RWKV normalises an embedding of about 1e-4, whose gradient is therefore in the hundreds.
    model, ids = rwkv(), examples(2)["input_ids"]
    batch = {"input_ids": ids, "labels": ids}
    assert lk.hf.patch(model).fused
    ours, theirs = loss_and_grads(model, batch)[1], loss_and_grads(rwkv(), batch)[1]
    assert theirs[0].abs().max() > 100
    for actual, expected in zip(ours, theirs, strict=True):
        assert (actual - expected).abs().max() <= 1e-5 * expected.abs().max()


@pytest.mark.parametrize(
    ("logits", "in_training", "in_eval"),
    [("eval", False, True), ("always", True, True), ("never", False, False)],
)
def test_logits_come_back_when_asked(device, batch, logits, in_training, in_eval):
    model, expected = tiny("gemma2", device), tiny("gemma2", device)(**batch)
    lk.hf.patch(model, logits=logits, return_stats=True)
    counted = batch["labels"][:, 1:] != -100
    entropy = torch.distributions.Categorical(logits=expected.logits[:, :-1][counted]).entropy()
    for training, has_logits in (True, in_training), (False, in_eval):
        output = model.train(training)(**batch)
        torch.testing.assert_close(output.loss, expected.loss)
        torch.testing.assert_close(output.logits, expected.logits if has_logits else None)
        stats = lk.hf.last_stats(model)
        torch.testing.assert_close((stats.counted, stats.entropy), (counted.sum(), entropy.sum()))
        without_labels = model(batch["input_ids"], attention_mask=batch["attention_mask"])
        torch.testing.assert_close(without_labels.logits, expected.logits)


def test_generates_the_same_tokens(device, batch):
    prompt = batch["input_ids"][:, :4]
    ours, theirs = (
        model.eval().generate(prompt, max_new_tokens=6, do_sample=False)
        for model in (patched("cohere", device, logits="never"), tiny("cohere", device))
    )
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_on_its_own_weights(device, batch, clone):
    model, original = patched(device=device), tiny(device=device)
    twin = clone(model)
    model.lm_head.weight.data.zero_()
    assert twin(**batch).logits is None
    assert_same_training(twin, original, batch)
    lk.hf.unpatch(twin)
    assert twin(**batch).logits is not None and model(**batch).logits is None


def test_a_saved_model_is_the_plain_one(tmp_path):
    patched().save_pretrained(tmp_path)
    assert "logitkit" not in (tmp_path / "config.json").read_text()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    assert loaded.config.architectures == ["LlamaForCausalLM"]
    assert lk.hf.patch(loaded).fused
    assert_same_training(loaded, tiny(), examples(2))


def test_unpatch_leaves_no_trace():
    model = patched()
    lk.hf.patch(model, logits="never")
    lk.hf.unpatch(model)
    assert b"logitkit" not in pickle.dumps(model)


def test_bad_ids_are_named_as_the_caller_knows_them(device, batch):
    model = patched(device=device)
    for name, words in ("input_ids", "resize_token_embeddings"), ("labels", "97 classes"):
        bad = {**batch, name: batch[name].clone()}
        bad[name][1, 2] = 97
        with pytest.raises(lk.IndexError, match=rf"{name}\[1, 2\] is 97.*{words}") as caught:
            model(**bad)
        assert (caught.value.argument, caught.value.position) == (name, (1, 2))
        assert model.lm_head(torch.zeros(3, 16, device=device)).shape == (3, 97)
    assert_same_training(model, tiny(device=device), batch)


def test_follows_a_resized_vocabulary():
    model, batch = patched(), examples(2, vocabulary=120)
    model.resize_token_embeddings(120, mean_resizing=False)
    original = copy.deepcopy(model)
    lk.hf.unpatch(original)
    assert model(**batch).logits is None
    assert_same_training(model, original, batch)


class LowRank(torch.nn.Module):
    """Like a LoRA layer, it shows its base's weight and adds to its output."""

    def __init__(self, base):
        super().__init__()
        self.base, self.extra = base, torch.nn.Parameter(torch.linspace(-1, 1, 97))

    @property
    def weight(self):
        return self.base.weight

    def forward(self, hidden):
        return self.base(hidden) + hidden[..., :1] * self.extra


class Packed(torch.nn.Parameter):
    """The kind of parameter that quantisers make."""


def wrap(model):
    model.lm_head = LowRank(model.lm_head)


def quantise(model):
    model.lm_head.weight = Packed(model.lm_head.weight.detach())


def hook(model):
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.flip(-1))


@pytest.mark.parametrize("afterwards", [False, True])
@pytest.mark.parametrize(
    ("change", "reason"), [(wrap, "LowRank"), (quantise, "quantised"), (hook, "hooks")]
)
def test_an_unusual_head_takes_the_unfused_loss(change, reason, afterwards):
    model, original = patched() if afterwards else tiny(), tiny()
    change(model)
    change(original)
    if not afterwards:
        report = lk.hf.patch(model)
        assert not report.fused and reason in report.reason and reason in str(report)
    assert model(**examples(2)).logits is not None
    assert_same_training(model, original, examples(2))


def test_a_sharded_head_takes_the_unfused_loss(lone_rank):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(tiny(), mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    assert "sharded" in lk.hf.patch(model).reason
    torch.testing.assert_close(model(**examples(2)).loss, tiny()(**examples(2)).loss)


class Adapter(torch.nn.Module):
    """Like PEFT's wrapper, it calls the model's forward past its hooks."""

    def __init__(self, model):
        super().__init__()
        self.model, self.get_output_embeddings = model, model.get_output_embeddings

    def forward(self, **keywords):
        return self.model.forward(**keywords)


def test_a_wrapped_model_with_a_frozen_head_is_fused():
    model, original = Adapter(tiny()), tiny()
    for frozen in model.model, original:
        frozen.lm_head.requires_grad_(False)
    assert lk.hf.patch(model).fused and model(**examples(2)).logits is None
    assert_same_training(model, original, examples(2))


@pytest.mark.parametrize(
    ("after_head", "extra_loss", "reason"),
    [
        (lambda x: 2 * torch.tanh(x / 8), lambda x: 0, None),
        (lambda x: x.clamp(max=20), lambda x: 0, "more to its logits"),
        (lambda x: x.index_fill(-1, torch.tensor(50), -1e4), lambda x: 0, "more to its logits"),
        (lambda x: x, lambda x: 1e-4 * x.logsumexp(-1).square().sum(), "outside its loss_function"),
    ],
)
def test_the_code_after_the_head_is_probed(after_head, extra_loss, reason):
    class Custom(transformers.LlamaForCausalLM):
        def forward(self, input_ids, labels, **_):
            logits = after_head(self.lm_head(self.model(input_ids).last_hidden_state))
            loss = self.loss_function(logits, labels, 97) + extra_loss(logits)
            return transformers.modeling_outputs.CausalLMOutput(loss, logits)

    original = Custom(tiny().config)
    model = copy.deepcopy(original)
    report = lk.hf.patch(model)
    assert report.fused if reason is None else reason in report.reason
    assert_same_training(model, original, examples(2))


def test_refuses_what_is_no_causal_model():
    with pytest.raises(lk.TypeError, match="LlamaModel, but must be a causal"):
        lk.hf.patch(tiny().model)
    with pytest.raises(lk.ValueError, match="logits is 'train'"):
        lk.hf.patch(tiny(), logits="train")
    with pytest.raises(lk.ValueError, match="return_stats=True"):
        lk.hf.last_stats(patched())


def test_compiles_whole(device, batch):
    model = torch.compile(patched(device=device), fullgraph=True, backend="aot_eager")
    assert model(**batch).logits is None
    assert_same_training(model, tiny(device=device), batch)


def settings(folder, device="cpu", **more):
    return {
        "output_dir": folder,
        "use_cpu": device == "cpu",
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **more,
    }


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_twenty_trainer_steps_and_their_metrics(kind, device, tmp_path):
    pytest.importorskip("accelerate")

    def accuracy(prediction):
        hits = prediction.predictions[:, :-1].argmax(-1) == prediction.label_ids[:, 1:]
        return {"hits": hits.sum(), "largest": prediction.predictions.max()}

    def train(model):
        arguments = settings(tmp_path, device, max_steps=20, learning_rate=1e-2)
        trainer = transformers.Trainer(
            model,
            transformers.TrainingArguments(**arguments),
            train_dataset=rows_of(examples(16)),
            compute_metrics=accuracy,
        )
        trainer.train()
        metrics = trainer.evaluate(rows_of(examples(4)))
        return logged(trainer, "loss"), [metrics[f"eval_{x}"] for x in ("loss", "hits", "largest")]

    (losses, metrics), expected = train(patched(kind)), train(tiny(kind))
    assert len(losses) == 20 and losses[-1] < losses[0]
    assert losses == pytest.approx(expected[0], abs=1e-4)
    assert metrics == pytest.approx(expected[1], rel=1e-3)


def test_the_manuals_recipe_gives_sft_trainers_metrics(tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")
    code = [block.code for block in blocks(ROOT / "docs/training.md", "python")]
    recipe = {}
    exec(next(block for block in code if "SFTTrainer" in block), recipe)
    words = tokenizers.models.WordLevel({str(i): i for i in range(97)}, unk_token="3")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", bos_token="1", eos_token="2"
    )
    ids = [row["labels"][row["labels"] >= 0].tolist() for row in rows_of(examples(4))]

    def train(kind):
        arguments = settings(tmp_path, max_steps=8, learning_rate=3e-2, bf16=False)
        trainer = kind(
            tiny("granite"),
            trl.SFTConfig(**arguments),
            train_dataset=datasets.Dataset.from_dict({"input_ids": ids}),
            processing_class=tokenizer,
        )
        trainer.train()
        return [logged(trainer, name) for name in ("loss", "entropy", "mean_token_accuracy")]

    ours = train(recipe["FusedSFTTrainer"])
    assert len(ours[2]) == 8 and ours[2][-1] > 0
    torch.testing.assert_close(ours, train(trl.SFTTrainer), rtol=0, atol=1e-4)


@pytest.mark.model
def test_the_example_trains_distilgpt2_alike_both_ways(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("The logits are the largest tensor of a training step. " * 4)
    command = [sys.executable, ROOT / "examples/finetune.py", text, "--steps=2", "--length=16"]
    output = subprocess.run([*command, "--batch=2"], capture_output=True, text=True, check=True)
    rows = re.findall(r"^(?:unpatched|patched) +(\S+) +(\S+) +\S+ +\d+$", output.stdout, re.M)
    unpatched, fused = ([float(loss) for loss in row] for row in rows)
    assert fused == pytest.approx(unpatched, abs=2e-4) and fused[1] < fused[0]


def test_what_is_added_after_the_patch_sees_real_logits(batch, device):
    def with_z_loss(model):
        plain = model.loss_function
        model.loss_function = lambda logits, **rest: plain(logits, **rest) + logits.square().mean()
        return model(**batch).loss

    def with_global_hook(model):
        def double(module, _, output):
            return 2 * output if module is model.lm_head else None

        with torch.nn.modules.module.register_module_forward_hook(double):
            return model(**batch).loss

    def as_tuple(model):
        return model(**batch, return_dict=False)[:2]

    for call in with_z_loss, with_global_hook, as_tuple:
        torch.testing.assert_close(call(patched(device=device)), call(tiny(device=device)))
