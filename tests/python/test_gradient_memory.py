"""Large CPU gradients lie in blocks that are reused once they are freed."""

import pytest
import torch
from torch.nn import functional

import logitkit as lk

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


@pytest.mark.parametrize("name", CALLS)
def test_a_block_is_written_whole_and_only_once_nothing_uses_it(name):
    ours, theirs = CALLS[name]
    logits = torch.randn(WIDTH, ROWS, generator=torch.Generator().manual_seed(0)).T.requires_grad_()
    expected = gradient(theirs, logits)
    first = gradient(ours, logits)
    address, view = first.data_ptr(), first.fill_(torch.nan)[:1]
    del first
    second = gradient(ours, logits)
    assert second.data_ptr() != address
    assert view.isnan().all()
    del view
    third = gradient(ours, logits)
    assert third.data_ptr() == address
    for actual in second, third:
        torch.testing.assert_close(actual, expected)
