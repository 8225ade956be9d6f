"""Where fusing could change the result, a patched model computes its logits, and warns once."""

import copy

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
    transformers,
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


def test_a_sharded_head_takes_the_unfused_loss(lone_rank):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(tiny(), mesh=torch.distributed.init_device_mesh("cpu", (1,)))
    with one_warning("sharded"):
        assert "sharded" in lk.hf.patch(model).reason
    torch.testing.assert_close(model(**examples(2)).loss, tiny()(**examples(2)).loss)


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

    for call, reason in (with_z_loss, "own loss"), (with_global_hook, "hooks"), (as_tuple, "tuple"):
        with one_warning(reason):
            torch.testing.assert_close(call(patched(device=device)), call(tiny(device=device)))


class Custom(transformers.LlamaForCausalLM):
    """Its `finish` makes the loss from the hidden states, in training mode only."""

    def forward(self, input_ids, labels, **_):
        hidden = self.model(input_ids).last_hidden_state
        finish = self.finish if self.training else plain
        loss = finish(self, hidden, lambda logits: self.loss_function(logits, labels, 97))
        return transformers.modeling_outputs.CausalLMOutput(loss)


def plain(model, hidden, loss):
    return loss(model.lm_head(hidden))


def twice(model, hidden, loss):
    return loss(model.lm_head(hidden)) + 0.1 * loss(model.lm_head(hidden.flip(1)) / 2)


def capped(model, hidden, loss):
    return loss((2 * torch.tanh(model.lm_head(hidden) / 8)).float().to(hidden.device).contiguous())


def scaled_in_place(model, hidden, loss):
    logits = same = model.lm_head(hidden)
    logits *= logits.ndim
    logits /= 8
    return loss(same)


def clamped(model, hidden, loss):
    return loss(model.lm_head(hidden).clamp(max=2))


def negated(model, hidden, loss):
    return loss(model.lm_head(hidden) * -1)


def capped_twice(model, hidden, loss):
    return loss((3 * model.lm_head(hidden).tanh()).tanh())


def learned_scale(model, hidden, loss):
    return loss(model.lm_head(hidden) * model.model.norm.weight[0])


def learned_scale_in_place(model, hidden, loss):
    logits = model.lm_head(hidden)
    logits /= 1 + model.model.norm.weight[0]
    return loss(logits)


def masked_in_place(model, hidden, loss):
    logits = model.lm_head(hidden)
    logits[..., 50] = -10
    return loss(logits)


def z_loss(model, hidden, loss):
    logits = model.lm_head(hidden)
    return loss(logits) + 0.1 * logits.logsumexp(-1).square().mean()


def first_used_without_grad(model, hidden, loss):
    logits = model.lm_head(hidden)
    with torch.no_grad():
        spread = (logits / 2).std()
    return spread * loss(logits)


def checkpointed(model, hidden, loss):
    return loss(torch.utils.checkpoint.checkpoint(model.lm_head, hidden, use_reentrant=True))


def checkpointed_with_the_loss(model, hidden, loss):
    return torch.utils.checkpoint.checkpoint(plain, model, hidden, loss, use_reentrant=False)


def past_the_head(model, hidden, loss):
    return loss(hidden @ model.lm_head.weight.T)


def custom(finish, patch_afterwards):
    """A model and its original, whose `finish` is set before or after the patch."""
    original = Custom(tiny().config)
    original.finish = plain
    model = copy.deepcopy(original)
    if not patch_afterwards:
        assert lk.hf.patch(model).fused
    model.finish = original.finish = finish
    return model, original


