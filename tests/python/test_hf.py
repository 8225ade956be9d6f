"""Patched transformers models against the same models without the patch."""

import copy
import gc
import pickle
import re
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import logitkit as lk
from manual import ROOT
from tiny_models import (
    MODELS,
    NO_OTHER_WARNING,
    SIZES,
    Shapes,
    assert_same_training,
    batch_on,
    examples,
    loss_and_grads,
    one_warning,
    patched,
    tiny,
    transformers,
)

pytestmark = NO_OTHER_WARNING


@pytest.fixture
def batch(device):
    return batch_on(device)


def rows_of(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


@pytest.mark.parametrize("kind", MODELS)
def test_gives_the_unpatched_loss_and_gradients(kind, device):
    model, batch = tiny(kind, device), batch_on(device, kind)
    report = lk.hf.patch(model)
    assert (report.fused, report.logit_scale, report.softcap) == (True, *MODELS[kind][1:])
    assert report.checks_input_ids and "fused head" in str(report)
    assert model(**batch).logits is None and lk.hf.last_report(model) == report
    assert_same_training(model, tiny(kind, device), batch)


@pytest.mark.parametrize("kind", ["gemma2", "bart", "bert"])
def test_a_fused_step_never_holds_the_logits(kind):
    for model, has_logits in (tiny(kind), True), (patched(kind), False):
        with Shapes() as shapes:
            model(**examples(2)).loss.backward()
        assert ((2, 12, 97) in shapes.seen) == has_logits


@pytest.mark.parametrize("kind", ["gemma2", "bart", "bert"])
@pytest.mark.parametrize("training", [True, False])
def test_smoothing_and_z_loss_apply_whether_fused_or_not(kind, training, device, batch):
    model = patched(kind, device, label_smoothing=0.1, z_loss=0.01).train(training)
    original = tiny(kind, device)
    logits, labels = original(**batch).logits, batch["labels"]
    if kind == "gemma2":
        logits, labels = logits[:, :-1], labels[:, 1:]
    logits, labels = logits[labels >= 0], labels[labels >= 0]
    loss = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1)
    loss = loss + 0.01 * logits.logsumexp(-1).square().mean()
    expected = loss, torch.autograd.grad(loss, list(original.parameters()))
    torch.testing.assert_close(loss_and_grads(model, batch), expected, rtol=1e-4, atol=1e-5)


def test_float32_logits_keep_a_half_precision_head_from_rounding(device, batch):
    model = patched(device=device, logits_dtype=torch.float32).bfloat16()
    hidden = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    logits = hidden.float() @ model.lm_head.weight.float().T
    exact = model.loss_function(logits, batch["labels"], 97)
    torch.testing.assert_close(model(**batch).loss, exact)
    lk.hf.patch(model)
    assert not torch.allclose(model(**batch).loss, exact, rtol=1e-5)


@pytest.mark.parametrize("kind", ["llama", "t5", "bart"])
@pytest.mark.parametrize("autocasts", [False, True])
def test_a_half_precision_loss_has_the_models_dtype(kind, autocasts, device, batch):
    dtype = torch.float32 if autocasts else torch.bfloat16
    with torch.autocast(device, torch.bfloat16, enabled=autocasts):
        ours, theirs = (make(kind, device).to(dtype)(**batch) for make in (patched, tiny))
    assert ours.logits is None
    torch.testing.assert_close(ours.loss, theirs.loss, rtol=2**-7, atol=0)


def test_accelerates_cast_of_the_output_leaves_the_call_fused():
    accelerate = pytest.importorskip("accelerate")
    model = patched()
    mixed = torch.autocast("cpu", torch.bfloat16)(model.forward)
    model.forward = accelerate.utils.convert_outputs_to_fp32(mixed)
    assert model(**examples(2)).logits is None and lk.hf.last_report(model).fused


def test_takes_the_loss_functions_keywords(device, batch):
    extra = {"shift_labels": batch["labels"].roll(3), "num_items_in_batch": torch.tensor(50)}
    assert_same_training(patched(device=device), tiny(device=device), {**batch, **extra})


