"""Lets a float argument change from call to call under torch.compile, without compiling again.

Once a float has changed, the compiler traces it as a symbol. It can keep that symbol in arithmetic
on tensors, but as a custom operator's argument it fixes the value and compiles again for the next.
So a changing float is multiplied into a float64 tensor on the CPU, and the operator gets that.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

_FLOAT_TYPE = re.compile(r"\b(?:float|Scalar)(?=\?? )")


def places_in(schema: str | None) -> tuple[int, ...]:
    """The indices of a schema's arguments that are floats."""
    arguments = (schema or "").partition(") ->")[0].split(", ")
    return tuple(i for i, argument in enumerate(arguments) if _FLOAT_TYPE.search(argument))


def tensor_schema(schema: str) -> str:
    """`schema` with a tensor in place of each float."""
    return _FLOAT_TYPE.sub("Tensor", schema)


def is_changing(value: object) -> bool:
    """Whether `value` is a float that the compiler traces as a symbol, or nested lists with one."""
    if not is_compiling():
        return False
    # This imports SymPy, which a program that compiles nothing should not wait for.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if isinstance(value, (list, tuple)):
        return any(is_changing(entry) for entry in value)
    return type(value) is float and not has_static_value(value)


def as_tensor(value: Any) -> Tensor:
    """A number, or nested lists of numbers, as float64 on the CPU."""
    if isinstance(value, (list, tuple)):
        return torch.stack([as_tensor(entry) for entry in value])
    product: Tensor = torch.ones((), dtype=torch.float64, device="cpu") * value
    return product


def with_tensors(arguments: Sequence[Any], places: Sequence[int]) -> list[Any]:
    """`arguments` with a tensor in place of each number at `places`."""
    return [
        as_tensor(one) if i in places and isinstance(one, (int, float)) else one
        for i, one in enumerate(arguments)
    ]