def assert_same_backward(model, original):
    def results(one):
        loss = one(**examples(2)).loss
        loss.backward()  # Reentrant checkpoints refuse torch.autograd.grad.
        return loss, [weight.grad for weight in one.parameters()]

    torch.testing.assert_close(results(model), results(original), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("patch_afterwards", [False, True])
@pytest.mark.parametrize("finish", [twice, capped, scaled_in_place])
def test_scaled_capped_and_repeated_heads_are_fused(finish, patch_afterwards):
    model, original = custom(finish, patch_afterwards)
    if patch_afterwards:
        assert lk.hf.patch(model).fused
    assert_same_backward(model, original)


@pytest.mark.parametrize("patch_afterwards", [False, True])
@pytest.mark.parametrize(
    ("finish", "reason"),
    [
        (clamped, "more to its logits"),
        (negated, "more to its logits"),
        (capped_twice, "more to its logits"),
        (learned_scale, "more to its logits"),
        (learned_scale_in_place, "more to its logits"),
        (masked_in_place, "more to its logits"),
        (first_used_without_grad, "more to its logits"),
        (z_loss, "outside its loss_function"),
        (checkpointed, "gradients on or off"),
        (checkpointed_with_the_loss, "checkpoints its head"),
        (past_the_head, "does not hand its head's output"),
    ],
)
def test_any_other_use_of_the_logits_gets_real_ones(finish, reason, patch_afterwards):
    model, original = custom(finish, patch_afterwards)
    with one_warning(reason):
        if patch_afterwards:
            lk.hf.patch(model)
        assert_same_backward(model, original)
        assert_same_backward(model, original)


@pytest.mark.parametrize("finish", [masked_in_place, z_loss])
def test_the_compiler_gets_real_logits_too(finish):
    torch.compiler.reset()
    model, original = custom(finish, patch_afterwards=False)
    with one_warning("logits"):
        assert_same_backward(torch.compile(model, fullgraph=True, backend="eager"), original)


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square().mean()

    @staticmethod
    def backward(ctx, upstream):
        (logits,) = ctx.saved_tensors
        return 2 * upstream * logits / logits.numel()


def squared(model, hidden, loss):
    logits = model.lm_head(hidden)
    return loss(logits) + Square.apply(logits)


def reentrant_loss(model, hidden, loss):
    return torch.utils.checkpoint.checkpoint(loss, model.lm_head(hidden), use_reentrant=True)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize(
    ("finish", "reason"),
    [(squared, "outside its loss_function"), (reentrant_loss, "more to its logits")],
)
def test_an_autograd_function_never_loses_its_gradient(finish, reason):
    model, original = custom(finish, patch_afterwards=False)
    with pytest.raises(RuntimeError, match=r"hands its logits to an autograd\.Function"):
        model(**examples(2))
    with one_warning(reason):
        lk.hf.patch(model)
    assert_same_backward(model, original)


def test_stored_logits_never_come_from_later_weights():
    def finish(model, hidden, loss):
        model.stored = model.lm_head(hidden)
        return loss(model.stored)

    model, original = custom(finish, patch_afterwards=False)
    model(**examples(2))
    with pytest.raises(RuntimeError, match="keeps its logits beyond the call"):
        model.stored.std()
    with one_warning("stores its logits"):
        lk.hf.patch(model)
    assert_same_backward(model, original)
    model.lm_head.weight.data.zero_()
    torch.testing.assert_close(model.stored, original.stored)


class Wrapping(transformers.LlamaForCausalLM):
    """Its `pack` makes the output from the loss and the logits."""

    def forward(self, input_ids, labels, **_):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        return self.pack(self.loss_function(logits, labels, 97), logits)


def test_logits_within_another_object_are_real():
    model = Wrapping(tiny().config)
    model.pack = lambda loss, logits: {"loss": loss, "more": {"logits": logits}}
    expected = model(**examples(2))
    with one_warning("within another object"):
        lk.hf.patch(model)
    torch.testing.assert_close(model(**examples(2)), expected)


def test_a_fused_output_keeps_its_type_and_its_attributes():
    def noted(loss, logits):
        output = transformers.modeling_outputs.CausalLMOutput(loss, logits)
        output.note = 3
        return output

    model = Wrapping(tiny().config)
    model.pack = lambda loss, logits: {"loss": loss, "logits": logits}
    assert lk.hf.patch(model).fused and model(**examples(2)).keys() == {"loss"}
    model.pack = noted
    output = model(**examples(2))
    assert output.logits is None and output.note == 3


def test_a_model_that_asks_for_the_type_of_its_logits_gets_real_ones():
    def finish(model, hidden, loss):
        logits = model.lm_head(hidden)
        return loss(logits / 2 if model.lm_head.training and torch.is_tensor(logits) else logits)

    model, original = custom(finish, patch_afterwards=True)
    with one_warning("to be a tensor"):
        lk.hf.patch(model)
    assert_same_backward(model, original)


def halved_if_a_tensor(loss, logits):
    return loss / 2 if isinstance(logits, torch.Tensor) else loss


def test_a_test_of_the_type_that_first_runs_at_a_later_step_is_found():
    class Late(type(tiny())):
        step = 0

        def forward(self, input_ids, labels, **_):
            logits = self.lm_head(self.model(input_ids).last_hidden_state)
            loss = self.loss_function(logits, labels, self.config.vocab_size)
            return {"loss": halved_if_a_tensor(loss, logits) if self.step > 1 else loss}

    model = Late(tiny().config)
    model.step = 2
    expected = model(**examples(2))["loss"].item()
    model.step = 0
    with one_warning("halved_if_a_tensor tests for tensors"):
        assert not lk.hf.patch(model).fused
    model.step = 2
    assert model(**examples(2))["loss"].item() == pytest.approx(expected)


def test_follows_a_cap_that_is_changed_after_the_patch():
    model, original = patched("gemma2"), tiny("gemma2")
    model.config.final_logit_softcapping = original.config.final_logit_softcapping = 0.7
    assert model(**examples(2)).logits is None
    assert_same_training(model, original, examples(2))
