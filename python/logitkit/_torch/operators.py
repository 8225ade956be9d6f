"""Registers operators with torch, and calls them past its dispatcher where nothing needs it.

The dispatcher costs several small calls' time. The registered operator serves torch.compile,
tracing, tensor subclasses, and tensors that are lazily negated, conjugated or zero.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.compiler import is_compiling

from logitkit import _native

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
) -> Operator:
    """Without `autograd` the results have no gradient, whatever the arguments require."""
    registered = register(name, run, fake, autograd, schema=schema)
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


def register(
    name: str,
    run: Operator,
    fake: Operator,
    autograd: Autograd | None = None,
    *,
    schema: str | None = None,
    mutates: Sequence[str] = (),
) -> Any:
    """The operator as torch knows it, which always goes through the dispatcher."""
    operator = torch.library.custom_op(
        f"logitkit::{name}", run, mutates_args=mutates, schema=schema
    )
    operator.register_fake(fake)
    if autograd is not None:
        operator.register_autograd(autograd.differentiate, setup_context=autograd.save)
    return operator


def once_only(op: str) -> Autograd:
    """For a backward operator of `op`: differentiating it is an error."""

    def refuse(*_: Any) -> NoReturn:
        raise RuntimeError(f"{op}: double backward is not supported.")

    return Autograd(lambda *_, **__: None, refuse)


def _function(name: str, run: Operator, autograd: Autograd) -> Operator:
    save = autograd.save

    def forward(ctx: Any, *arguments: Any) -> Any:
        results = run(*arguments)
        save(ctx, arguments, results)
        # Autograd records tensors only in a tuple.
        return tuple(results) if type(results) is list else results

    methods = {"forward": staticmethod(forward), "backward": staticmethod(autograd.differentiate)}
    # The name shows in a result's grad_fn.
    function: Any = type(f"Logitkit_{name}_", (torch.autograd.Function,), methods)
    apply: Operator = function.apply
    return apply
