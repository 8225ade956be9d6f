"""Large CPU gradients lie in blocks that are reused once they are freed."""

import copy
import io
import pickle
import resource
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.nn import functional

import logitkit as lk
from child_process import call_in_child
from logitkit._torch import gradient_memory
from test_memory import FRUGAL, MIB, process_bytes

ROWS, WIDTH = 2100, 4096  # Just over 32 MiB.
IDS = torch.arange(ROWS)
CALLS = {
    "cross_entropy": (
        lambda x: lk.cross_entropy(x, IDS, reduction="sum"),
        lambda x: functional.cross_entropy(x, IDS, reduction="sum"),
    ),
    "logsumexp": (lambda x: lk.logsumexp(x, 1).sum(), lambda x: x.logsumexp(1).sum()),
    "token_logprobs": (
        lambda x: lk.token_logprobs(x, IDS).sum(),
        lambda x: -functional.cross_entropy(x, IDS, reduction="sum"),
    ),
    "max": (lambda x: lk.max(x, 1).values.sum(), lambda x: x.max(1).values.sum()),
}


def gradient(call, logits):
    return torch.autograd.grad(call(logits), logits)[0]


def table_gradient(mebibytes):
    """Zeros, but for a row of ones. The table itself takes no memory."""
    table = torch.zeros(1, requires_grad=True).expand(mebibytes * 256, 1024)
    return gradient(lambda x: lk.embedding([1], x).sum(), table)


@pytest.mark.skipif(not gradient_memory.CAN_REUSE, reason="this torch cannot move memory")
@pytest.mark.parametrize("name", CALLS)
def test_a_block_is_written_whole_and_only_once_nothing_uses_it(name):
    ours, theirs = CALLS[name]
    gradient_memory._spare.clear()
    logits = torch.randn(WIDTH, ROWS, generator=torch.Generator().manual_seed(0)).T.requires_grad_()
    expected = gradient(theirs, logits)
    first = gradient(ours, logits)
    address, view = first.data_ptr(), first.fill_(torch.nan)[:1]
    del first
    second = gradient(ours, logits)
    assert second.data_ptr() != address
    assert view.isnan().all()
    del view
    assert address in [block.data_ptr() for block in gradient_memory._spare]
    third = gradient(ours, logits)
    assert third.data_ptr() == address
    for actual in second, third:
        torch.testing.assert_close(actual, expected)


def test_a_gradient_may_be_resized():
    for _ in range(2):  # The second time its memory is reused.
        grad = table_gradient(32)
        rows = len(grad)
        assert grad.resize_(3 * rows, 1024)[:rows].sum() == 1024
        grad.untyped_storage().resize_(0)
        assert grad.untyped_storage().nbytes() == 0
        table_gradient(32).numpy()  # torch fixes the size of this one, so it must not be reused.
        table_gradient(32)


def test_a_gradient_may_be_saved_copied_and_shared():
    grad, file = table_gradient(32), io.BytesIO()
    torch.save(grad, file)
    file.seek(0)
    assert torch.equal(torch.load(file), grad)
    assert len(pickle.dumps(table_gradient(32).untyped_storage())) > 32 * MIB
    assert torch.equal(copy.deepcopy(table_gradient(32)), grad)
    shared = ForkingPickler.loads(ForkingPickler.dumps(grad))
    grad[0, 0] = 7
    del grad
    assert table_gradient(32).sum() == 1024
    assert shared[0, 0] == 7


def sums_within_200_mebibytes():
    table_gradient(32)
    spare = process_bytes("VmSize") + 200 * MIB, resource.getrlimit(resource.RLIMIT_AS)[1]
    resource.setrlimit(resource.RLIMIT_AS, spare)
    sums = [table_gradient(mebibytes).sum().item() for mebibytes in (60, 80, 100)]
    return [*sums, torch.ones(180 * MIB, dtype=torch.bool).all().item()]


@pytest.mark.linux
def test_freed_gradients_leave_a_limited_address_space_to_others():
    assert call_in_child(sums_within_200_mebibytes, **FRUGAL) == [1024, 1024, 1024, True]
