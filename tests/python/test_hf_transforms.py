"""Patched transformers models under torch.compile, torch.func and torch.export."""

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch._dynamo.backends.common import aot_autograd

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


@pytest.mark.parametrize("kind", ["gemma2", "gpt2"])
def test_compiles_whole(kind, device):
    model = torch.compile(patched(kind, device), fullgraph=True, backend="aot_eager")
    batch = batch_on(device)
    assert model(**batch).logits is None
    assert_same_training(model, tiny(kind, device), batch)
    batch["input_ids"][1, 2] = 97
    with pytest.raises(lk.IndexError, match=r"\[1, 2\] is 97"):
        model(**batch)


@pytest.mark.parametrize("kind", ["gemma2", "bart"])
def test_the_compiled_graphs_never_hold_the_logits(kind):
    shapes = set()

    def note_shapes(graph, _):
        shapes.update(getattr(node.meta.get("val"), "shape", None) for node in graph.graph.nodes)
        return make_boxed_func(graph)

    backend = aot_autograd(
        fw_compiler=note_shapes, partition_fn=min_cut_rematerialization_partition
    )
    model = torch.compile(patched(kind), fullgraph=True, backend=backend)
    assert_same_training(model, tiny(kind), {**examples(2), "use_cache": False})
    assert (2, 12, 16) in shapes and not shapes & {(2, 12, 97), (24, 97)}
    assert lk.hf.last_report(model).fused


def test_options_reach_a_compiled_criterion_in_eval_mode():
    model = patched("bert", z_loss=0.1).eval()
    expected = model(**examples(2))
    model.forward = torch.compile(model.forward, backend="eager")
    torch.testing.assert_close(model(**examples(2)), expected)


def test_a_whole_graph_of_forward_alone_is_unfused():
    model = patched()
    model.compile(fullgraph=True, backend="eager")
    with one_warning(r"torch\.compile\(model\)"):
        assert_same_training(model, tiny(), examples(2))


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
