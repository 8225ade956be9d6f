"""TRL's own trainers, with and without lk.trl.patch()."""

import math
import re
import subprocess
import sys
import warnings

import pytest
import torch

import logitkit as lk
from manual import ROOT
from tiny_models import SIZES, tiny, transformers

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
tokenizers = pytest.importorskip("tokenizers")

pytestmark = pytest.mark.filterwarnings("error:logitkit.trl")

WORDS = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, SIZES["vocab_size"]))]


@pytest.fixture(autouse=True)
def unpatched_afterwards():
    yield
    lk.trl.unpatch()


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def texts(seed):
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(3, len(WORDS), (8, 5), generator=generator)
    return ["".join(f" {WORDS[i]}" for i in row[: 2 + n % 4]) for n, row in enumerate(rows)]


def reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


PROMPTS = {"prompt": texts(0)}
ONLINE = {"num_generations": 2, "max_completion_length": 5, "beta": 0.1, "temperature": 0.8}
# For each trainer, its data and its settings.
TRAINERS = {
    "SFT": ({**PROMPTS, "completion": texts(1)}, {}),
    "DPO": ({**PROMPTS, "chosen": texts(1), "rejected": texts(2)}, {"use_weighting": True}),
    "KTO": ({**PROMPTS, "completion": texts(1), "label": [True, False] * 4}, {}),
    "GRPO": (PROMPTS, ONLINE),
    "RLOO": (PROMPTS, ONLINE),
    "Distillation": (PROMPTS, {"max_completion_length": 5, "beta": 0.5, "temperature": 0.8}),
}


def trainer_of(name, folder, kind="llama", lora=False, **settings):
    data, usual = TRAINERS[name]
    model = tiny(kind)
    if data is PROMPTS:  # transformers cannot generate while it returns the router's logits.
        model.config.output_router_logits = False
    model.save_pretrained(folder)  # A trainer loads its reference model from there too.
    config = getattr(trl, f"{name}Config")(
        str(folder),
        max_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        # Adam would turn the rounding error of a gradient near 0 into a whole step.
        optim="sgd",
        learning_rate=0.05,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        **{"bf16": False, **usual, **settings},
    )
    more = {"reward_funcs": reward} if usual is ONLINE else {}
    if name == "Distillation":
        more["teacher_model"] = transformers.AutoModelForCausalLM.from_pretrained(folder)
        more["teacher_model"].lm_head.weight.data += torch.randn(len(WORDS), SIZES["hidden_size"])
    if lora:
        more["peft_config"] = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])
    trainer = getattr(trl, f"{name}Trainer")(
        transformers.AutoModelForCausalLM.from_pretrained(folder),
        args=config,
        train_dataset=datasets.Dataset.from_dict(data),
        processing_class=tokenizer(),
        **more,
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def logs_and_weights(trainer):
    trainer.train()
    logs = [
        {
            key: float(value)
            for key, value in entry.items()
            if "time" not in key and "second" not in key
        }
        for entry in trainer.state.log_history[:-1]
    ]
    return logs, trainer.model.state_dict()


def assert_same_training(monkeypatch, *arguments, rtol=1e-4, **settings):
    expected = logs_and_weights(trainer_of(*arguments, **settings))
    assert lk.trl.patch()
    for hook in lk.trl._installed:
        monkeypatch.setattr(hook.original, "forward", None)  # TRL's own must not run.
    actual = logs_and_weights(trainer_of(*arguments, **settings))
    assert len(actual[0]) == 2 and actual[0][-1]["grad_norm"] > 0
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=rtol / 5)


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.parametrize(
    ("kind", "lora"), [("llama", False), ("llama", True), ("gemma2", False), ("mixtral", False)]
)
def test_a_trainer_logs_the_same_and_reaches_the_same_weights(
    name, kind, lora, tmp_path, monkeypatch
):
    assert_same_training(monkeypatch, name, tmp_path, kind, lora)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SFT", {"loss_type": "dft"}),
        ("SFT", {"kind": "cohere"}),
        ("SFT", {"bf16": True, "rtol": 1e-2}),
        ("Distillation", {"beta": 0.0}),
        ("Distillation", {"beta": 1.0, "kind": "granite"}),
    ],
)
def test_other_losses_scales_and_autocast(name, settings, tmp_path, monkeypatch):
    assert_same_training(monkeypatch, name, tmp_path, **settings)