@pytest.mark.parametrize("count", [None, torch.tensor(0)])
def test_a_batch_without_labels_leaves_the_gradients_zero(count, device, batch):
    batch = {**batch, "labels": torch.full_like(batch["labels"], -100), "num_items_in_batch": count}
    ours, theirs = (loss_and_grads(make(device=device), batch) for make in (patched, tiny))
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    assert not any(grad.any() for grad in ours[1])


@pytest.mark.parametrize("training", [True, False])
def test_takes_int32_labels(training, device, batch):
    loss = patched(device=device).train(training)(**{**batch, "labels": batch["labels"].int()}).loss
    torch.testing.assert_close(loss, tiny(device=device)(**batch).loss)


def test_a_direct_call_of_forward_or_the_loss_function_has_statistics(device, batch):
    model, expected = patched(device=device, return_stats=True), tiny(device=device)(**batch)
    assert model(**batch).logits is None
    stats = lk.hf.last_stats(model)
    for call in (
        lambda: model.forward(**batch).loss,
        lambda: model.loss_function(expected.logits, batch["labels"], 97),
    ):
        model(batch["input_ids"][:1], labels=batch["labels"][:1])
        assert call() == expected.loss
        torch.testing.assert_close(lk.hf.last_stats(model), stats)
    batch["labels"][1, 2] = 97
    with pytest.raises(lk.IndexError, match=r"labels\[1, 2\] is 97"):
        model.forward(**batch)


def test_a_shallow_copy_generates_after_its_original_is_freed():
    model, prompt = copy.copy(patched("gpt2")).eval(), torch.tensor([[3, 4]])
    gc.collect()
    expected = tiny("gpt2").eval().generate(prompt, max_new_tokens=3)
    assert torch.equal(model.generate(prompt, max_new_tokens=3), expected)


def test_a_copy_follows_a_loss_type_that_is_set_after_the_patch():
    model, original = pickle.loads(pickle.dumps(copy.deepcopy(patched("gpt2")))), tiny("gpt2")
    model.loss_type = original.loss_type = "ForMaskedLM"
    assert_same_training(model, original, examples(2))


def test_patching_runs_nothing_and_disturbs_nothing():
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)).train()
    model.transformer.forward = None
    model.transformer.h[0].eval()

    def state():
        modes = [module.training for module in model.modules()]
        return type(model), model.forward, list(model.state_dict()), modes, model.config.to_dict()

    before, generator = state(), torch.get_rng_state()
    assert lk.hf.patch(model).fused
    assert state() == before and torch.equal(torch.get_rng_state(), generator)
    assert type(model.get_input_embeddings()) is torch.nn.Embedding
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_patching_leaves_big_bird_its_sparse_attention():
    config = transformers.BigBirdConfig(
        **SIZES, intermediate_size=16, block_size=2, num_random_blocks=1
    )
    original = transformers.BigBirdForCausalLM(config).eval()
    model, ids = copy.deepcopy(original), examples(2, length=32)["input_ids"]
    assert lk.hf.patch(model, logits="never").fused
    assert model.bert.attention_type == "block_sparse"
    torch.testing.assert_close(model(ids, labels=ids).loss, original(ids, labels=ids).loss)


def test_float32_weights_with_flash_attention_are_fused(monkeypatch):
    attentions = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS

    def half_only(module, query, key, value, *_, **keywords):
        """Stands in for the kernel, which needs a GPU."""
        assert torch.is_autocast_enabled("cpu"), "FlashAttention only supports fp16 and bf16"
        return attentions["sdpa"](module, query, key, value, None, **keywords)

    monkeypatch.setitem(attentions._global_mapping, "flash_attention_2", half_only)
    model, original, ids = tiny(), tiny(), examples(2)["input_ids"]
    model.config._attn_implementation = original.config._attn_implementation = "flash_attention_2"
    assert lk.hf.patch(model).fused
    with torch.autocast("cpu", torch.bfloat16):
        output, expected = model(ids, labels=ids), original(ids, labels=ids)
    assert output.logits is None and model.config._attn_implementation == "flash_attention_2"
    torch.testing.assert_close(output.loss, expected.loss)


def replicate(module):
    """As nn.DataParallel does for each GPU: a replica's weights are not Parameters."""
    replica = module._replicate_for_data_parallel()
    for name, child in module.named_children():
        setattr(replica, name, replicate(child))
    for name, weight in module._parameters.items():
        setattr(replica, name, None if weight is None else weight.clone())
    return replica


