"""What the hooks of a patched model tell each other during one call."""

import threading
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.nn import Module

from logitkit.hf._compile import subgraph_depth
from logitkit.hf._formula import Formula

Labels = dict[str, Any]  # The caller's labels by the argument's name, for error messages.


class Call:
    """One call of a model, and what has become of its logits."""

    def __init__(self, model: Module, loss: Any, labels: Labels) -> None:
        self.model, self.loss, self.labels = model, loss, labels
        self.grad_enabled = torch.is_grad_enabled()
        self.saved_tensor_hooks = saved_tensor_hooks()
        self.mode_count = torch._C._len_torch_function_stack()
        self.is_traced = torch.compiler.is_dynamo_compiling()  # Whether one graph holds all of it.
        self.subgraph_depth = subgraph_depth() if self.is_traced else 0
        # These are bools because torch.compile guards on a bool, but bakes in a test for None.
        self.watches = False  # Whether we compute this call's cross-entropy.
        self.fuses = False  # Whether we try to do so without the logits.
        self.has_tail = False
        self.has_loss = False
        self.is_fused = False
        self.heads: list[Module] = []
        self.unsharded: list[Any] = []  # Heads whose weights FSDP has gathered again for us.
        self.tail: Any = None
        self.pending: list[Formula] = []  # The head's operands, while it runs.
        self.reason = ""  # Why this call has real logits.
        self.scale, self.cap = 1.0, 0.0  # Those of the fused loss. A cap of 0 is none.

    def give_up(self, reason: str) -> None:
        self.reason = self.reason or reason

    def note_use(self, func: Any) -> None:
        name = func if isinstance(func, str) else getattr(func, "__name__", "another operation")
        name = func.__self__.__name__ if name == "__get__" else name
        self.give_up(f"the model needs its logits for {name}")

    def is_in_own_scope(self) -> bool:
        """False where gradients are switched, or within a checkpoint that began during the call.

        Backward runs a checkpoint's code again after the call has ended, and so without us.
        """
        if torch.is_grad_enabled() != self.grad_enabled:
            return False
        if torch.compiler.is_dynamo_compiling():
            return bool(subgraph_depth() == self.subgraph_depth)
        return saved_tensor_hooks() in (None, self.saved_tensor_hooks)


class _Running(threading.local):
    """The calls are in a list, since torch.compile can lose an assignment to a thread-local."""

    def __init__(self) -> None:
        self.calls: list[Call] = []  # The innermost is last.


running = _Running()


def saved_tensor_hooks() -> Any:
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
