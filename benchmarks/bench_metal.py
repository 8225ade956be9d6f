"""The Metal kernels beside torch's own on "mps". A call's time includes its wait for bad ids."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import logitkit as lk
from harness import DTYPE_NAMES, Settings, Table, ms, race, ratio

TOKENS, CLASSES, HIDDEN = 1024, 49152, 576
Function = Callable[..., Any]


def _with_backward(function: Function) -> Function:
    def gradient(first: Tensor, *rest: Tensor) -> Tensor:
        result = function(first.requires_grad_(), *rest)
        return torch.autograd.grad(result, first, torch.ones_like(result))[0]

    return lambda first, *rest: gradient(first.detach(), *rest)


def _unfused(weight: Tensor, hidden: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(hidden @ weight.T, labels)


def _rows(
    dtype: torch.dtype, device: str
) -> Iterator[tuple[str, Function, Function, list[Tensor]]]:
    logits = (3 * torch.randn(TOKENS, CLASSES)).to(device, dtype)
    table = (0.1 * torch.randn(CLASSES, HIDDEN)).to(device, dtype)
    hidden = torch.randn(TOKENS, HIDDEN).to(device, dtype)
    ids = torch.randint(CLASSES, (TOKENS,)).to(device)
    differentiable: list[tuple[str, Function, Function, list[Tensor]]] = [
        ("loss", lk.cross_entropy, functional.cross_entropy, [logits, ids]),
        ("log_softmax", lambda x: lk.log_softmax(x, 1), lambda x: x.log_softmax(1), [logits]),
        (
            "embedding",
            lambda w, i: lk.embedding(i, w),
            lambda w, i: functional.embedding(i, w),
            [table, ids],
        ),
        (
            "head and loss",
            lambda w, h, i: lk.linear_cross_entropy(h, w, i),
            _unfused,
            [table, hidden, ids],
        ),
    ]
    for name, ours, theirs, inputs in differentiable:
        yield name, ours, theirs, inputs
        yield f"{name} with backward", _with_backward(ours), _with_backward(theirs), inputs
    yield "argmax", lambda x: lk.argmax(x, 1), lambda x: x.argmax(1), [logits]
    yield "topk 50 of one row", lambda x: lk.topk(x, 50)[0], lambda x: x.topk(50)[0], [logits[0]]


def _deferred(function: Function, *inputs: Tensor) -> object:
    with lk.deferred_checks():
        return function(*inputs)


def mps(settings: Settings, device: str = "mps") -> Iterator[Table]:
    table = Table(
        f"{TOKENS} tokens, {CLASSES} classes and a hidden size of {HIDDEN} (ms)",
        ["job", "logitkit", "with deferred checks", "PyTorch", "speed-up", "error"],
        note="An error is the largest distance from float64 on the CPU, over the largest value.",
    )
    for dtype in torch.float32, torch.float16, torch.bfloat16:
        for job, ours, theirs, inputs in _rows(dtype, device):
            if not settings.wants(name := f"{job}, {DTYPE_NAMES[dtype]}"):
                continue
            exact = theirs(
                *(x.cpu().double() if x.is_floating_point() else x.cpu() for x in inputs)
            )
            error = float((ours(*inputs).cpu() - exact).abs().max() / exact.abs().max())
            assert error <= max(1e-4, 8 * torch.finfo(dtype).eps), f"{name} has the error {error}"
            jobs = {
                "ours": functools.partial(ours, *inputs),
                "deferred": functools.partial(_deferred, ours, *inputs),
                "theirs": functools.partial(theirs, *inputs),
            }
            times = race(jobs, settings.repeats, device)
            table.add(
                name,
                *map(ms, times.values()),
                ratio(times["theirs"], times["ours"]),
                f"{error:.0e}",
            )
    yield table
