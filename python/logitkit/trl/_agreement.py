"""Checks that one of TRL's private functions still computes what its replacement does."""

import inspect
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from logitkit.trl._hooks import STATISTICS, Hook, LogprobsHook

_TOKENS, _CLASSES = 3, 7


def disagreement(hook: Hook) -> str | None:
    """How TRL's function differs from `hook`, or None if it does not."""
    theirs = list(inspect.signature(hook.original.forward).parameters)[1:]  # The first is ctx.
    if theirs != list(inspect.signature(hook.compute).parameters):
        return f"has other parameters ({', '.join(theirs)})"
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
    ):
        for arguments in (
            _logprobs_calls() if isinstance(hook, LogprobsHook) else _divergence_calls()
        ):
            ours = _results_and_gradients(hook.compute, arguments)
            try:
                expected = _results_and_gradients(hook.original.apply, arguments)
                torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)
            except Exception as error:  # Another TRL may fail in any way.
                return f"gives other results ({str(error).partition(chr(10))[0]})"
    return None


def _numbers(*shape: int) -> Tensor:
    """They are not drawn at random, so that the user's generator keeps its state."""
    return torch.arange(math.prod(shape), dtype=torch.float32).square().sin().view(shape)


def _head(width: int) -> list[Tensor]:
    shapes = (_TOKENS, width), (_CLASSES, width), (_CLASSES,)
    return [_numbers(*shape).requires_grad_() for shape in shapes]


def _logprobs_calls() -> Iterator[tuple[object, ...]]:
    common = *_head(4), torch.tensor([1, 6, 2]), 0.7, 4
    support = torch.tensor([[1, 3, -1], [6, 0, 5], [4, 2, 2]])
    scored = torch.tensor([[3, -1], [0, 6], [4, 4]])
    yield *common, None, 1.0, ("log_probs",), None, None
    yield *common, 2.0, 1.5, STATISTICS, None, scored
    yield *common, None, 1.0, STATISTICS, support, scored


def _divergence_calls() -> Iterator[tuple[object, ...]]:
    for beta in (0.0, 0.3, 1.0):
        yield *_head(4), *_head(5), beta, 0.7, 1.5, 2.0, 0.5, 3.0


def _results_and_gradients(
    function: Callable[..., object], arguments: tuple[object, ...]
) -> list[Tensor | None]:
    results = function(*arguments)
    assert isinstance(results, tuple)
    outputs = [x for x in results if x is not None and x.requires_grad]
    inputs = [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]
    upstreams = [_numbers(*x.shape) + 1 + i for i, x in enumerate(outputs)]
    return [*results, *torch.autograd.grad(outputs, inputs, upstreams, allow_unused=True)]
