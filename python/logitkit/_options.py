"""Turns keyword arguments into the plain numbers that the extension takes.

Only their types are checked here. Their ranges are checked once, in C++.
"""

import operator

from logitkit import _errors, _masked


def integer(op: str, name: str, value: object, bits: int = 64) -> int:
    if type(value) is int and -(1 << 31) <= value < 1 << 31:
        return value
    _masked.refuse(op, name, value)
    try:
        whole = value if isinstance(value, int) else operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        why = f"is {value!r}, but must be an integer."
        raise _errors.refusal(_errors.TypeError, op, name, value, why) from None
    if not -(1 << bits - 1) <= whole < 1 << bits - 1:
        why = f"is {whole}, which does not fit in int{bits}."
        raise _errors.refusal(_errors.ValueError, op, name, whole, why)
    return whole + 0  # Turns a bool into an int.


def number(op: str, name: str, value: object) -> float:
    if type(value) is float:
        return value
    _masked.refuse(op, name, value)
    if getattr(value, "requires_grad", False):
        why = "requires a gradient, which is not computed. Detach it, or apply it to the logits."
        raise _errors.refusal(_errors.ValueError, op, name, None, why)
    try:
        if not isinstance(value, (str, bytes)):
            return float(value)  # type: ignore[arg-type]
    except (TypeError, ValueError, OverflowError, RuntimeError):
        pass
    why = f"is {value!r}, but must be a number."
    raise _errors.refusal(_errors.TypeError, op, name, value, why)
