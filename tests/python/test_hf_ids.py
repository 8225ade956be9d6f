"""The ids that a patched transformers model looks up."""

import pytest
import torch

import logitkit as lk
from tiny_models import (
    NO_OTHER_WARNING,
    assert_same_training,
    batch_on,
    examples,
    patched,
    tiny,
)

pytestmark = NO_OTHER_WARNING


def test_bad_ids_are_named_as_the_caller_knows_them(device):
    model, batch = patched(device=device), batch_on(device)
    for name, words in ("input_ids", "resize_token_embeddings"), ("labels", "97 classes"):
        bad = {**batch, name: batch[name].clone()}
        bad[name][1, 2] = 97
        with pytest.raises(lk.IndexError, match=rf"{name}\[1, 2\] is 97.*{words}") as caught:
            model(**bad)
        assert (caught.value.argument, caught.value.position) == (name, (1, 2))
        assert model.lm_head(torch.zeros(3, 16, device=device)).shape == (3, 97)
    assert_same_training(model, tiny(device=device), batch)


@pytest.mark.parametrize("kind", ["t5", "bart", "whisper"])
def test_a_bad_id_of_a_decoder_is_named_as_the_caller_gave_it(kind, device):
    model, batch = patched(kind, device), batch_on(device, kind)
    bad = batch["labels"].clamp(min=0)
    bad[1, 2] = 97
    for name in "labels", "decoder_input_ids":
        with pytest.raises(lk.IndexError, match=rf": {name}\[1, 2\] is 97"):
            model(**{**batch, name: bad})


def test_a_bad_shifted_label_is_named_so():
    batch = examples(2)
    shifted = batch["labels"].clone()
    shifted[1, 2] = 97
    with pytest.raises(lk.IndexError, match=r"shift_labels\[1, 2\] is 97"):
        patched()(**batch, shift_labels=shifted)


def test_bad_ids_are_named_under_a_learned_prompt_and_trainable_tokens():
    peft = pytest.importorskip("peft")
    for config in (
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[3, 4]),
    ):
        model, original = (peft.get_peft_model(tiny(), config) for _ in range(2))
        assert lk.hf.patch(model).checks_input_ids
        assert_same_training(model, original, examples(2))
        for name in "input_ids", "labels":
            batch = examples(2)
            batch[name][1, 2] = 97
            with pytest.raises(lk.IndexError, match=rf": {name}\[1, 2\] is 97"):
                model(**batch)


def test_a_parametrized_table_is_reported_as_not_checked():
    model = tiny()
    torch.nn.utils.parametrizations.weight_norm(model.get_input_embeddings())
    assert not lk.hf.patch(model).checks_input_ids


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("gpt2", r"is 32, outside the 32 rows of transformer\.wpe"),
        ("opt", r"is 34, outside the 34 rows of model\.decoder\.embed_positions"),
        ("bart", r"is 34, outside the 34 rows of model\.encoder\.embed_positions"),
        ("whisper", r"is 32, outside the 32 rows of model\.decoder\.embed_positions"),
    ],
)
def test_a_sequence_too_long_names_the_table_of_positions(kind, words, device):
    ids = examples(1, length=33)["input_ids"].to(device)
    inputs = {"input_ids": ids}
    if kind == "whisper":
        inputs = {"input_features": torch.zeros(1, 4, 12, device=device), "decoder_input_ids": ids}
    with pytest.raises(lk.IndexError, match=f"position_ids.*{words}"):
        patched(kind, device)(**inputs)
    assert not torch.overrides._get_current_function_mode_stack()


def test_a_bad_token_type_names_its_table(device):
    batch = batch_on(device)
    with pytest.raises(lk.IndexError, match=r"token_type_ids\[0, 0\] is 2.*token_type_embeddings"):
        patched("bert", device)(**batch, token_type_ids=2 * batch["attention_mask"])


@pytest.mark.parametrize("kind", ["gpt2", "gemma2"])
def test_a_deferred_bad_id_gives_nan_and_raises_at_the_check(kind, device):
    model, original, batch = patched(kind, device), tiny(kind, device), batch_on(device)
    with lk.deferred_checks():
        assert_same_training(model, original, batch)
        lk.check()
        batch["input_ids"][1, 0] = 97
        loss = model(**batch).loss
        loss.backward()
    with pytest.raises(lk.IndexError, match=r"\[1, 0\] is 97"):
        lk.check()
    assert loss.isnan()


@pytest.mark.parametrize("afterwards", [False, True])
def test_hooks_on_the_table_fire_and_the_ids_they_return_are_checked(afterwards):
    def add_hooks(model):
        table = model.get_input_embeddings()
        table.register_forward_pre_hook(lambda _, args: args[0].where(args[0] != 500, 7))
        table.register_forward_hook(lambda _, __, rows: 2 * rows)

    model, original, batch = patched() if afterwards else tiny(), tiny(), examples(2)
    add_hooks(model)
    add_hooks(original)
    if not afterwards:
        lk.hf.patch(model)
    batch["input_ids"][0, 1] = 500
    assert model(**batch).logits is None
    assert_same_training(model, original, batch)
    with pytest.raises(lk.IndexError, match="is 501"):
        model(batch["input_ids"] + 1 * (batch["input_ids"] == 500))


def test_a_table_with_a_forward_of_its_own_may_take_any_ids():
    class Hashed(torch.nn.Embedding):
        def forward(self, ids):
            return super().forward(ids % self.num_embeddings)

    model, original, batch = tiny(), tiny(), examples(2)
    for one in model, original:
        one.set_input_embeddings(Hashed.from_pretrained(one.get_input_embeddings().weight))
    assert lk.hf.patch(model).checks_input_ids
    assert_same_training(model, original, {**batch, "input_ids": batch["input_ids"] + 1000})


@pytest.mark.parametrize("afterwards", [False, True])
def test_a_table_under_tensor_parallelism_runs_as_without_the_patch(lone_rank, afterwards):
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

    model = patched() if afterwards else tiny()
    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    parallelize_module(model.model.embed_tokens, mesh, RowwiseParallel(input_layouts=Replicate()))
    if not afterwards:
        assert not lk.hf.patch(model).checks_input_ids
    torch.testing.assert_close(model(**examples(2)).loss, tiny()(**examples(2)).loss)
