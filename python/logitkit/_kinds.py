"""The kinds of an operator's parameters, and how each converts what a user may pass.

Only types are checked here. Ranges and shapes are checked once, in C++.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from logitkit import _arrays, _errors, _options

# Takes the operator's name, the argument's name and its value.
Convert: TypeAlias = Callable[[str, str, object], object]


class Kind(NamedTuple):
    """What one parameter takes.

    Attributes:
        form: What the extension reads: "array", "output", "integer", "axis" (an int32), "number",
            "flag", "text", "dtype" or "any".
        convert: Makes that form of a value. For an array it makes a NumPy array.
        simplify: Runs before `convert`, for an array. It may return None, or one number.
        number_form: The form of that number, if the parameter may be one.
        label: The name in errors, if it is not the parameter's.
        is_constant: Whether a tensor that requires a gradient is an error.
        needs_alignment: Whether a misaligned tensor must be copied.
    """

    form: str
    convert: Convert
    is_optional: bool = False
    simplify: Convert | None = None
    number_form: str | None = None
    label: str | None = None
    is_constant: bool = False
    needs_alignment: bool = True


def optional(kind: Kind) -> Kind:
    return kind._replace(is_optional=True)


def unchanged(op: str, name: str, value: object) -> object:
    return value


def _int32(op: str, name: str, value: object) -> int:
    return _options.integer(op, name, value, bits=32)


def _axis(op: str, name: str, value: object) -> int:
    if isinstance(value, bool):
        why = f"is {value}, but must be an integer."
        raise _errors.refusal(_errors.TypeError, op, name, value, why)
    return _int32(op, name, value)


def _flag(op: str, name: str, value: object) -> bool:
    return bool(value)


def _reduction(op: str, name: str, value: object) -> str:
    if isinstance(value, str):
        return value
    why = f'is {value!r}, but must be "none", "mean" or "sum".'
    raise _errors.refusal(_errors.ValueError, op, name, value, why)


def _python_number(op: str, name: str, value: object) -> object:
    return float(value) if isinstance(value, (np.integer, np.floating)) else value


# Arrays. They differ in the dtype that a list gets.
ARRAY = Kind("array", _arrays.as_array)
FLOATS = Kind("array", _arrays.as_floats)
IDS = Kind("array", _arrays.as_ids)
MASK = Kind("array", _arrays.as_mask)
NUMBER_OR_FLOATS = FLOATS._replace(simplify=_python_number, number_form="number")
OUTPUT = Kind("output", _arrays.as_output, is_optional=True, needs_alignment=False)

# Settings. AXIS refuses a bool, which was probably meant for `keepdim`.
INTEGER = Kind("integer", _options.integer)
INT32 = Kind("axis", _int32)
AXIS = Kind("axis", _axis)
NUMBER = Kind("number", _options.number)
FLAG = Kind("flag", _flag)
REDUCTION = Kind("text", _reduction)
FLOAT_DTYPE = Kind("dtype", _arrays.float_dtype, is_optional=True)
ANYTHING = Kind("any", unchanged, is_optional=True)

# Those that every form of cross-entropy has.
LOSS_PARAMETERS = {
    "target": IDS,
    "weight": optional(FLOATS)._replace(is_constant=True),
    "normalizer": optional(NUMBER_OR_FLOATS)._replace(is_constant=True),
    "ignore_index": INTEGER,
    "reduction": REDUCTION,
    "label_smoothing": NUMBER,
    "logit_scale": NUMBER,
    "softcap": optional(NUMBER),
    "z_loss": NUMBER,
    "out_dtype": FLOAT_DTYPE,
}
