"""lk.hf.score against the log-softmax of the model's own logits."""

import pickle
from unittest import mock

import pytest
import torch

import logitkit as lk
from tiny_models import Shapes, batch_on, examples, patched, tiny

pytestmark = pytest.mark.filterwarnings("error:hf.")


def expected_scores(model, batch, is_causal=True):
    with torch.no_grad():
        logits, labels = model.eval()(**batch).logits, batch["labels"].clone()
    logits = logits[:, -labels.shape[1] :]
    if is_causal:
        logits, labels[:, 0] = logits.roll(1, 1), -100
    logprobs = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return logprobs * (labels >= 0), logits.argmax(-1) == labels


def score(model, batch):
    return lk.hf.score(model, **{"input_ids": None, **batch})


@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "cohere", "bert", "t5", "bart", "whisper"])
def test_scores_are_those_of_the_logits_which_never_exist(kind, device):
    model, batch = tiny(kind, device), batch_on(device, kind)
    is_causal = kind in ("gpt2", "gemma2", "cohere")
    for place in range(1, 3):  # These labels become the greedy ones.
        logits = model(**batch).logits
        batch["labels"][0, place] = logits[0, place - is_causal].argmax()
    with Shapes() as shapes:
        scores = score(model, batch)
    torch.testing.assert_close(tuple(scores), expected_scores(model, batch, is_causal))
    assert scores.is_greedy[0, 1:3].all() and (2, 12, 97) not in shapes.seen


def test_an_unpatched_model_is_left_as_it_was_even_after_a_bad_label():
    model, batch = tiny(attention_dropout=0.5), examples(2)
    model.model.norm.eval()
    modes = [module.training for module in model.modules()]
    scores = score(model, batch)
    with pytest.raises(lk.IndexError, match=r"hf\.score: labels\[0, 0\] is 97"):
        lk.hf.score(model, batch["input_ids"], torch.full((2, 12), 97))
    assert [module.training for module in model.modules()] == modes
    assert b"logitkit" not in pickle.dumps(model) and not scores.logprobs.requires_grad
    torch.testing.assert_close(tuple(scores), expected_scores(model, batch))


def test_a_module_that_changes_with_its_mode_is_changed_back():
    class Merging(torch.nn.Module):
        """Like loralib's layers, which merge their adapter for eval mode."""

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    model = tiny()
    model.model.adapter = Merging()
    score(model, examples(2))
    assert not model.model.adapter.is_merged


@pytest.mark.parametrize("make", [tiny, patched])
def test_an_interrupt_leaves_no_mode_behind(make):
    interrupt = mock.patch.object(torch.nn.functional, "pad", side_effect=KeyboardInterrupt)
    with interrupt, pytest.raises(KeyboardInterrupt):
        score(make(), examples(2))
    assert not torch.overrides._get_current_function_mode_stack()


def test_a_patch_neither_changes_the_scores_nor_is_changed():
    model, batch = patched(label_smoothing=0.2, return_stats=True), examples(2)
    loss, stats = model(**batch).loss, lk.hf.last_stats(model)
    scores = score(torch.compile(model, backend="eager"), batch)
    torch.testing.assert_close(tuple(scores), expected_scores(tiny(), batch))
    assert lk.hf.last_stats(model) is stats and model(**batch).loss == loss


def test_a_head_that_cannot_be_fused_is_scored_from_its_logits():
    model, batch = tiny(), examples(2)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.flip(-1))
    with pytest.warns(UserWarning, match=r"hf\.score: .*the head has hooks"):
        scores = score(model, batch)
    torch.testing.assert_close(tuple(scores), expected_scores(model, batch))


def test_a_learned_prompt_is_not_scored():
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, batch = peft.get_peft_model(tiny(), config), examples(2)
    batch["labels"][:, 0] = -100
    torch.testing.assert_close(tuple(score(model, batch)), expected_scores(model, batch))


def test_refuses_bad_labels_and_a_loss_that_is_no_cross_entropy():
    model, ids = tiny(), examples(2)["input_ids"]
    with pytest.raises(lk.TypeError, match="labels is of type list"):
        lk.hf.score(model, ids, ids.tolist())
    with pytest.raises(lk.ValueError, match=r"labels has the shape \(12,\)"):
        lk.hf.score(model, ids, ids[0])
    with pytest.raises(lk.TypeError, match="input_ids is of type list"):
        lk.hf.score(model, ids.tolist(), ids)
    with pytest.raises(lk.ValueError, match=r"input_ids has the shape \(2, 12\).* 4 rows"):
        lk.hf.score(model, ids, ids.view(4, 6))
    model.loss_function = lambda logits, **_: logits.mean()
    with pytest.raises(lk.ValueError, match="cannot be scored"), pytest.warns(match="for mean"):
        lk.hf.score(model, ids, ids)
