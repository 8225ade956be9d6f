"""Logits that are computed only if something other than the loss function needs their values.

They record a scale, a cap or a cast, which the fused loss can apply. Any other operation computes
the real logits as the model would have, and runs on those.

They are not a subclass of Tensor, because torch.compile bypasses a subclass in some operations,
such as an assignment to an item. An object without memory cannot be read or written by mistake.
"""

import builtins
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from logitkit.hf._call import Call

# The name of a tensor's method, and its arguments.
Step = tuple[str, tuple[Any, ...]]


class HeadCall:
    """What the model called its head with."""

    def __init__(self, call: Call, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.call, self.hidden, self.weight, self.bias = call, hidden, weight, bias
        self.autocasts = torch.is_autocast_enabled(hidden.device.type)
        self.autocast_dtype = torch.get_autocast_dtype(hidden.device.type)

    def autocasting(self) -> torch.autocast:
        """Autocast as it was when the model called the head."""
        return torch.autocast(self.hidden.device.type, self.autocast_dtype, self.autocasts)


class LazyLogits:
    """The head's pending matmul, and the steps that the model has applied to it since."""

    # So that `logits.data = ...` is an error, and is not ignored.
    __slots__ = ("computed", "dtype", "head_call", "steps")

    def __init__(
        self, head_call: HeadCall, dtype: torch.dtype, steps: tuple[Step, ...] = ()
    ) -> None:
        self.head_call, self.dtype, self.steps = head_call, dtype, steps
        self.computed: Tensor | None = None  # Kept, since the model may change it in place.

    def can_fuse(self) -> bool:
        """Whether a step or a loss that follows now can be merged with the head."""
        return (
            self.computed is None
            and torch.is_grad_enabled() == self.head_call.call.grad_enabled
            # This is for the probe, which runs without gradients, as an autograd.Function does.
            and (torch.compiler.is_compiling() or not _is_in_autograd_function())
        )

    def scale_and_cap(self) -> tuple[float, float | None]:
        """The steps as scale * x, or as cap * tanh(scale * x / cap) if one of them is a tanh."""
        before_tanh, factor = None, 1.0
        for method, arguments in self.steps:
            if method == "mul":
                factor = factor * arguments[0]
            elif method == "div":
                factor = factor / arguments[0]
            elif method == "tanh":
                before_tanh, factor = factor, 1.0
        return (factor, None) if before_tanh is None else (before_tanh * factor, factor)

    def compute(self) -> Tensor:
        head_call = self.head_call
        if self.computed is None:
            with torch.set_grad_enabled(head_call.call.grad_enabled), head_call.autocasting():
                logits = torch.nn.functional.linear(
                    head_call.hidden, head_call.weight, head_call.bias
                )
                for method, arguments in self.steps:
                    logits = getattr(logits, method)(*arguments)
            self.computed = logits
        return self.computed

    @property
    def shape(self) -> torch.Size:
        if self.computed is not None:
            return self.computed.shape
        return torch.Size((*self.head_call.hidden.shape[:-1], self.head_call.weight.shape[0]))

    @property
    def device(self) -> torch.device:
        return self.head_call.hidden.device

    def dim(self) -> int:
        return len(self.shape)

    ndim = property(dim)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __mul__(self, other: Any) -> Any:
        return self._then("mul", other) if self._can_scale(other) else real(self) * real(other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._then("div", other) if self._can_scale(other) else real(self) / real(other)

    def __imul__(self, other: Any) -> Any:
        return self._scale_in_place("mul", other)

    def __itruediv__(self, other: Any) -> Any:
        return self._scale_in_place("div", other)

    def tanh(self) -> Any:
        is_first = self.can_fuse() and self.scale_and_cap()[1] is None
        return self._then("tanh") if is_first else real(self).tanh()

    def contiguous(self, **keywords: Any) -> Any:
        return self if self.can_fuse() and not keywords else real(self).contiguous(**keywords)

    def to(self, *args: Any, **keywords: Any) -> Any:
        where = args[0] if len(args) == 1 and not keywords and self.can_fuse() else None
        if where is self.dtype or (isinstance(where, torch.device) and where == self.device):
            return self
        if where is torch.float32:
            return LazyLogits(self.head_call, where, (*self.steps, ("float", ())))
        return real(self).to(*real(args), **keywords)

    def float(self) -> Any:
        return self.to(torch.float32)

    def _can_scale(self, factor: Any) -> bool:
        return isinstance(factor, (int, builtins.float)) and factor > 0 and self.can_fuse()

    def _scale_in_place(self, method: str, factor: Any) -> Any:
        if not self._can_scale(factor):
            return getattr(real(self), f"{method}_")(real(factor))
        self.steps = (*self.steps, (method, (factor,)))
        return self

    def _then(self, method: str, *arguments: Any) -> "LazyLogits":
        return LazyLogits(self.head_call, self.dtype, (*self.steps, (method, arguments)))

    def __getattr__(self, name: str) -> Any:
        # Compilers and copiers look for private names, which must not compute the logits.
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(real(self), name)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.tanh and len(args) == 1 and not kwargs:
            return args[0].tanh()
        return func(*real(args), **{name: real(value) for name, value in (kwargs or {}).items()})


def _on_real_logits(name: str) -> Callable[..., Any]:
    return lambda logits, *args: getattr(real(logits), name)(*real(args))


# Python looks for operators on the class, past __getattr__.
for _name in (
    *("add", "radd", "iadd", "sub", "rsub", "isub", "rtruediv"),
    *("pow", "rpow", "ipow", "matmul", "rmatmul", "mod", "floordiv", "neg", "pos", "abs"),
    *("eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem", "len", "iter", "bool"),
):
    setattr(LazyLogits, f"__{_name}__", _on_real_logits(f"__{_name}__"))


def real(value: Any) -> Any:
    """`value` with real logits in place of lazy ones, also within a list or a tuple."""
    if type(value) in (list, tuple):
        return type(value)([real(item) for item in value])
    if not isinstance(value, LazyLogits):
        return value
    call = value.head_call.call
    if call.grad_enabled and _is_in_autograd_function():
        # Autograd has taken the lazy logits for a constant, so their gradient would be lost.
        raise _needs_real_logits("hands its logits to an autograd.Function")
    if call.has_ended and value.computed is None:
        # The head's weight may have changed since.
        raise _needs_real_logits("keeps its logits beyond the call")
    if call.reason is None:
        call.reason = (
            "the model uses the logits outside its loss_function"
            if call.fused
            else "the model does more to its logits than scale, cap and pass them to loss_function"
        )
    return value.compute()


def _needs_real_logits(action: str) -> RuntimeError:
    return RuntimeError(
        f"hf.patch: the model {action}, which it did not do when it was patched. "
        'Call lk.hf.patch(model, logits="always"), or lk.hf.unpatch(model).'
    )


def _is_in_autograd_function() -> bool:
    """Function.forward disables both reverse and forward mode; torch.no_grad only reverse mode."""
    return not (
        torch.is_grad_enabled()
        or torch._C._is_fwd_grad_enabled()
        or torch.is_inference_mode_enabled()
    )
