"""What the hooks need in order to work under torch.compile.

Where one graph holds a model's whole call, the hooks are traced into it. Elsewhere they run as
plain Python, and the graph breaks at the head.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy  # type: ignore[attr-defined]
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy  # type: ignore[attr-defined]
from torch._dynamo.utils import counters
from torch._dynamo.variables import UserDefinedClassVariable, UserFunctionVariable
from torch.nn import Module

_Function = TypeVar("_Function", bound=Callable[..., Any])


class WholeCall:
    """A model's own attribute `__call__`, which torch.compile(model) looks up and Python does not.

    Without it the graph would begin at `forward`, and return the logits to our hook.
    """

    def __init__(self, model: Module) -> None:
        self.model = weakref.ref(model)  # No cycle, so that `del model` frees its memory.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model()(*args, **kwargs)  # type: ignore[misc]

    @staticmethod
    def follow(model: Module) -> None:
        """A shallow copy starts with its original's attribute, and must not depend on it."""
        call = vars(model).get("__call__")
        if not isinstance(call, WholeCall) or (owner := call.model()) is model:
            return
        if owner is None:
            call.model = weakref.ref(model)  # In place, since generate may already hold it.
        else:
            vars(model)["__call__"] = WholeCall(model)

    def __reduce__(self) -> tuple[type, tuple[object]]:
        return WholeCall, (self.model(),)


def inlined_only(function: _Function) -> _Function:
    """The compiler traces `function` into its caller's graph, and never gives it one of its own."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def may_break_graph() -> bool:
    """False under fullgraph=True."""
    return not InstructionTranslator.current_tx().one_graph


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def subgraph_depth() -> int:
    """How many checkpoints and autograd.Functions are being traced. They forbid side effects."""
    return len(InstructionTranslator.current_tx().output.tracers) - 1


def compiled_frames() -> int:
    """How many frames the compiler has traced in this process."""
    return counters["frames"]["total"]


def reveal_cross_entropy_loss(to: type) -> None:
    """Lets modes of the class `to` see the call of a CrossEntropyLoss that is made in a graph.

    The compiler has a shortcut for that class, which bypasses every mode. It is left as it is
    wherever no such mode is active.
    """
    name = "_call_cross_entropy_loss"
    shortcut: Any = getattr(UserDefinedClassVariable, name, None)

    def construct(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if any(mode.python_type() is to for mode in tx.symbolic_torch_function_state.mode_stack):
            factory: Any = _new_criterion
            return UserFunctionVariable(factory).call_function(tx, args, kwargs)
        return shortcut(variable, tx, args, kwargs)

    setattr(UserDefinedClassVariable, name, construct)


class _Criterion(torch.nn.CrossEntropyLoss):
    """The compiler has no shortcut for a subclass."""


def _new_criterion(*args: Any, **kwargs: Any) -> Module:
    return _Criterion(*args, **kwargs)
