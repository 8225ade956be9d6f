"""Patched transformers models under torch.compile, torch.func and torch.export."""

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


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


def test_compiles_whole(device):
    model = torch.compile(patched("gemma2", device), fullgraph=True, backend="aot_eager")
    batch = batch_on(device)
    assert model(**batch).logits is None
    assert_same_training(model, tiny("gemma2", device), batch)
    batch["input_ids"][1, 2] = 97
    with pytest.raises(lk.IndexError, match=r"\[1, 2\] is 97"):
        model(**batch)


def test_a_compiled_call_without_gradients_is_fused():
    torch.compiler.reset()
    model = torch.compile(patched("gemma2"), fullgraph=True, backend="eager")
    with torch.no_grad():
        output = model(**examples(2), use_cache=False)
    assert output.logits is None
    torch.testing.assert_close(output.loss, tiny("gemma2")(**examples(2)).loss)


def test_each_mode_gets_its_own_logits_across_a_graph_break():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}  # It breaks the graph.
    model, original, batch = tiny(rope_parameters=rope), tiny(rope_parameters=rope), examples(2)
    assert lk.hf.patch(model).fused
    compiled, expected = torch.compile(model, backend="eager"), original(**batch)
    for training in True, False, True:
        output = compiled.train(training)(**batch)
        torch.testing.assert_close(output.loss, expected.loss)
        torch.testing.assert_close(output.logits, None if training else expected.logits)
    assert_same_training(compiled, original, batch)


def test_gradients_for_each_example_are_those_without_the_patch():
    def gradients(model):
        def loss(weights, ids):
            keywords = {"input_ids": ids[None], "labels": ids[None], "attention_mask": mask}
            return torch.func.functional_call(model, weights, kwargs=keywords).loss

        weights, mask = dict(model.named_parameters()), torch.ones(1, 1, 12, 12).tril().bool()
        return torch.vmap(torch.func.grad(loss), (None, 0))(weights, examples(2)["input_ids"])

    with one_warning(r"torch\.func"):
        torch.testing.assert_close(gradients(patched()), gradients(tiny()), rtol=0, atol=0)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_holds_nothing_of_ours(strict):
    ids = examples(2)["input_ids"]
    keywords = {"input_ids": ids, "labels": ids.clone(), "use_cache": False}
    with one_warning("export"):
        program = torch.export.export(patched(), (), keywords, strict=strict)
    assert not [node for node in program.graph.nodes if "logitkit" in str(node.target)]
    output, expected = program.module()(**keywords), tiny()(**keywords)
    torch.testing.assert_close((output.loss, output.logits), (expected.loss, expected.logits))
