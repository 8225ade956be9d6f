"""Each operator that the sweep times, as a call of logitkit and its equal in eager PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import logitkit as lk
from bench_decoding import recipe
from harness import Job

Call = Callable[[Tensor], Any]


@dataclass(frozen=True)
class Operator:
    # Makes the other arguments that suit an input, and returns our call and PyTorch's.
    calls: Callable[[Tensor], tuple[Call, Call]]
    differentiates: bool = False
    takes_images: bool = True
    is_option: bool = False  # A variant of another operator, which is swept at fewer shapes.
    is_checked: bool = True  # If not, another benchmark checks its results.

    def jobs(self, input: Tensor) -> list[Job]:
        return [self._job(call, input) for call in self.calls(input)]

    def checked_jobs(self, input: Tensor) -> dict[str, Job]:
        """Stops the benchmark if our result is not PyTorch's in float64."""
        ours, theirs = self.calls(input)
        if self.is_checked:
            result = self._job(ours, input)()
            exact = self._job(theirs, input.double())()
            tolerance = max(torch.finfo(input.dtype).eps, 1e-4)
            error = float((_first(result) - _first(exact)).abs().max())
            if not error <= tolerance * max(float(_first(exact).abs().max()), 1e-2):
                raise SystemExit(f"a result for {tuple(input.shape)} is off by {error}")
        return {"logitkit": self._job(ours, input), "eager": self._job(theirs, input)}

    def _job(self, call: Call, input: Tensor) -> Job:
        if not self.differentiates:
            return partial(call, input)
        leaf = input.detach().requires_grad_()
        like = _first(call(input))
        # Small multiples of 1/2, which every dtype holds exactly.
        upstream = torch.arange(like.numel()).remainder_(3).add(1).div(2).view(like.shape).to(like)
        return lambda: torch.autograd.grad(_first(call(leaf)), leaf, upstream)


def _first(result: Any) -> Tensor:
    first: Tensor = result[0] if isinstance(result, tuple) else result
    return first


def _labels(logits: Tensor) -> Tensor:
    return torch.randint(logits.shape[1], logits.select(1, 0).shape)


def _loss(soft: bool = False, weighted: bool = False, **options: Any) -> Operator:
    def calls(logits: Tensor) -> tuple[Call, Call]:
        target = torch.randn_like(logits).softmax(1) if soft else _labels(logits)
        weight = torch.rand(logits.shape[1]) if weighted else None

        def eager(x: Tensor) -> Tensor:
            return functional.cross_entropy(
                x,
                target.to(x.dtype) if soft else target,
                None if weight is None else weight.to(x.dtype),
                **options,
            )

        return lambda x: lk.cross_entropy(x, target, weight, **options), eager

    return Operator(calls, is_option=soft or weighted or bool(options))


def _capped(logits: Tensor) -> tuple[Call, Call]:
    target = _labels(logits)
    return (
        lambda x: lk.cross_entropy(x, target, softcap=30.0),
        lambda x: functional.cross_entropy(30 * torch.tanh(x / 30), target),
    )


def _logprobs_and_entropy(logits: Tensor) -> tuple[Call, Call]:
    ids = _labels(logits)

    def eager(x: Tensor) -> Tensor:
        logprobs = x.log_softmax(1)
        return logprobs.gather(1, ids[:, None])[:, 0] - (logprobs.exp() * logprobs).sum(1)

    return lambda x: torch.add(*lk.token_logprobs(x, ids, entropy=True)), eager


def _along(name: str) -> Operator:
    ours, theirs = getattr(lk, name), getattr(torch, name)
    return Operator(lambda _: (lambda x: ours(x, 1), lambda x: theirs(x, 1)))


def _topk(most: Callable[[int], int], is_option: bool = True) -> Operator:
    def calls(logits: Tensor) -> tuple[Call, Call]:
        k = min(most(logits.shape[1]), logits.shape[1])
        return lambda x: lk.topk(x, k, 1), lambda x: torch.topk(x, k, 1)

    return Operator(calls, is_option=is_option)


def _sample(**filters: Any) -> Operator:
    def calls(logits: Tensor) -> tuple[Call, Call]:
        fitted: dict[str, Any] = {
            name: min(value, logits.shape[1]) for name, value in filters.items()
        }
        return lk.Sampler(0, **fitted).sample, partial(recipe, **fitted)

    return Operator(calls, takes_images=False, is_option=bool(filters), is_checked=False)


def _compare(golden: Tensor) -> tuple[Call, Call]:
    actual = golden * (1 + 1e-7)
    return lambda x: lk.compare(actual, x), lambda x: torch.allclose(actual, x)


def _embedding(table: Tensor) -> tuple[Call, Call]:
    ids = torch.randint(len(table), (len(table),))
    return lambda x: lk.embedding(ids, x), lambda x: functional.embedding(ids, x)


def _index_select(table: Tensor) -> tuple[Call, Call]:
    ids = torch.randint(table.shape[1], (table.shape[1] // 2,))
    return lambda x: lk.index_select(x, 1, ids), lambda x: torch.index_select(x, 1, ids)


def _gather(table: Tensor) -> tuple[Call, Call]:
    ids = torch.randint(table.shape[1], table[:, ::2].shape)
    return lambda x: lk.gather(x, 1, ids), lambda x: torch.gather(x, 1, ids)


def _rows_by_mask(table: Tensor) -> tuple[Call, Call]:
    mask = torch.rand(len(table)) < 0.5
    mask[0] = True
    return lambda x: lk.index(x, mask), lambda x: x[mask]


def _masked_select(table: Tensor) -> tuple[Call, Call]:
    mask = torch.rand(table.shape) < 0.5
    mask[0, 0] = True
    return lambda x: lk.masked_select(x, mask), lambda x: torch.masked_select(x, mask)


def _with_backward(operator: Operator) -> Operator:
    return replace(operator, differentiates=True)


_DIFFERENTIABLE = {
    "cross_entropy": _loss(),
    "softmax": _along("softmax"),
    "log_softmax": _along("log_softmax"),
    "logsumexp": _along("logsumexp"),
    "max": _along("max"),
    "embedding": Operator(_embedding, takes_images=False),
    "index_select": Operator(_index_select),
    "gather": Operator(_gather),
    "index by a mask": Operator(_rows_by_mask),
    "masked_select": Operator(_masked_select),
}
_LOSS_OPTIONS = {
    "unreduced": _loss(reduction="none"),
    "weights": _loss(weighted=True),
    "smoothing": _loss(label_smoothing=0.1),
    "soft targets": _loss(soft=True),
    "softcap": Operator(_capped, is_option=True),
}
OPERATORS = {
    **{
        name + suffix: variant
        for name, operator in _DIFFERENTIABLE.items()
        for suffix, variant in [("", operator), (" with backward", _with_backward(operator))]
    },
    **{
        f"cross_entropy, {name}, with backward": _with_backward(operator)
        for name, operator in _LOSS_OPTIONS.items()
    },
    "token_logprobs with entropy and backward": Operator(
        _logprobs_and_entropy, differentiates=True, takes_images=False
    ),
    "argmax": _along("argmax"),
    "topk 50": _topk(lambda _: 50, is_option=False),
    "topk 2": _topk(lambda _: 2),
    "topk of half the row": _topk(lambda width: width // 2),
    "compare": Operator(_compare, is_option=True, is_checked=False),
    "sample": _sample(),
    "sample, top_k 50": _sample(top_k=50),
    "sample, top_p .9": _sample(top_p=0.9),
}
