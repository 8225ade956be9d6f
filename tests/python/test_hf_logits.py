"""Whatever a model does with its logits, its loss and gradients are those without the patch."""

import contextlib
import copy
import gc
import pickle

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import logitkit as lk
from tiny_models import NO_OTHER_WARNING, examples, one_warning, tiny, transformers

pytestmark = NO_OTHER_WARNING


class Custom(transformers.LlamaForCausalLM):
    """In training mode its `finish` makes the loss. It skips the layers, to compile quickly."""

    def forward(self, input_ids, labels, **_):
        hidden = self.model.norm(self.model.embed_tokens(input_ids))
        finish = self.finish if self.training else plain
        loss = finish(self, hidden, Loss(labels))
        return loss if isinstance(loss, dict) else {"loss": loss}


class Loss:
    def __init__(self, labels):
        self.labels = labels

    def __call__(self, logits):
        return transformers.loss.loss_utils.ForCausalLMLoss(logits, self.labels, logits.shape[-1])


# What a model may do, and why it is then not fused.
CASES = {}


def case(reason=None):
    def register(finish):
        CASES[finish] = reason
        return finish

    return register


@case()
def plain(model, hidden, loss):
    return loss(model.lm_head(hidden))


@case()
def twice(model, hidden, loss):
    return loss(model.lm_head(hidden)) + 0.1 * loss(model.lm_head(hidden.flip(1)) / 2)


@case()
def capped(model, hidden, loss):
    return loss((2 * torch.tanh(model.lm_head(hidden) / 8)).float().to(hidden.device).contiguous())


@case()
def scaled_in_place(model, hidden, loss):
    logits = same = model.lm_head(hidden)
    logits *= logits.ndim
    logits /= 8
    return loss(same)


@case()
def biased(model, hidden, loss):
    return loss((model.lm_head(hidden) + model.model.embed_tokens.weight[:, 0]) * 0.5)


@case()
def shifted_by_hand(model, hidden, loss):
    logits, labels = model.lm_head(hidden)[..., :-1, :].contiguous(), loss.labels[:, 1:]
    criterion = torch.nn.CrossEntropyLoss(torch.linspace(1, 2, 97), label_smoothing=0.1)
    return criterion(logits.flatten(0, 1), labels.flatten())


@case()
def without_padding_classes(model, hidden, loss):
    logits, labels = model.lm_head(hidden)[..., :90][0], loss.labels[0].clamp(max=89)
    return functional.cross_entropy(logits, labels, reduction="none").square().sum()


@case()
def asked_for_its_type(model, hidden, loss):
    logits = model.lm_head(hidden)
    return loss(logits / 2 if isinstance(logits, torch.Tensor) and logits.requires_grad else logits)


@case()
def with_a_table_in_a_checkpoint(model, hidden, loss):
    rows = checkpoint(model.model.embed_tokens, loss.labels.clamp(min=0), use_reentrant=False)
    return loss(model.lm_head(hidden + rows))


@case("for clamp")
def clamped(model, hidden, loss):
    return loss(model.lm_head(hidden).clamp(max=2))


@case("mul")
def negated(model, hidden, loss):
    return loss(model.lm_head(hidden) * -1)


@case("for tanh")
def capped_twice(model, hidden, loss):
    return loss((3 * model.lm_head(hidden).tanh()).tanh())


@case("add")
def biased_after_a_scale(model, hidden, loss):
    return loss(model.lm_head(hidden) * 0.5 + model.model.embed_tokens.weight[:, 0])


@case("div")
def learned_scale_in_place(model, hidden, loss):
    logits = model.lm_head(hidden)
    logits /= 1 + model.model.norm.weight[0]
    return loss(logits)


@case("setitem")
def masked_in_place(model, hidden, loss):
    logits = model.lm_head(hidden)
    logits[..., 50] = -10
    return loss(logits)


@case("add")
def added_to_in_place(model, hidden, loss):
    logits = model.lm_head(hidden)
    logits += torch.arange(97.0) / 9
    return loss(logits)