def test_a_label_outside_the_head_raises(tmp_path):
    model = trainer_of("SFT", tmp_path).model
    assert lk.trl.patch()
    ids = torch.tensor([[3, 4, 5]])
    with pytest.raises(lk.IndexError, match=r"is 97, outside the vocabulary \[0, 97\)"):
        model(input_ids=ids, labels=torch.tensor([[3, 97, 5]]), fused_lm_head=True)


def test_unpatch_restores_trl_and_patching_draws_no_random_numbers():
    original, state = trl.trainer.utils._ChunkedLogProbFunction, torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert lk.trl.patch() and lk.trl.patch()
    assert trl.trainer.utils._ChunkedLogProbFunction is not original
    assert torch.equal(state, torch.get_rng_state())
    lk.trl.unpatch()
    assert trl.trainer.utils._ChunkedLogProbFunction is original


def test_trl_computes_a_token_outside_its_support():
    arguments = torch.randn(1, 4), torch.randn(9, 4), None, torch.tensor([3]), 1.0, 4, None, 1.0, ()
    support = torch.tensor([[1, 2, -1]])
    expected = trl.trainer.utils._ChunkedLogProbFunction.apply(*arguments, support, None)
    lk.trl.patch()
    with pytest.warns(UserWarning, match="TRL computes this head.*outside its support"):
        actual = trl.trainer.utils._ChunkedLogProbFunction.apply(*arguments, support, None)
    assert torch.equal(actual[0], expected[0])


def test_distillation_under_autocast_keeps_trls_float32_bias():
    hidden, weight, bias = torch.ones(1, 4), torch.zeros(2, 4), torch.tensor([10, 10.03])
    arguments = hidden, weight, bias, hidden, weight, bias.flip(0), 0.0
    module = trl.trainer.distillation_trainer
    with torch.autocast("cpu"):
        expected = module.ChunkedDivergenceFunction.apply(*arguments)
        lk.trl.patch()
        with pytest.warns(UserWarning, match="TRL computes this head.*bias would be rounded"):
            actual = module.ChunkedDivergenceFunction.apply(*arguments)
    assert actual[0] == expected[0] > 0


@pytest.mark.parametrize("change", ["is missing", "has other parameters", "gives other results"])
def test_another_trl_is_left_as_it_is(change, monkeypatch):
    module = trl.trainer.distillation_trainer
    function = module.ChunkedDivergenceFunction
    if change == "is missing":
        monkeypatch.delattr(module, "ChunkedDivergenceFunction")
    elif change == "has other parameters":
        monkeypatch.setattr(function, "forward", lambda ctx, student, teacher: None)
    else:
        apply = function.apply
        monkeypatch.setattr(function, "apply", lambda *a: apply(*a[:6], 1 - a[6], *a[7:]))
    logprobs = trl.trainer.utils._ChunkedLogProbFunction
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert not lk.trl.patch()
    (message,) = [str(one.message) for one in caught]
    assert "it knows TRL 1.20" in message and change in message
    assert trl.trainer.utils._ChunkedLogProbFunction is logprobs


@pytest.mark.model
def test_the_example_distils_gpt2_with_the_same_losses(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("The logits are the largest tensor of a training step.")
    flags = "--steps=2", "--batch=2", "--length=4"
    command = [sys.executable, ROOT / "examples/distill.py", text, *flags]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = re.findall(r"^(?:unpatched|patched) +(\S+) +(\S+) +\S+ +\d+$", output, re.M)
    unpatched, patched = ([float(loss) for loss in row] for row in rows)
    assert patched == pytest.approx(unpatched, abs=1e-4) and 0 < patched[0] < math.log(2)
