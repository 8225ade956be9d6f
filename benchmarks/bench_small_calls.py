"""The cost of a call: every operator on a 3 by 4 tensor, where the kernel takes almost no time."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

import logitkit as lk
from bench_decoding import recipe
from harness import Job, Settings, Table, race, ratio

Call = Callable[[Tensor], object]


def calls() -> dict[str, tuple[Call, Call]]:
    """For each operator, our call and its equal in PyTorch."""
    ids, head = torch.tensor([2, 0, 1]), torch.randn(5, 4)
    column, mask = ids[:, None].clone(), torch.arange(12).view(3, 4) % 3 == 0
    sampler = lk.Sampler(seed=0)

    def loss_and_grad(x: Tensor) -> tuple[Tensor, Tensor]:
        leaf = x.detach().requires_grad_()
        loss = functional.cross_entropy(leaf, ids)
        return loss.detach(), torch.autograd.grad(loss, leaf)[0]

    def logprobs(x: Tensor) -> Tensor:
        return x.log_softmax(1).gather(1, column).view(3)

    def check_indices(_: Tensor) -> None:
        if ((ids < 0) | (ids >= 4)).any():
            raise IndexError

    def sample_with_logprobs(x: Tensor) -> tuple[Tensor, Tensor]:
        tokens = recipe(x)
        return tokens, x.log_softmax(1).gather(1, tokens.view(3, 1))

    return {
        "cross_entropy": (
            lambda x: lk.cross_entropy(x, ids),
            lambda x: functional.cross_entropy(x, ids),
        ),
        "cross_entropy_loss": (
            lambda x: lk.cross_entropy_loss(x, ids),
            lambda x: functional.cross_entropy(x, ids),
        ),
        "cross_entropy_with_grad": (lambda x: lk.cross_entropy_with_grad(x, ids), loss_and_grad),
        "token_logprobs": (lambda x: lk.token_logprobs(x, ids), logprobs),
        "linear_cross_entropy": (
            lambda x: lk.linear_cross_entropy(x, head, ids),
            lambda x: functional.cross_entropy(functional.linear(x, head), ids),
        ),
        "linear_token_logprobs": (
            lambda x: lk.linear_token_logprobs(x, head, ids),
            lambda x: logprobs(functional.linear(x, head)),
        ),
        "softmax": (lambda x: lk.softmax(x, 1), lambda x: torch.softmax(x, 1)),
        "log_softmax": (lambda x: lk.log_softmax(x, 1), lambda x: torch.log_softmax(x, 1)),
        "logsumexp": (lambda x: lk.logsumexp(x, 1), lambda x: torch.logsumexp(x, 1)),
        "argmax": (lambda x: lk.argmax(x, 1), lambda x: torch.argmax(x, 1)),
        "argmin": (lambda x: lk.argmin(x, 1), lambda x: torch.argmin(x, 1)),
        "max": (lambda x: lk.max(x, 1), lambda x: torch.max(x, 1)),
        "min": (lambda x: lk.min(x, 1), lambda x: torch.min(x, 1)),
        "count_nan": (lambda x: lk.count_nan(x, 1), lambda x: x.isnan().sum(1)),
        "topk": (lambda x: lk.topk(x, 2, 1), lambda x: torch.topk(x, 2, 1)),
        "embedding": (lambda x: lk.embedding(ids, x), lambda x: functional.embedding(ids, x)),
        "index_select": (
            lambda x: lk.index_select(x, 1, ids),
            lambda x: torch.index_select(x, 1, ids),
        ),
        "gather": (lambda x: lk.gather(x, 1, column), lambda x: torch.gather(x, 1, column)),
        "index": (lambda x: lk.index(x, ids), lambda x: x[ids]),
        "masked_select": (
            lambda x: lk.masked_select(x, mask),
            lambda x: torch.masked_select(x, mask),
        ),
        "check_indices": (lambda _: lk.check_indices(ids, 4), check_indices),
        "compare": (lambda x: lk.compare(x, x), lambda x: torch.allclose(x, x)),
        "sampling_probs": (
            lambda x: lk.sampling_probs(x, temperature=0.7),
            lambda x: torch.softmax(x / 0.7, 1),
        ),
        "sample": (lk.sample, recipe),
        "sample_with_logprobs": (lk.sample_with_logprobs, sample_with_logprobs),
        "Sampler.sample": (sampler.sample, recipe),
    }


def _first(result: object) -> object:
    return result[0] if isinstance(result, tuple) else result


def _forward(call: Call, input: Tensor) -> Job:
    return lambda: call(input)


def _with_backward(call: Call, leaf: Tensor, upstream: Tensor) -> Job:
    def job() -> object:
        result = _first(call(leaf))
        assert isinstance(result, Tensor)
        return torch.autograd.grad(result, leaf, upstream)

    return job


def _cells(jobs: list[Job], settings: Settings, is_checked: bool) -> list[str]:
    if is_checked:
        torch.testing.assert_close(*[_first(job()) for job in jobs])
    ours, theirs = race(dict(zip("ab", jobs, strict=True)), 3 * settings.repeats).values()
    return [f"{1e3 * ours:.2f}", f"{1e3 * theirs:.2f}", ratio(theirs, ours)]


def cpu(settings: Settings) -> Iterator[Table]:
    columns = ["logitkit", "PyTorch", "speed-up"]
    table = Table(
        "One call on a 3 × 4 float32 tensor (µs)",
        ["operator", *columns, "logitkit with backward", "PyTorch with backward", "speed-up"],
    )
    input = torch.randn(3, 4)
    leaf = input.clone().requires_grad_()
    for name, pair in calls().items():
        if not settings.wants(name):
            continue
        result = _first(pair[0](leaf))
        # The decoding benchmark checks the draws.
        is_checked = isinstance(result, Tensor) and "sample" not in name
        cells = _cells([_forward(call, input) for call in pair], settings, is_checked)
        if isinstance(result, Tensor) and result.requires_grad:
            upstream = torch.rand_like(result)
            cells += _cells([_with_backward(call, leaf, upstream) for call in pair], settings, True)
        table.add(name, *cells, *[""] * (6 - len(cells)))
    yield table


def gpu(settings: Settings) -> Iterator[Table]:
    yield from ()
