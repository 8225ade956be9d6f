"""Registers a Definition with torch's dispatcher, as the custom operator logitkit::<name>."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from logitkit._definition import Arguments, Definition
from logitkit._kinds import Kind
from logitkit._torch import derivatives, floats, tensors

_SCHEMA_TYPES = {
    "array": "Tensor",
    "output": "Tensor(a!)",
    "integer": "SymInt",
    "axis": "int",
    "number": "Scalar",
    "flag": "bool",
    "text": "str",
    "dtype": "ScalarType",
    "any": "SymInt[]",
}


def register(
    definition: Definition,
    save: Callable[..., None] | None = None,
    differentiate: Callable[..., object] | None = None,
    run_with_formula: Callable[[Arguments], object] | None = None,
) -> Callable[..., object]:
    """Returns a function that takes the arguments by position and calls the registered operator.

    An operator with numbers among its settings is registered a second time, with tensors in their
    place, for numbers that change between compiled calls (floats.py).
    `run_with_formula` serves the calls whose derivatives `save` and `differentiate` cannot give.
    """
    usual = _register(definition, False, save, differentiate, run_with_formula)
    kinds = definition.parameters.values()
    places = [i for i, kind in enumerate(kinds) if kind.form == "number"]
    if not places:
        return usual
    changing = _register(definition, True, save, differentiate, run_with_formula)

    def call(*values: object) -> object:
        for i in places:
            # Backward is given the tensors that forward was given.
            if isinstance(values[i], Tensor) or floats.is_changing(values[i]):
                return changing(*floats.with_tensors(values, places))
        return usual(*values)

    return call


def without_absent(results: object) -> object:
    """Puts None in the place of each result that a registered operator has left out.

    Such an operator must return a tensor for every result, so it returns an empty int8 tensor for
    an absent one. No operator with several results has a real result of that dtype.
    """
    if not isinstance(results, tuple):
        return results
    return tuple(None if result.dtype == torch.int8 else result for result in results)


def _with_absent(results: object, first: object) -> object:
    if not (isinstance(results, tuple) and isinstance(first, Tensor)):
        return results
    return tuple(first.new_empty(0, dtype=torch.int8) if x is None else x for x in results)


def _register(
    definition: Definition,
    has_changing_floats: bool,
    save: Callable[..., None] | None,
    differentiate: Callable[..., object] | None,
    run_with_formula: Callable[[Arguments], object] | None,
) -> Callable[..., object]:
    parameters = definition.parameters

    def run(*values: object) -> object:
        readable = [
            tensors.aligned(value) if kind.needs_alignment and isinstance(value, Tensor) else value
            for value, kind in zip(values, parameters.values(), strict=True)
        ]
        return _with_absent(definition.run(*readable), values[0])

    def fake(*values: object) -> object:
        assert definition.fake is not None
        results = definition.fake(**dict(zip(parameters, values, strict=True)))
        return _with_absent(results, values[0])

    def setup_context(ctx: object, inputs: Sequence[object], output: object) -> None:
        assert save is not None
        save(ctx, inputs, without_absent(output))

    arguments = [f"{_schema_type(v, has_changing_floats)} {k}" for k, v in parameters.items()]
    returns = ", ".join(["Tensor"] * len(definition.results))
    operator = torch.library.custom_op(
        f"logitkit::{definition.name}{'_changing_floats' * has_changing_floats}",
        run,
        mutates_args=[name for name, kind in parameters.items() if kind.form == "output"],
        schema=f"({', '.join(arguments)}) -> ({returns})",
        # A CUDA graph would replay the floats that were read when it was captured.
        tags=[torch.Tag.cudagraph_unsafe] if has_changing_floats else [],
    )
    operator.register_fake(fake)
    operator.register_vmap(functools.partial(_for_each_example, operator))
    if differentiate is not None:
        operator.register_autograd(differentiate, setup_context=setup_context)
    if run_with_formula is not None:
        _divert_transforms(operator, list(parameters), run_with_formula)
    if not definition.results:  # A compiler would otherwise remove the call.
        operator.register_effect(EffectType.ORDERED)
    _keep_registered_at_exit(operator)
    return operator


def _divert_transforms(
    operator: Any, names: Sequence[str], run_with_formula: Callable[[Arguments], object]
) -> None:
    """An exported program calls the operator itself, where torch would drop every tangent."""

    def autograd(usual: Any, keyset: object, *values: object) -> object:
        if not derivatives.are_wanted_of(values):
            return usual.call_boxed(keyset, *values)
        return _with_absent(run_with_formula(dict(zip(names, values, strict=True))), values[0])

    for key in "AutogradCPU", "AutogradCUDA", "AutogradMPS":
        kernel = functools.partial(autograd, torch.library.get_kernel(operator._qualname, key))
        operator._lib.impl(operator._name, kernel, key, with_keyset=True)


def _for_each_example(
    operator: Callable[..., Any], batch: Any, axes: Sequence[object], *values: Any
) -> tuple[object, object]:
    """The rule for vmap: a call for each example, so that each has its own reduction and errors."""

    def example(value: Tensor, axis: int, i: int) -> Tensor:
        if batch.batch_size == 0:  # One example of zeros tells the shapes of the results.
            return value.new_zeros(value.shape[:axis] + value.shape[axis + 1 :])
        return value.select(axis, i)

    def stacked(parts: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(parts))[: batch.batch_size]

    pairs = list(zip(values, axes, strict=True))
    calls = [
        operator(*[example(x, axis, i) if isinstance(axis, int) else x for x, axis in pairs])
        for i in range(max(batch.batch_size, 1))
    ]
    if isinstance(calls[0], tuple):
        return tuple(map(stacked, zip(*calls, strict=True))), 0
    return (None, None) if calls[0] is None else (stacked(calls), 0)


def _schema_type(kind: Kind, has_changing_floats: bool) -> str:
    form = "array" if has_changing_floats and kind.form == "number" else kind.form
    return _SCHEMA_TYPES[form] + "?" * (kind.is_optional or kind.number_form is not None)


def _keep_registered_at_exit(operator: object) -> None:
    """torch would free the operator in an exit function, while daemon threads may still call it."""
    for reference in weakref.getweakrefs(getattr(operator, "_lib", None)):
        if isinstance(reference.__callback__, weakref.finalize):
            reference.__callback__.atexit = False