def test_replicas_are_fused_each_on_its_own_thread():
    model, original = patched(), tiny()
    together = threading.Barrier(2, timeout=60)

    def meet(*_):
        together.wait()

    model.model.register_forward_hook(meet)
    batch = examples(2)
    with ThreadPoolExecutor(2) as threads:
        with_labels = threads.submit(replicate(model), **batch)
        without = threads.submit(replicate(model), batch["input_ids"])
    output = with_labels.result()
    assert output.logits is None
    torch.testing.assert_close(without.result().logits, original(batch["input_ids"]).logits)
    ours = output.loss, torch.autograd.grad(output.loss, list(model.parameters()))
    torch.testing.assert_close(ours, loss_and_grads(original, batch), rtol=1e-4, atol=1e-5)


def test_an_interrupted_call_leaves_the_next_one_fused():
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    model = patched()
    for interrupted in (
        lambda: model.model.embed_tokens.register_forward_pre_hook(interrupt),
        lambda: mock.patch.object(torch.nn.functional, "pad", interrupt),  # It follows the head.
    ):
        with interrupted(), pytest.raises(KeyboardInterrupt):
            model(**examples(2))
        assert model(**examples(2)).logits is None
        assert not torch.overrides._get_current_function_mode_stack()
    assert type(model.lm_head(torch.zeros(3, 16))) is torch.Tensor


def test_unpatch_ends_an_interrupted_call():
    model = patched()
    interrupt = mock.patch.object(torch.nn.functional, "pad", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        model(**examples(2))
    lk.hf.unpatch(model)
    assert not torch.overrides._get_current_function_mode_stack()


class SelfDistilling(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **_):
        if labels is not None:
            with torch.no_grad():
                input_ids = self(input_ids).logits.argmax(-1)
        return super().forward(input_ids, labels=labels, use_cache=False)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_model_that_calls_itself_is_fused(compiled):
    original = SelfDistilling(tiny().config)
    model = copy.deepcopy(original)
    lk.hf.patch(model)
    run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    assert run(**examples(2)).logits is None
    assert_same_training(run, original, examples(2))


def rwkv():
    torch.manual_seed(0)
    config = transformers.RwkvConfig(vocab_size=97, hidden_size=16, num_hidden_layers=7)
    return transformers.RwkvForCausalLM(config)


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
    lk.hf.patch(model, logits="never", return_stats=True)
    lk.hf.unpatch(model)
    assert b"logitkit" not in pickle.dumps(model)


def test_follows_a_resized_vocabulary():
    model, batch = patched(), examples(2, vocabulary=120)
    model.resize_token_embeddings(120, mean_resizing=False)
    original = copy.deepcopy(model)
    lk.hf.unpatch(original)
    assert model(**batch).logits is None
    assert_same_training(model, original, batch)


def adapted(model, **more):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    options = {"target_modules": ["q_proj"], "init_lora_weights": False, **more}
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))


@pytest.mark.parametrize("saved", [None, ["lm_head", "embed_tokens"]])
def test_a_peft_model_is_fused(saved):
    model, original = (adapted(tiny(), modules_to_save=saved) for _ in range(2))
    for one in model, original:
        for weight in one.parameters():
            weight.data *= 1 + weight.requires_grad  # The saved copies now differ from the frozen.
    report = lk.hf.patch(model)
    assert report.fused and report.checks_input_ids and model(**examples(2)).logits is None
    assert_same_training(model, original, examples(2))
    with model.disable_adapter():
        output = model(**examples(2))
    assert output.logits is None
    torch.testing.assert_close(output.loss, tiny()(**examples(2)).loss)


def test_a_saved_head_that_peft_ties_again_is_fused():
    options = {"modules_to_save": ["lm_head", "embed_tokens"], "ensure_weight_tying": True}
    model, original = (adapted(tiny(tie_word_embeddings=True), **options) for _ in range(2))
    assert lk.hf.patch(model).fused and model(**examples(2)).logits is None
    assert_same_training(model, original, examples(2))


