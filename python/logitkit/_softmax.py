"""softmax, log_softmax and logsumexp."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from logitkit import _arrays, _fakes
from logitkit._arrays import Array
from logitkit._definition import Arguments, Gradients
from logitkit._kinds import AXIS, FLAG, FLOATS, Kind
from logitkit._operator import OneResult, Operator

if TYPE_CHECKING:
    from torch import Tensor


def softmax(input: Array, dim: int = -1) -> Array:
    """Probabilities along `dim`, as torch.softmax. Gradients flow.

    -inf has probability 0. A row that holds NaN or +inf, or nothing but -inf, becomes NaN.
    """
    return _SOFTMAX.entry()(input, dim=dim)


def log_softmax(input: Array, dim: int = -1) -> Array:
    """The logarithm of `softmax`, accurate also where a probability is close to 1."""
    return _LOG_SOFTMAX.entry()(input, dim=dim)


def logsumexp(input: Array, dim: int = -1, keepdim: bool = False) -> Array:
    """log(sum(exp(input))) along `dim`, as torch.logsumexp. Gradients flow."""
    return _LOGSUMEXP.entry()(input, dim=dim, keepdim=keepdim)


def _autocast(input: "Tensor", **_: object) -> Arguments:
    """PyTorch's autocast runs these in float32 on a GPU, and leaves them alone on a CPU."""
    widens = not input.is_cpu and input.is_floating_point() and input.itemsize == 2
    return {"input": input.float()} if widens and _arrays.is_autocasting(input) else {}


def _fake_logsumexp(input: "Tensor", dim: int, keepdim: bool, **_: object) -> "Tensor":
    return _fakes.empty(input, _fakes.reduced(input.shape, dim, keepdim))


def _define(name: str, fake: Callable[..., object], **more: Kind) -> Operator[OneResult]:
    # Backward reads the input and not the result, which callers may change in place.
    parameters = {"input": FLOATS, "dim": AXIS, **more}
    gradients = Gradients(["input"])
    return Operator(name, parameters, ["out"], fake, gradients, prepare=_autocast, autocast_bytes=2)


_SOFTMAX = _define("softmax", _fakes.empty_like)
_LOG_SOFTMAX = _define("log_softmax", _fakes.empty_like)
_LOGSUMEXP = _define("logsumexp", _fake_logsumexp, keepdim=FLAG)
