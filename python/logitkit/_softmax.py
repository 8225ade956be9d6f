"""softmax, log_softmax and logsumexp."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from logitkit import _arrays, _errors, _fakes, _operands
from logitkit._arrays import Array, DTypeLike, Field
from logitkit._definition import Arguments, Gradients
from logitkit._kinds import AXIS, FLAG, FLOATS, Kind
from logitkit._operator import OneResult, Operator

if TYPE_CHECKING:
    from torch import Tensor


def softmax(input: Array, dim: int = -1, dtype: DTypeLike = None) -> Array:
    """Probabilities along `dim`, as torch.softmax. Gradients flow.

    -inf has probability 0. A row that holds NaN or +inf, or nothing but -inf, becomes NaN. With
    `dtype` the input, which may then hold integers, is first cast to it.
    """
    if dtype is not None:
        return _in_dtype(_SOFTMAX, input, dim, dtype)
    return _SOFTMAX.entry()(input, dim=dim)


def log_softmax(input: Array, dim: int = -1, dtype: DTypeLike = None) -> Array:
    """The logarithm of `softmax`, accurate also where a probability is close to 1."""
    if dtype is not None:
        return _in_dtype(_LOG_SOFTMAX, input, dim, dtype)
    return _LOG_SOFTMAX.entry()(input, dim=dim)


def logsumexp(input: Array, dim: int | Sequence[int] = -1, keepdim: bool = False) -> Array:
    """log(sum(exp(input))) along one axis or several, as torch.logsumexp. Gradients flow.

    Integers give torch's default dtype, or NumPy's float64.
    """
    try:
        return _LOGSUMEXP.entry()(input, dim=dim, keepdim=keepdim)
    except _errors.TypeError:
        pass  # The kernel refuses integers, which `fallback` serves.
    return _LOGSUMEXP.fallback(input, dim=dim, keepdim=keepdim)


def _in_dtype(operator: Operator[OneResult], input: Array, dim: int, dtype: object) -> Array:
    op = operator.definition.op
    array = _operands.accept(op, "input", input)
    if _arrays.is_tensor(array):
        import logitkit._torch.tensors as tensors

        dtype = tensors.float_dtype(op, "dtype", dtype)
    else:
        dtype = _arrays.float_dtype(op, "dtype", dtype)
    if _operands.holds_floats(array) or _operands.holds_integers(array):
        array = _operands.cast(array, dtype)
    # Autocast may have widened the result.
    result: Array = _operands.cast(operator.entry()(array, dim=dim), dtype)
    return result


def _compose_logsumexp(operator: Operator[OneResult], input: Field, settings: Arguments) -> Field:
    """Casts integers, and merges several axes into one."""
    dim, keepdim = settings["dim"], settings["keepdim"]
    if _operands.holds_integers(input):
        input = _operands.accept("logsumexp", "input", input)
        dtype = _operands.library(input).get_default_dtype() if _arrays.is_tensor(input) else float
        return operator.entry()(_operands.cast(input, dtype), dim=dim, keepdim=keepdim)
    if not isinstance(dim, (tuple, list)):
        return None
    input = _operands.accept("logsumexp", "input", input)
    axes = _axes(dim, input.ndim)
    kept = [size for axis, size in enumerate(input.shape) if axis not in axes]
    moved = _operands.library(input).moveaxis(input, axes, tuple(range(len(kept), input.ndim)))
    rows = moved.reshape((*kept, math.prod(moved.shape[len(kept) :])))
    result = operator.entry()(rows, dim=-1, keepdim=False)
    shape = [1 if axis in axes else size for axis, size in enumerate(input.shape)]
    return result.reshape(shape) if keepdim else result


def _axes(dims: Sequence[object], rank: int) -> tuple[int, ...]:
    """The axes that `dims` name, in order. As in torch's reductions, none stands for all."""
    count = max(rank, 1)
    axes: list[int] = []
    for i, entry in enumerate(dims):
        dim: int = AXIS.convert("logsumexp", f"dim[{i}]", entry)  # type: ignore[assignment]
        if not -count <= dim < count or dim % count in axes:
            why = f"is {dim}, but must be in [{-count}, {count}) and name its axis only once."
            raise _errors.ValueError(f"logsumexp: dim[{i}] {why}", "logsumexp", "dim", (i,), dim)
        axes.append(dim % count)
    return tuple(axis for axis in range(rank) if axis in axes or not axes)


def _autocast(input: "Tensor", **_: object) -> Arguments:
    """PyTorch's autocast runs these in float32 on a GPU, and leaves them alone on a CPU."""
    widens = not input.is_cpu and input.is_floating_point() and input.itemsize == 2
    return {"input": input.float()} if widens and _arrays.is_autocasting(input) else {}


def _fake_logsumexp(input: "Tensor", dim: int, keepdim: bool, **_: object) -> "Tensor":
    return _fakes.empty(input, _fakes.reduced(input.shape, dim, keepdim))


def _define(
    name: str,
    fake: Callable[..., object],
    compose: Callable[..., object] | None = None,
    **more: Kind,
) -> Operator[OneResult]:
    # Backward reads the input and not the result, which callers may change in place.
    parameters = {"input": FLOATS, "dim": AXIS, **more}
    gradients = Gradients(["input"])
    return Operator(
        name,
        parameters,
        ["out"],
        fake,
        gradients,
        prepare=_autocast,
        autocast_bytes=2,
        compose=compose,
    )


_SOFTMAX = _define("softmax", _fakes.empty_like)
_LOG_SOFTMAX = _define("log_softmax", _fakes.empty_like)
_LOGSUMEXP = _define("logsumexp", _fake_logsumexp, _compose_logsumexp, keepdim=FLAG)