def test_the_model_within_a_patched_wrapper_can_be_patched_and_unpatched():
    model, batch = adapted(tiny()), examples(2)
    lk.hf.patch(model, z_loss=0.1)
    lk.hf.patch(model.get_base_model())
    assert model(**batch).logits is None and lk.hf.last_report(model).fused
    lk.hf.unpatch(model.get_base_model())
    torch.testing.assert_close(model(**batch).logits, adapted(tiny())(**batch).logits)


def test_an_adapter_on_the_head_takes_the_unfused_loss():
    model, original = (adapted(tiny(), target_modules=["lm_head"]) for _ in range(2))
    with one_warning(r"the head is a peft\..*Linear"):
        assert not lk.hf.patch(model).fused
        assert_same_training(model, original, examples(2))


def test_an_adapter_that_comes_after_the_patch_is_fused():
    model, original = (adapted(make(), modules_to_save=["lm_head"]) for make in (patched, tiny))
    assert model(**examples(2)).logits is None
    assert_same_training(model, original, examples(2))


class Wrapper(torch.nn.Module):
    """Like that of older releases of PEFT, it calls the model's forward past its hooks."""

    def __init__(self, model):
        super().__init__()
        self.model, self.get_output_embeddings = model, model.get_output_embeddings

    def forward(self, **keywords):
        return self.model.forward(**keywords)


def test_a_wrapper_that_passes_the_hooks_by_is_fused():
    model = Wrapper(tiny())
    assert lk.hf.patch(model).fused and model(**examples(2)).logits is None
    assert_same_training(model, tiny(), examples(2))


def test_a_patched_model_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        model = patched()
        model(**examples(2))
        weight = weakref.ref(model.lm_head.weight)
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_refuses_a_model_without_a_head_and_bad_options():
    with pytest.raises(lk.TypeError, match="LlamaModel, but must be a causal"):
        lk.hf.patch(tiny().model)
    with pytest.raises(lk.ValueError, match="logits is 'train'"):
        lk.hf.patch(tiny(), logits="train")
    for name, value in ("label_smoothing", 1.5), ("z_loss", -1), ("logits_dtype", torch.int8):
        with pytest.raises(lk.Error, match=rf"hf\.patch: {name} is {value}"):
            lk.hf.patch(tiny(), **{name: value})
    with pytest.raises(lk.ValueError, match="model is not patched"):
        lk.hf.last_report(tiny())
    with pytest.raises(lk.ValueError, match="return_stats=True"):
        lk.hf.last_stats(patched())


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


@pytest.mark.parametrize(("afterwards", "loss_type"), [(False, "nll"), (True, "dft")])
def test_sft_trainer_keeps_its_own_head_and_loss(afterwards, loss_type, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.models.WordLevel({str(i): i for i in range(97)}, unk_token="3")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", bos_token="1", eos_token="2"
    )
    ids = [row["labels"][row["labels"] >= 0].tolist() for row in rows_of(examples(4))]
    arguments = settings(tmp_path, max_steps=2, learning_rate=3e-2, bf16=False)

    def trainer_of(model):
        return trl.SFTTrainer(
            model,
            trl.SFTConfig(**arguments, loss_type=loss_type, router_aux_loss_coef=0.5),
            train_dataset=datasets.Dataset.from_dict({"input_ids": ids}),
            processing_class=tokenizer,
        )

    def losses(trainer):
        trainer.train()
        return logged(trainer, "loss")

    with one_warning(r"TRL computes its own head.*lk\.trl\.patch\(\)"):
        trainer = trainer_of(tiny("mixtral") if afterwards else patched("mixtral"))
        if afterwards:
            assert not lk.hf.patch(trainer.model).fused
        ours = losses(trainer)
    assert len(ours) == 2 and ours == losses(trainer_of(tiny("mixtral")))


@pytest.mark.model
def test_the_example_trains_distilgpt2_alike_both_ways(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("The logits are the largest tensor of a training step. " * 4)
    command = [sys.executable, ROOT / "examples/finetune.py", text, "--steps=2", "--length=16"]
    output = subprocess.run([*command, "--batch=2"], capture_output=True, text=True, check=True)
    rows = re.findall(r"^(?:unpatched|patched) +(\S+) +(\S+) +\S+ +\d+$", output.stdout, re.M)
    unpatched, fused = ([float(loss) for loss in row] for row in rows)
    assert fused == pytest.approx(unpatched, abs=2e-4) and fused[1] < fused[0]
