"""What the hooks of a patched model tell each other during one call."""

import threading
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module


class Call:
    """One call of a model, and what has become of its logits."""

    def __init__(self, model: Module) -> None:
        self.model = model
        self.grad_enabled = torch.is_grad_enabled()
        self.saved_tensor_hooks = saved_tensor_hooks()
        # Whether `head` should return lazy logits. `head is None` cannot stand in for this flag,
        # because torch.compile guards on a bool but bakes in the result of that test.
        self.is_lazy = False
        self.head: Any = None
        self.hidden: Tensor | None = None  # The head's input, while it runs.
        self.fused = False  # Whether a loss has been computed from lazy logits.
        self.reason: str | None = None  # Why this call computes real logits.
        self.has_ended = False


class _Running(threading.local):
    """The state is in lists, since torch.compile can lose an assignment to a thread-local."""

    def __init__(self) -> None:
        self.calls: list[Call] = []  # The innermost is last.
        self.bad_ids: list[Tensor] = []  # While a table runs: where its ids were out of range.


running = _Running()


def saved_tensor_hooks() -> object:
    """The innermost hooks on tensors saved for backward, such as a checkpoint's, or None."""
    if torch.compiler.is_compiling():
        return None
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_transformed() -> bool:
    """Whether torch.func, forward-mode AD or an exporter is at work. They need torch's own code."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _is_exporting()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    )


# The compiler runs this function and does not trace it. In torch 2.11 it would trace it as True.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()
