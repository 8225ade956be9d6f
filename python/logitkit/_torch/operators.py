"""Registers operators with torch, and calls them past its dispatcher where nothing needs it.

The dispatcher costs several small calls' time. The registered operator serves torch.compile,
tracing, tensor subclasses, and tensors that are lazily negated, conjugated or zero.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling

from logitkit import _native
from logitkit._torch import floats, tensors

Operator = Callable[..., Any]

# What the extension's `way_of` returns.
_DISPATCHER, _DIRECT, _DIRECT_WITH_AUTOGRAD = range(3)


class Autograd(NamedTuple):
    """The two functions of torch.library's `register_autograd`."""

    save: Callable[[Any, tuple[Any, ...], Any], None]
    differentiate: Callable[..., Any]


def can_call_directly(*arguments: object) -> bool:
    """Whether the tensors among `arguments` are plain, and no gradient is to be recorded."""
    return not is_compiling() and _native.way_of(arguments) == _DIRECT


def define(
    name: str,
    run: Operator,
    fake: Operator,
    autograd: Autograd | None = None,
    *,
    schema: str | None = None,
    never_copied: Sequence[int] = (),
) -> Operator:
    """Without `autograd` the results have no gradient, whatever the arguments require."""
    registered = register(name, run, fake, autograd, schema=schema, never_copied=never_copied)
    with_autograd = run if autograd is None else _function(name, run, autograd)

    def detached(*arguments: Any) -> Any:
        return registered(*[one.detach() if torch.is_tensor(one) else one for one in arguments])

    dispatched = detached if autograd is None else registered

    def call(*arguments: Any) -> Any:
        way = _DISPATCHER if is_compiling() else _native.way_of(arguments)
        if way == _DIRECT:
            return run(*arguments)
        return (dispatched if way == _DISPATCHER else with_autograd)(*arguments)

    return call


def define_backward(
    name: str, run: Operator, fake: Operator, op: str, *, schema: str | None = None
) -> Operator:
    """The backward operator of `op`. Its arguments come from autograd, so none has been checked."""
    return define(name, _with_readable_arguments(run, schema), fake, once_only(op), schema=schema)


def register(
    name: str,
    run: Operator,
    fake: Operator,
    autograd: Autograd | None = None,
    *,
    schema: str | None = None,
    mutates: Sequence[str] = (),
    never_copied: Sequence[int] = (),
) -> Any:
    """The operator as torch knows it, which always goes through the dispatcher.

    `run` gets an aligned copy of a misaligned tensor, unless `never_copied` has its index.
    """
    run = _with_readable_arguments(run, schema, never_copied)

    def custom_op(name: str, schema: str | None, *tags: torch.Tag) -> Any:
        operator = torch.library.custom_op(
            f"logitkit::{name}", run, mutates_args=mutates, schema=schema, tags=tags
        )
        _keep_registered_at_exit(operator)
        operator.register_fake(fake)
        if autograd is not None:
            operator.register_autograd(autograd.differentiate, setup_context=autograd.save)
        return operator

    usual, places = custom_op(name, schema), floats.places_in(schema)
    if schema is None or not places:
        return usual
    # A CUDA graph would replay the floats that were read when it was captured.
    changing = custom_op(
        f"{name}_changing_floats", floats.tensor_schema(schema), torch.Tag.cudagraph_unsafe
    )

    def call(*arguments: Any) -> Any:
        for i in places:
            # Backward is given the tensors that forward was given.
            if isinstance(arguments[i], Tensor) or floats.is_changing(arguments[i]):
                return changing(*floats.with_tensors(arguments, places))
        return usual(*arguments)

    return call


def once_only(op: str) -> Autograd:
    """For a backward operator of `op`: differentiating it is an error."""

    def refuse(*_: Any) -> NoReturn:
        raise RuntimeError(f"{op}: double backward is not supported.")

    return Autograd(lambda *_, **__: None, refuse)


def _keep_registered_at_exit(operator: Any) -> None:
    """torch would free the operator in an exit function, while daemon threads may still call it."""
    for reference in weakref.getweakrefs(getattr(operator, "_lib", None)):
        if isinstance(reference.__callback__, weakref.finalize):
            reference.__callback__.atexit = False


def _with_readable_arguments(
    run: Operator, schema: str | None, never_copied: Sequence[int] = ()
) -> Operator:
    """`run`, after aligning its tensors and turning those that stand for floats into numbers."""
    places = floats.places_in(schema)

    @functools.wraps(run)  # Without a schema, torch reads the signature.
    def prepared(*arguments: Any) -> Any:
        readable = list(arguments)
        for i, one in enumerate(arguments):
            if isinstance(one, Tensor) and i not in never_copied:
                readable[i] = one.item() if i in places else tensors.aligned(one)
        return run(*readable)

    return prepared


def _function(name: str, run: Operator, autograd: Autograd) -> Operator:
    save = autograd.save

    def forward(ctx: Any, *arguments: Any) -> Any:
        results = run(*arguments)
        save(ctx, arguments, results)
        return results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(autograd.differentiate)}
    # The name shows in a result's grad_fn.
    function: Any = type(f"Logitkit_{name}_", (torch.autograd.Function,), methods)
    apply: Operator = function.apply
    return apply
