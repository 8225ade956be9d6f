"""What stands for lazy logits where one compiled graph holds the whole call.

The graph computes real logits, and we note their formulas. If only the fused loss would have read
them and the output leaves them out, the compiler removes them as dead code.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.comptime import ComptimeContext, comptime
from torch._dynamo.symbolic_convert import InstructionTranslator

from logitkit.hf._call import Call
from logitkit.hf._formula import Formula

_MARK = "logitkit_has_formula"


class TracedTensors:
    """It has the methods of LazyTensors. Outside the compiler it stays empty."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.tensors: list[tuple[Tensor, Formula]] = []

    def formula_of(self, value: object) -> Formula | None:
        if isinstance(value, Tensor):
            for tensor, formula in self.tensors[::-1]:
                if tensor is value:
                    return formula
        return None

    def begin(self, formula: Formula, logits: Tensor) -> Tensor:
        if not self.tensors:
            comptime(_clear_marks)  # They are those of an earlier call in this graph.
        comptime(_mark_logits)
        self.tensors.append((logits, formula))
        return logits

    def step(self, formula: Formula, func: Callable[..., Tensor], logits: Any, args: Any) -> Tensor:
        return self.begin(formula, func(logits, *args))

    step_in_place = step

    def use(self, func: object, arguments: object) -> None:
        """Any other operation may write to the logits, after which no formula holds."""
        if any(self.formula_of(one) is not None for one in _leaves(arguments)):
            self.call.note_use(func)
            self.make_real()

    def verify(self) -> None:
        """The compiler hides some operations from a mode, such as an assignment to an item."""
        if self.tensors and (name := _unseen_use()):
            self.call.note_use(name)
            self.make_real()

    def are_referenced(self) -> bool:
        return False  # Only the compiler knows, and it keeps the logits if they are.

    def make_real(self) -> None:
        self.tensors = []


def _mark_logits(context: ComptimeContext) -> None:
    proxy: Any = context.get_local("logits").as_proxy()
    proxy.node.meta[_MARK] = True


def _clear_marks(context: ComptimeContext) -> None:
    for node in context.graph().nodes:
        node.meta.pop(_MARK, None)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _unseen_use() -> str:
    """The name of an operation in the graph that takes marked logits and is not a step, or ""."""
    for node in InstructionTranslator.current_tx().output.graph.nodes:
        for user in node.users if _MARK in node.meta else ():
            value = user.meta.get("example_value")
            is_metadata = isinstance(value, (torch.Size, torch.SymInt)) or (
                user.target is getattr and not isinstance(value, Tensor)
            )
            if _MARK not in user.meta and not is_metadata:
                return str(getattr(user.target, "__name__", user.target))
    return ""


def _leaves(value: object) -> list[object]:
    """The items of nested lists, tuples and dicts."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return [leaf for item in value for leaf in _leaves(item)]
    return [value]
