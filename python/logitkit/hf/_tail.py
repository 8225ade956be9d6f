"""The tail of a call: what the model does from its head's output to its own return."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from logitkit.hf import _formula
from logitkit.hf._call import Call, running
from logitkit.hf._compile import inlined_only, reveal_cross_entropy_loss
from logitkit.hf._lazy import LazyTensors
from logitkit.hf._loss import CrossEntropy, Loss
from logitkit.hf._traced import TracedTensors


class Tail(TorchFunctionMode):
    """Sees each torch function, adds steps to the logits' formula, and takes the cross-entropy."""

    def __init__(self, call: Call, is_lazy: bool) -> None:
        super().__init__()
        self.call, self.is_lazy = call, is_lazy
        self.logits = LazyTensors(call) if is_lazy else TracedTensors(call)
        self.classes: list[int] = []  # The widths that the logits have had.
        self.has_steps = False

    @inlined_only
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.is_lazy and is_dynamo_compiling():
            return self._run_uncompiled(func, args, kwargs or {})
        try:
            return self._run(func, args, kwargs or {})
        except KeyboardInterrupt:
            self.call.watches = False  # No hook will end the call, so this mode stays for now.
            raise

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_uncompiled(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return self._run(func, args, kwargs)

    def _run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        is_innermost = (
            self.call.watches and len(running.calls) > 0 and running.calls[-1] is self.call
        )
        if func in _formula.METADATA or not (is_innermost and self.call.is_in_own_scope()):
            return func(*args, **kwargs)
        if func is torch.nn.functional.cross_entropy:
            result = self._cross_entropy(CrossEntropy(*args, **kwargs))
        else:
            result = self._step(func, args[0], args[1:]) if args and not kwargs else None
        if result is None:
            self.logits.use(func, (args, kwargs))
            result = func(*args, **kwargs)
        if func is Tensor.__getitem__ and min(args[0].dim(), result.dim()) > 1:
            self.classes += [result.shape[-1]] if args[0].shape[-1] in self.classes else []
        return result

    def _step(self, func: Callable[..., Any], logits: Any, args: Any) -> Tensor | None:
        before = self.logits.formula_of(logits)
        formula = None if before is None else _formula.after(before, func, args)
        if formula is None:
            return None
        if func in _formula.CASTS and formula.dtype == logits.dtype:
            return logits  # type: ignore[no-any-return]
        if func in _formula.IN_PLACE:
            # An earlier step may have made a view, which would change too, or a copy.
            if self.has_steps:
                return None
            return self.logits.step_in_place(formula, func, logits, args)
        self.has_steps = True
        return self.logits.step(formula, func, logits, args)

    def _cross_entropy(self, asked: CrossEntropy) -> Tensor | None:
        self.logits.verify()
        call, formula = self.call, self.logits.formula_of(asked.input)
        if not asked.has_class_targets() or asked.input.shape[1] not in self.classes:
            return None
        loss: Loss = call.loss
        call.has_loss = True
        if formula is not None and asked.input.dim() == 2:
            call.is_fused, call.scale, call.cap = True, formula.scale, formula.cap or 0.0
            return loss.compute(asked, formula, call.labels)
        self.logits.use(torch.nn.functional.cross_entropy, asked.input)
        return loss.compute(asked, None, call.labels)

    def leave(self) -> None:
        # After a KeyboardInterrupt, this runs in a later call, when other modes may be above it.
        above = []
        while torch._C._len_torch_function_stack() > self.call.mode_count:
            mode = torch._C._pop_torch_function_stack()
            if mode is self:
                break
            above.append(mode)
        for mode in above[::-1]:
            torch._C._push_on_torch_function_stack(mode)


reveal_cross_entropy_loss(to=Tail)
