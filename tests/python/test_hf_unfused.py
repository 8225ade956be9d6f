"""Where fusing could change the result, a patched model computes its logits, and warns once."""

import pytest
import torch

import logitkit as lk
from tiny_models import (
    NO_OTHER_WARNING,
    assert_same_training,
    batch_on,
    examples,
    one_warning,
    patched,
    tiny,
)

pytestmark = NO_OTHER_WARNING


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
    with one_warning(reason):
        if not afterwards:
            report = lk.hf.patch(model)
            assert not report.fused and reason in report.reason and reason in str(report)
        assert model(**examples(2)).logits is not None
        assert_same_training(model, original, examples(2))


@pytest.mark.parametrize("afterwards", [False, True])
@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_a_hook_on_the_head_sees_every_token(kind, afterwards):
    def watch(model):
        seen = []
        getattr(model.lm_head, f"register_{kind}_hook")(lambda _, *values: seen.append(values))
        return seen

    model, original = patched() if afterwards else tiny(), tiny()
    ours, theirs = watch(model), watch(original)
    with one_warning("the head has hooks"):
        if not afterwards:
            lk.hf.patch(model)
        assert_same_training(model, original, examples(2))
    lk.hf.unpatch(model)
    assert_same_training(model, original, examples(2))
    assert len(ours) == 2
    torch.testing.assert_close(ours, theirs)


def test_what_is_added_after_the_patch_sees_real_logits(device):
    batch = batch_on(device)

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

    for call, reason in (
        (with_z_loss, "for square"),
        (with_global_hook, "hooks"),
        (as_tuple, "tuple"),
    ):
        with one_warning(reason):
            torch.testing.assert_close(call(patched(device=device)), call(tiny(device=device)))


def test_follows_a_cap_that_is_changed_after_the_patch():
    model, original = patched("gemma2"), tiny("gemma2")
    model.config.final_logit_softcapping = original.config.final_logit_softcapping = 0.7
    assert model(**examples(2)).logits is None
    assert_same_training(model, original, examples(2))


def test_a_hook_on_a_module_that_holds_the_head_sees_real_logits():
    model, original = patched("bert"), tiny("bert")
    for one in model, original:
        one.cls.register_forward_hook(lambda _, __, logits: logits.flip(-1))
    with one_warning("BertOnlyMLMHead that holds the head has hooks"):
        assert_same_training(model, original, examples(2))
    assert "has hooks" in lk.hf.last_report(model).reason


def test_options_that_cannot_reach_the_loss_are_reported():
    model = tiny()
    lk.hf.patch(model, logits="always", z_loss=0.1)
    model.loss_function = lambda logits, **_: logits.mean()
    with one_warning("z_loss had no effect"):
        model(**examples(2))
