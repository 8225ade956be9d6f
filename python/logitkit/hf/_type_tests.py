"""Finds code that asks whether an object is a tensor, without running it.

Lazy logits would answer no, and cannot notice the question. The probe compares results only for
the code that runs on its two tokens, so a test that a model makes from some later step on must be
found by reading. transformers' own models have none that depends on the step, and are not read.
"""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

_LIBRARIES = ("torch", "transformers", "logitkit", "builtins")


def find(model: Any) -> str | None:
    """The name of a function that may see the model's logits and tests for tensors, if any."""
    backbone = set(model.base_model.modules()) - {model}
    classes = {kind for one in model.modules() if one not in backbone for kind in type(one).__mro__}
    members = [one for kind in classes if _is_own(kind) for one in vars(kind).values()]
    waiting = [getattr(one, "__func__", one) for one in members if inspect.isroutine(one)]
    seen = set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if not isinstance(function, FunctionType) or function in seen or not _is_own(function):
            continue
        seen.add(function)
        names = set(_names(function.__code__))
        if "is_tensor" in names or ("Tensor" in names and names & {"isinstance", "type"}):
            return function.__qualname__
        called = map(function.__globals__.get, names)
        waiting += [one for one in called if isinstance(one, FunctionType)]
    return None


def _is_own(definition: type | FunctionType) -> bool:
    return str(definition.__module__).partition(".")[0] not in _LIBRARIES


def _names(code: CodeType) -> Iterator[str]:
    """The globals and attributes that `code` and the functions within it refer to."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
