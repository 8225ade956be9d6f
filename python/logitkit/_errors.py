"""The exceptions that logitkit raises. Each is also the builtin that Python would raise."""

import builtins
from typing import TypeVar


class Error(Exception):
    """The base of every logitkit error, with the facts of its message as fields.

    `position` is that of `value` within the argument, and `bound` the size that an id had to stay
    below. Fields that do not apply are empty or None.
    """

    __module__ = "logitkit"

    def __init__(
        self,
        message: str,
        op: str = "",
        argument: str = "",
        position: tuple[int, ...] = (),
        value: object = None,
        bound: int | None = None,
    ) -> None:
        super().__init__(message)
        self.op = op
        self.argument = argument
        self.position = position
        self.value = value
        self.bound = bound


class IndexError(Error, builtins.IndexError):
    """An id outside its range."""

    __module__ = "logitkit"


class TypeError(Error, builtins.TypeError):
    """An argument of the wrong type or dtype."""

    __module__ = "logitkit"


class ValueError(Error, builtins.ValueError):
    """A wrong shape, option or device, or logits unfit to sample."""

    __module__ = "logitkit"


class DeviceError(Error, RuntimeError):
    """A failure of the GPU or its runtime, or a build without CUDA."""

    __module__ = "logitkit"


_Error = TypeVar("_Error", bound=Error)


def refusal(kind: type[_Error], op: str, argument: str, value: object, why: str) -> _Error:
    """An error that reads "<op>: <argument> <why>"."""
    return kind(f"{op}: {argument} {why}", op, argument, value=value)