@case("mul")
def scaled_through_a_view(model, hidden, loss):
    logits = model.lm_head(hidden)
    earlier, view = logits / 2, logits[0]
    view *= 3
    return loss(logits) + 0.1 * loss(earlier)


@case("needs its logits")
def changed_through_data(model, hidden, loss):
    logits = model.lm_head(hidden)
    logits.data.mul_(0.5)
    return loss(logits)


@case("needs its logits")
def changed_in_a_list(model, hidden, loss):
    logits = model.lm_head(hidden)
    torch._foreach_mul_([logits], 0.5)
    return loss(logits)


@case("needs its logits")
def with_a_hook_on_the_gradient(model, hidden, loss):
    logits = model.lm_head(hidden)
    logits.register_hook(lambda grad: 2 * grad)
    return loss(logits)


@case("for logsumexp")
def z_loss(model, hidden, loss):
    logits = model.lm_head(hidden)
    return loss(logits) + 0.1 * logits.logsumexp(-1).square().mean()


@case("needs its logits")
def first_used_without_grad(model, hidden, loss):
    logits = model.lm_head(hidden)
    with torch.no_grad():
        spread = (logits / 2).std()
    return spread * loss(logits)


@case("for transpose")
def classes_in_the_middle(model, hidden, loss):
    return functional.cross_entropy(model.lm_head(hidden).transpose(1, 2), loss.labels)


@case("for cross_entropy")
def soft_targets(model, hidden, loss):
    logits = model.lm_head(hidden).view(-1, 97)
    return functional.cross_entropy(logits, torch.full((24, 97), 1 / 97))


class Square(torch.autograd.Function):
    """Its backward is not the derivative, so that autograd cannot take its place unnoticed."""

    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square().mean()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.saved_tensors[0] / 100


@case("needs its logits")
def given_to_a_function(model, hidden, loss):
    logits = 3 * (model.lm_head(hidden) / 2).tanh()
    return loss(logits) + Square.apply(logits)


@case("needs its logits")
def changed_and_given_to_a_function(model, hidden, loss):
    logits = model.lm_head(hidden)
    logits[0].mul_(model.model.norm.weight[0] + 1)
    return Square.apply(logits)


@case("does not call its head")
def past_the_head(model, hidden, loss):
    return loss(hidden @ model.lm_head.weight.T)


@case("checkpoint")
def checkpointed_with_the_loss(model, hidden, loss):
    return checkpoint(plain, model, hidden, loss, use_reentrant=False)


@case("needs its logits")
def loss_in_a_checkpoint(model, hidden, loss):
    return checkpoint(loss, model.lm_head(hidden), use_reentrant=False)


# These are run without the compiler only, which has its own way with each.
EAGER = len(CASES)


@case("gradients on or off")
def checkpointed(model, hidden, loss):
    return loss(checkpoint(model.lm_head, hidden, use_reentrant=True))


@case("needs its logits")
def loss_in_a_reentrant_checkpoint(model, hidden, loss):
    return checkpoint(loss, model.lm_head(hidden), use_reentrant=True)


@case("needs its logits")
def past_torch_function(model, hidden, loss):
    logits = model.lm_head(hidden)
    with torch._C.DisableTorchFunction():
        mean = logits.square().mean()
    return loss(logits) + mean


@case("needs its logits")
def read_as_memory(model, hidden, loss):
    logits = model.lm_head(hidden)
    return loss(logits) * (logits.data_ptr() != 0) * float(logits.detach().numpy().max())


@case("needs its logits")
def given_to_logitkit(model, hidden, loss):
    return lk.cross_entropy(model.lm_head(hidden), loss.labels, dim=-1)


@case("needs its logits")
def given_to_a_compiled_function(model, hidden, loss):
    return torch.compile(lambda x: x.sin().sum(), backend="eager")(model.lm_head(hidden))


@case("default device")
def under_a_default_device(model, hidden, loss):
    with torch.device("cpu"):
        logits = model.lm_head(hidden)
    return loss(logits)


def custom(finish):
    """A model and its original. Both learn their `finish` only after the patch."""
    original = Custom(tiny(tie_word_embeddings=True).config)
    model = copy.deepcopy(original)
    assert lk.hf.patch(model).fused
    model.finish = original.finish = finish
    return model, original


