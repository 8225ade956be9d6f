"""Lets a float argument change from call to call under torch.compile, without compiling again.

Once a float has changed, the compiler traces it as a symbol. It can keep that symbol in arithmetic
on tensors, but as a custom operator's argument it fixes the value and compiles again for the next.
So a changing float is multiplied into a float64 tensor on the CPU, and the operator gets that.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling


def is_changing(value: object) -> bool:
    """Whether `value` is a float that the compiler traces as a symbol, or nested lists with one."""
    if not is_compiling():
        return False
    # This imports SymPy, which a program that compiles nothing should not wait for.
    from torch.fx.experimental.symbolic_shapes import has_static_value

    if isinstance(value, (list, tuple)):
        return any(is_changing(entry) for entry in value)
    return type(value) is float and not has_static_value(value)


def as_tensor(value: object) -> Tensor:
    """A number, or nested lists of numbers, as float64 on the CPU."""
    if isinstance(value, (list, tuple)):
        return torch.stack([as_tensor(entry) for entry in value])
    assert isinstance(value, (int, float))
    return torch.ones((), dtype=torch.float64, device="cpu") * value


def with_tensors(arguments: Sequence[object], places: Sequence[int]) -> list[object]:
    """`arguments` with a tensor in place of each number at `places`."""
    return [
        as_tensor(one) if i in places and isinstance(one, (int, float)) else one
        for i, one in enumerate(arguments)
    ]
