"""torch tensors on Metal give what they give on the CPU."""

import dataclasses
import gc
import warnings
from pathlib import Path

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import logitkit as lk
from child_process import call_in_child
from logitkit._torch import metal
from metal_device import DEVICE, is_usable, on_metal, prepare
from operator_calls import OPERATORS, Batch, random_batch, spoiled

pytestmark = pytest.mark.metal


@pytest.fixture(scope="module", autouse=True)
def launcher(build):
    if not is_usable():
        pytest.skip("torch cannot use this Mac's GPU")
    prepare(build)
    with on_metal():
        lk.argmax(torch.ones(2, device=DEVICE))
    # Kernels that fail their self-test would pass everything here through the CPU.
    assert lk.info().metal_fallback == ""


def moved(batch, device, dtype=torch.float32):
    """Tensors that start within their storage, of which the floats require a gradient."""

    def move(array):
        tensor = torch.from_numpy(array)
        tensor = tensor.to(dtype) if tensor.is_floating_point() else tensor
        inside = torch.cat([tensor[:1], tensor]).to(device)[1:]
        return inside.requires_grad_(tensor.is_floating_point())

    return Batch(*map(move, batch))


def results_and_gradients(operator, batch):
    results = tree_leaves(operator.call(batch))
    tracked = [one for one in results if isinstance(one, torch.Tensor) and one.requires_grad]
    if tracked:
        sum(one.float().square().sum() for one in tracked).backward()
    return [*results, *(tensor.grad for tensor in batch)]


@pytest.mark.parametrize("name", OPERATORS)
def test_results_and_gradients_are_the_cpus(name):
    batch = random_batch(6, 70)
    expected = results_and_gradients(OPERATORS[name], moved(batch, "cpu"))
    with on_metal():
        actual = results_and_gradients(OPERATORS[name], moved(batch, DEVICE))
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs, lk.Comparison):
            assert ours.mere == pytest.approx(theirs.mere, rel=1e-12)
            assert dataclasses.replace(ours, mere=theirs.mere) == theirs
        else:
            assert not isinstance(ours, torch.Tensor) or ours.device.type == DEVICE
            torch.testing.assert_close(ours, theirs, check_device=False, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", OPERATORS)
def test_errors_are_the_cpus(name):
    batch = spoiled(random_batch(6, 70))
    expected = OPERATORS[name].fail(moved(batch, "cpu"))
    with on_metal():
        assert OPERATORS[name].fail(moved(batch, DEVICE)) == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_fused_head_takes_chunks_and_a_bias_through_torchs_matmul(dtype):
    batch = moved(random_batch(100, 70), DEVICE, dtype)
    bias = torch.linspace(-1, 1, 70).to(DEVICE, dtype).requires_grad_()
    tensors = batch.hidden, batch.head, bias
    # On the stand-in the CPU multiplies, and with AMX torch 2.10 reads the padding between rows.
    with on_metal(), torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        loss = lk.linear_cross_entropy(
            *tensors[:2], batch.classes, linear_bias=bias, workspace_bytes=30000
        )
        actual = [loss, *torch.autograd.grad(loss, tensors)]
    wide = [tensor.detach().cpu().double().requires_grad_() for tensor in tensors]
    loss = functional.cross_entropy(functional.linear(*wide), batch.classes.cpu())
    for ours, exact in zip(actual, [loss, *torch.autograd.grad(loss, wide)], strict=True):
        error = (ours.cpu().double() - exact).abs().max() / exact.abs().max()
        assert error < 8 * torch.finfo(dtype).eps


def test_the_last_step_of_an_odd_vocabulary_draws_the_cpus_token():
    logits = torch.randn(1, 4, 50257).half()
    expected = lk.sample(logits[:, -1], top_p=0.9, seed=1, step=0)
    with on_metal():
        assert lk.sample(logits.to(DEVICE)[:, -1], top_p=0.9, seed=1, step=0).item() == expected


def test_a_deferred_bad_id_gives_nan_and_then_its_error():
    table, ids = torch.ones(4, 2, device=DEVICE), torch.tensor([1, 5, 9], device=DEVICE)
    with on_metal():
        with lk.deferred_checks():
            rows = lk.embedding(ids, table)
        assert rows.isnan().all(1).tolist() == [False, True, True]
        with pytest.raises(lk.IndexError, match=r"input\[1\] is 5"):
            lk.check()
        lk.check()


def test_empty_tensors_and_lists_are_taken():
    with on_metal():
        table = torch.ones(4, 2, device=DEVICE)
        assert lk.embedding(torch.ones(0, dtype=torch.int64, device=DEVICE), table).shape == (0, 2)
        assert lk.logsumexp(torch.ones(2, 0, device=DEVICE), 1).tolist() == [-torch.inf] * 2
        assert lk.cross_entropy(table, [0, 1, -100, 1]).item() == pytest.approx(0.693147)


def test_the_compiled_loss_launches_the_kernels(monkeypatch):
    launched = []
    launch = metal.launch
    monkeypatch.setattr(
        metal, "launch", lambda name, *rest: launched.append(name) or launch(name, *rest)
    )
    batch = moved(random_batch(6, 70), DEVICE)
    with on_metal():
        loss = torch.compile(lk.cross_entropy, backend="aot_eager", fullgraph=True)(
            batch.logits, batch.classes
        )
    assert "lk_loss_rows" in launched
    torch.testing.assert_close(loss, functional.cross_entropy(batch.logits, batch.classes))


@pytest.mark.parametrize(
    ("cause", "raised", "message"),
    [
        (RuntimeError, lk.DeviceError, "RuntimeError: the queue is gone"),
        (KeyboardInterrupt, KeyboardInterrupt, None),
    ],
)
def test_a_failed_launch_raises_and_the_next_call_works(monkeypatch, cause, raised, message):
    def fail(*_):
        raise cause("the queue is gone")

    row = torch.tensor([1.0, 3, 2], device=DEVICE)
    with on_metal():
        with monkeypatch.context() as patched:
            patched.setattr(metal, "launch", fail)
            with pytest.raises(raised, match=message):
                lk.argmax(row)
        assert lk.argmax(row).item() == 1


def test_torch_keeps_one_object_for_a_storage():
    """The extension uses that object's address as the buffer's handle."""
    tensor = torch.ones(3, device=DEVICE)
    tensor.untyped_storage().mark = "kept"
    gc.collect()
    assert tensor[1:].untyped_storage().mark == "kept"


def calls_without_a_compiler(build):
    def refuse(_):
        raise SyntaxError("rows.metal:12:3: error: planted")

    prepare(Path(build))
    torch.mps.compile_shader = refuse
    logits = torch.tensor([[1.0, 2, 3]], device=DEVICE, requires_grad=True)
    with on_metal(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss = lk.cross_entropy(logits, [2])
        loss.backward()
        with pytest.raises(lk.IndexError, match=r"target\[0\] is 3"):
            lk.cross_entropy(logits, [3])
    numbers = [loss.item(), *logits.grad[0].tolist()]
    return numbers, [str(one.message) for one in caught], lk.info().metal_fallback


def test_kernels_that_do_not_compile_warn_once_and_the_cpu_computes(build):
    numbers, warned, reason = call_in_child(calls_without_a_compiler, str(build))
    assert numbers == pytest.approx([0.407606, 0.090031, 0.244728, -0.334759], abs=1e-6)
    assert warned == [f"logitkit: {reason}"]
    assert "computes through the CPU" in reason
    assert "SyntaxError: rows.metal:12:3: error: planted" in reason