def assert_same_backward(model, original):
    def results(one):
        one.zero_grad()
        loss = one(**examples(2))["loss"]
        loss.backward()  # Reentrant checkpoints refuse torch.autograd.grad.
        return loss, [weight.grad for weight in one.parameters()]

    torch.testing.assert_close(results(model), results(original), rtol=1e-4, atol=1e-5)
    assert not torch.overrides._get_current_function_mode_stack()


def expecting(reason):
    return one_warning(reason) if reason else contextlib.nullcontext()


@pytest.mark.parametrize("finish", CASES)
def test_the_result_is_the_models_own(finish):
    model, original = custom(finish)
    with expecting(CASES[finish]):
        assert_same_backward(model, original)
        assert_same_backward(model, original)
    assert lk.hf.last_report(model).fused == (CASES[finish] is None)
    model.finish = original.finish = plain
    assert_same_backward(model, original)
    assert lk.hf.last_report(model).fused


@pytest.mark.parametrize("finish", list(CASES)[:EAGER])
def test_the_result_is_the_models_own_in_one_graph(finish):
    torch.compiler.reset()
    model, original = custom(finish)
    is_whole = finish is not with_a_hook_on_the_gradient  # Older compilers break the graph there.
    with expecting(CASES[finish]):
        assert_same_backward(torch.compile(model, fullgraph=is_whole, backend="eager"), original)


@pytest.mark.parametrize(
    "finish", [twice, asked_for_its_type, masked_in_place, given_to_a_function]
)
def test_the_result_is_the_models_own_where_only_forward_is_compiled(finish):
    torch.compiler.reset()
    model, original = custom(finish)
    model.forward = torch.compile(model.forward, backend="eager")
    with expecting(CASES[finish]):
        assert_same_backward(model, original)


@torch._dynamo.config.patch(run_gc_after_compile=False)
def test_garbage_does_not_count_as_stored_logits_in_a_call_that_compiles():
    def finish(model, hidden, loss):
        cycle = [model.lm_head(hidden)]  # The compiler leaves such cycles, but not every time.
        cycle.append(cycle)
        return loss(cycle[0]) + torch.compile(lambda x: x.sum(), backend="eager")(hidden)

    model, _ = custom(finish)
    gc.disable()
    try:
        model(**examples(2))
    finally:
        gc.enable()
    assert lk.hf.last_report(model).fused


def test_stored_logits_are_plain_and_of_the_weights_at_the_call():
    def finish(model, hidden, loss):
        logits = model.lm_head(hidden)
        model.stored = [logits]
        return {"loss": loss(logits), "more": {"half": logits / 2}}

    model, original = custom(finish)
    with one_warning("stores its logits"):
        output = model(**examples(2))
    model.lm_head.weight.data.zero_()
    expected = original(**examples(2))
    torch.testing.assert_close((output, model.stored), (expected, original.stored))
    assert type(model.stored[0]) is torch.Tensor and b"logitkit" not in pickle.dumps(model.stored)


def test_a_head_that_is_overwritten_before_its_logits_are_read_is_an_error():
    def finish(model, hidden, loss):
        logits = model.lm_head(hidden)
        model.lm_head.weight.detach().zero_()
        return loss(logits)

    with pytest.raises(RuntimeError, match="writes to its head's weights"):
        custom(finish)[0](**examples(2))
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_fused_output_keeps_its_type_and_its_attributes(compiled):
    def finish(model, hidden, loss):
        logits = model.lm_head(hidden)
        output = transformers.modeling_outputs.CausalLMOutput(loss(logits), logits)
        output.note = hidden.sum()
        return output

    torch.compiler.reset()
    model, original = custom(finish)
    run = torch.compile(model, fullgraph=True, backend="eager") if compiled else model
    output, expected = run(**examples(2)), original(**examples(2))
    assert type(output) is type(expected) and output.logits is None and list(output) == ["loss"]
    torch.testing.assert_close((output.loss, output.note), (expected.loss, expected.note))
