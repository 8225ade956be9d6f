"""What only a real GPU can show: streams, graphs and torch's allocator."""

import pytest
import torch
from torch.nn import functional

import logitkit as lk

pytestmark = pytest.mark.gpu


@pytest.fixture
def batch():
    return torch.randn(96, 9000, device="cuda"), torch.randint(9000, (96,), device="cuda")


def test_a_call_succeeds_right_after_a_bad_id(batch):
    logits, target = batch
    with pytest.raises(IndexError) as on_gpu:
        lk.cross_entropy(logits, target + 9000)
    with pytest.raises(IndexError) as on_cpu:
        lk.cross_entropy(logits.cpu(), target.cpu() + 9000)
    assert str(on_gpu.value) == str(on_cpu.value)
    torch.testing.assert_close(lk.cross_entropy(*batch), functional.cross_entropy(*batch))


def test_tensors_on_different_devices_are_named(batch):
    with pytest.raises(lk.ValueError, match="target is on cpu, but this call runs on cuda:0"):
        lk.cross_entropy(batch[0], batch[1].cpu())


def test_deferred_work_goes_on_the_current_stream_and_does_not_wait(batch):
    logits, target = batch
    expected = functional.cross_entropy(2 * logits, target)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream), lk.deferred_checks():
        count = torch.full((), 96, device="cuda")
        lk.cross_entropy(logits.mul_(1), target, normalizer=count)  # Loads the kernels.
        torch.cuda._sleep(2_000_000_000)
        loss = lk.cross_entropy(logits.mul_(2), target, normalizer=count)
        assert not stream.query()
    lk.check()
    torch.testing.assert_close(loss, expected)


def test_a_captured_call_checks_ids_at_each_replay(batch):
    logits, target = batch
    lk.cross_entropy_with_grad(logits, target)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss, _ = lk.cross_entropy_with_grad(logits, target)
    target[5] = -1
    graph.replay()
    with pytest.raises(IndexError, match=r"target\[5\] is -1"):
        lk.check()
    target[5] = 0
    graph.replay()
    lk.check()
    torch.testing.assert_close(loss, functional.cross_entropy(logits, target))


def test_workspace_comes_from_torchs_cache_and_goes_back(batch):
    grad = torch.empty_like(batch[0])
    lk.cross_entropy_with_grad(*batch, out=grad)
    before = torch.cuda.memory_stats()
    lk.cross_entropy_with_grad(*batch, out=grad)
    after = torch.cuda.memory_stats()
    assert after["allocation.all.allocated"] > before["allocation.all.allocated"] + 1
    for key in "allocated_bytes.all.current", "segment.all.allocated":
        assert after[key] == before[key]
