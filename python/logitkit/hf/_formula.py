"""Logits as a formula of the head's operands, and the operations that such a formula can absorb."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitkit._torch.tensors import PLAIN_TYPES
from logitkit.hf import _sharded

_WHOLE = slice(None)


class Formula(NamedTuple):
    """x = scale * (hidden @ weight.T + bias). The logits are x, or cap * tanh(x / cap)."""

    hidden: Tensor
    weight: Tensor  # A DTensor under tensor parallelism, as is the bias.
    bias: Tensor | None
    dtype: torch.dtype
    autocast: torch.dtype | None  # As it was when the model called the head.
    scale: float = 1.0
    cap: float | None = None

    def shape(self) -> tuple[int, ...]:
        return (*self.hidden.shape[:-1], self.weight.shape[0])

    def autocasting(self) -> torch.autocast:
        return torch.autocast(self.hidden.device.type, self.autocast, self.autocast is not None)

    def compute(self) -> Tensor:
        linear = torch.nn.functional.linear if type(self.weight) in PLAIN_TYPES else _sharded.linear
        with self.autocasting():
            logits = linear(self.hidden, self.weight, self.bias).to(self.dtype)
        if self.cap is not None:
            return self.cap * torch.tanh(logits * (self.scale / self.cap))
        return logits if self.scale == 1 else logits * self.scale


# Each step has the arguments of the torch function that it stands for, with a formula in place of
# the logits. It returns the formula of the result, or None if there is none.


def _mul(logits: Formula, factor: Any) -> Formula | None:
    if not isinstance(factor, (int, float)) or not 1e-30 < factor < 1e30:
        return None
    cap = None if logits.cap is None else logits.cap * factor
    return logits._replace(scale=logits.scale * factor, cap=cap)


def _div(logits: Formula, divisor: Any) -> Formula | None:
    return _mul(logits, 1 / divisor) if isinstance(divisor, (int, float)) and divisor > 0 else None


def _tanh(logits: Formula) -> Formula | None:
    return logits._replace(cap=1.0) if logits.cap is None else None


def _add(logits: Formula, bias: Any) -> Formula | None:
    hidden, weight = logits.hidden, logits.weight
    if (
        type(bias) not in (*PLAIN_TYPES, torch.nn.Buffer)  # The compiler's type for a buffer.
        or type(weight) not in PLAIN_TYPES
        or logits.scale != 1
        or logits.cap is not None
        or not 0 < bias.dim() <= hidden.dim()
        or not bias.shape[-1] == bias.numel() == weight.shape[0]
        or (bias.dtype, bias.device) != (weight.dtype, weight.device)
    ):
        return None
    total = bias.flatten().clone() if logits.bias is None else logits.bias + bias.flatten()
    return logits._replace(bias=total, dtype=torch.promote_types(logits.dtype, bias.dtype))


def _to(logits: Formula, where: Any) -> Formula | None:
    if isinstance(where, torch.device):
        return logits if where == logits.hidden.device else None
    if where is logits.dtype:
        return logits
    return logits._replace(dtype=where) if where is torch.float32 else None


def _float(logits: Formula) -> Formula | None:
    return _to(logits, torch.float32)


def _contiguous(logits: Formula) -> Formula:
    return logits


def _reshape(logits: Formula, *sizes: Any) -> Formula | None:
    shape = sizes[0] if len(sizes) == 1 else sizes
    if not isinstance(shape, (tuple, list)) or not shape or shape[-1] != logits.weight.shape[0]:
        return None
    return logits._replace(hidden=logits.hidden.reshape(*shape[:-1], logits.hidden.shape[-1]))


def _flatten(logits: Formula, first: Any, last: Any) -> Formula | None:
    if last in (-1, logits.hidden.dim() - 1):
        return None
    return logits._replace(hidden=logits.hidden.flatten(first, last))


def _index(logits: Formula, key: Any) -> Formula | None:
    """Selects tokens, and may drop the last classes, which pad the vocabulary."""
    parts, axes = key if isinstance(key, tuple) else (key,), logits.hidden.dim()
    if not all(part is ... or isinstance(part, slice) or type(part) is int for part in parts):
        return None
    if len(parts) < axes and not any(part is ... for part in parts):
        parts = (*parts, ..., _WHOLE)
    classes = parts[-1]
    if not isinstance(classes, slice) or classes.start is not None or classes.step is not None:
        return None
    logits = logits._replace(hidden=logits.hidden[(*parts[:-1], _WHOLE)])
    if classes.stop is None:
        return logits
    if type(logits.weight) not in PLAIN_TYPES:
        return None
    bias = None if logits.bias is None else logits.bias[classes]
    return logits._replace(weight=logits.weight[classes], bias=bias)


# Each step, its number of arguments after the logits (None for any), and its functions.
_STEPS: tuple[tuple[Callable[..., Formula | None], int | None, tuple[object, ...]], ...] = (
    (_mul, 1, (Tensor.mul, Tensor.__mul__, Tensor.__rmul__, torch.mul, Tensor.mul_)),
    (_div, 1, (Tensor.div, Tensor.__truediv__, torch.div, Tensor.div_)),
    (_tanh, 0, (Tensor.tanh, torch.tanh)),
    (_add, 1, (Tensor.add, Tensor.__add__, torch.add)),
    (_to, 1, (Tensor.to,)),
    (_float, 0, (Tensor.float,)),
    (_contiguous, 0, (Tensor.contiguous,)),
    (_reshape, None, (Tensor.view, Tensor.reshape)),
    (_flatten, 2, (Tensor.flatten,)),
    (_index, 1, (Tensor.__getitem__,)),
)
CASTS = (Tensor.to, Tensor.float)
IN_PLACE = (Tensor.mul_, Tensor.div_)

# These do not read the values, so lazy logits answer them and stay lazy.
METADATA = (
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
    *(
        getattr(Tensor, name).__get__
        for name in ("shape", "ndim", "dtype", "device", "is_cpu", "is_cuda", "requires_grad")
    ),
)


def after(logits: Formula, func: object, args: tuple[Any, ...]) -> Formula | None:
    """The formula of `func(logits, *args)`, or None."""
    for step, count, functions in _STEPS:
        if func in functions and count in (None, len(args)):
            return step(logits, *args)
    return None
