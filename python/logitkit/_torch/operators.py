"""An operator on tensors: its registration with torch, and its autograd formula.

Plain tensors go past torch's dispatcher, which costs as much as several small calls. The registered
operator serves torch.compile, torch.func, tracing, tensor subclasses, and tensors that are lazily
negated, conjugated or zero. Derivatives other than one backward pass come from derivatives.py.
"""

from collections.abc import Callable, Sequence
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from logitkit import _errors, _fakes, _kinds, _native
from logitkit._definition import Arguments, Definition, Gradients
from logitkit._kinds import Kind
from logitkit._torch import derivatives, registration, tensors
from logitkit._torch.derivatives import Results as Results
from logitkit._torch.derivatives import Tensors as Tensors

_SHAPE = Kind("any", _kinds.unchanged)


class Context(Protocol):
    """Autograd's `ctx`, with the attribute that we add."""

    saved_tensors: Tensors
    needs_input_grad: Sequence[bool]
    settings: Sequence[object]

    def save_for_backward(self, *tensors: object) -> None: ...
    def set_materialize_grads(self, value: bool) -> None: ...
    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...


class TorchOperator:
    """The calls of an operator that the native function passes on."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.registered = None if definition.fake is None else registration.register(definition)

    def accept(self, given: Arguments) -> Arguments:
        arguments = self.definition.accept(given, tensors.accept)
        if self.definition.prepare is not None:
            arguments.update(self.definition.prepare(**arguments))
        return arguments

    def dispatch(self, arguments: Arguments) -> object:
        """Runs a call whose arguments `accept` has converted."""
        values = arguments.values()
        if self.registered is None and torch._C._are_functorch_transforms_active():
            return derivatives.Unwrapped.apply(self.definition.run, *derivatives.detached(values))
        if self.registered is None or (not is_compiling() and _native.are_plain(*values)):
            return self.run(arguments)
        return self.run_registered(self.registered, arguments)

    def run(self, arguments: Arguments) -> object:
        results = self.definition.run(*arguments.values())
        for name, kind in self.definition.arrays.items():
            # Autograd must learn that values which it may have saved are gone.
            if kind.form == "output" and isinstance(written := arguments[name], Tensor):
                torch.autograd.graph.increment_version(written)
        return results

    def run_registered(self, registered: Callable[..., object], arguments: Arguments) -> object:
        # The results have no gradient, whatever the arguments require.
        return registered(*derivatives.detached(arguments.values()))


class DifferentiableOperator(TorchOperator):
    """Derives the backward operator, and the formula that calls it, from `Definition.gradients`."""

    # Whether the native function may record a call itself, without `accept`.
    records_natively = True

    def __init__(self, definition: Definition, gradients: Gradients) -> None:
        self.definition, self.gradients = definition, gradients
        self.backward = _backward_definition(definition, gradients, self._dispatch_backward)
        # torch passes arguments and results by position. These are the positions of the groups.
        self._differentiable = slice(len(gradients.of))
        self._saved = slice(0 if gradients.saves_first else 1, len(definition.arrays))
        self._settings = slice(len(definition.arrays), None)
        self._saved_results = [definition.results.index(x) for x in gradients.saved_results]
        self._num_outputs = 1 + len(gradients.more_results)

        self._formula = derivatives.Formula(definition, gradients)
        self.registered = self._registered_backward = None
        if definition.fake is not None:
            self.registered = registration.register(
                definition, self._setup_context, self._differentiate, self._run_with_formula
            )
            self._registered_backward = registration.register(self.backward)
        self._apply = self._make_function().apply
        if self.records_natively:
            _native.set_recorder(definition.call, self._record)

    def accept(self, given: Arguments) -> Arguments:
        arguments = super().accept(given)
        op = self.definition.op
        if torch.is_grad_enabled():
            for name, kind in self.definition.arrays.items():
                if tensors.requires_grad(arguments[name]):
                    if kind.is_constant and not (
                        name == "weight" and self._learns_weight(arguments)
                    ):
                        why = "requires a gradient, which is not computed. Detach it."
                        raise _errors.refusal(_errors.ValueError, op, name, None, why)
                    arguments["is_recorded"] = True
        return arguments

    def dispatch(self, arguments: Arguments) -> object:
        if derivatives.are_transformed() or self._learns_weight(arguments):
            return self._run_with_formula(arguments)
        return super().dispatch(arguments)

    def _run_with_formula(self, arguments: Arguments) -> object:
        constants = dict(zip(arguments, derivatives.detached(arguments.values()), strict=True))
        # No gradient is wanted of the kernel.
        for name in arguments:
            if name == "is_recorded" or name.endswith("_grad_is_early"):
                constants[name] = False
        results = super().dispatch(constants)
        return self._formula.attach_to_results(arguments, cast(Results, results))

    def _learns_weight(self, arguments: Arguments) -> bool:
        """As in PyTorch, class weights get a gradient if the target holds probabilities."""
        weight, target = arguments.get("weight"), arguments.get("target")
        if weight is None or not torch.is_grad_enabled():
            return False
        is_soft = isinstance(target, Tensor) and target.is_floating_point()
        return is_soft and tensors.requires_grad(weight)

    def run(self, arguments: Arguments) -> object:
        inputs = tuple(arguments.values())
        results = cast(Results, self.definition.run(*inputs))
        return self._record(inputs, results) if arguments["is_recorded"] else results

    def run_registered(self, registered: Callable[..., object], arguments: Arguments) -> object:
        return registered(*arguments.values())

    def save(self, ctx: Context, inputs: Sequence[object], results: Results) -> None:
        saved = inputs[self._saved]
        for i in self._saved_results:
            saved = *saved, results[i]
        ctx.save_for_backward(*saved)
        if self.gradients.saves_first:
            ctx.settings = inputs[self._settings]
        else:
            first: Tensor = inputs[0]  # type: ignore[assignment]
            ctx.settings = (*inputs[self._settings], first.shape, _fakes.axis_order(first))

    def compute_grads(self, ctx: Context, saved: Tensors, upstreams: Tensors) -> Tensors:
        """The gradients of the arguments `gradients.of`. One that is not needed is None."""
        call = self._dispatch_backward if is_dynamo_compiling() else self.backward.call
        if len(self.gradients.of) == 1:
            return (call(*saved, *upstreams, *ctx.settings),)  # type: ignore[return-value]
        needed = ctx.needs_input_grad[self._differentiable]
        return call(*saved, *upstreams, *ctx.settings, *needed)  # type: ignore[return-value]

    def _record(self, inputs: tuple[object, ...], results: Results) -> object:
        """Adds a finished call to autograd's graph.

        Autograd takes time for each input and output of a Function, so it is shown only the
        differentiable ones.
        """
        outputs = self._apply(*inputs[self._differentiable], (inputs, results))
        return (*outputs, *results[self._num_outputs :]) if type(results) is tuple else outputs

    def _make_function(self) -> type[torch.autograd.Function]:
        """An autograd.Function without `setup_context`, which would cost 10 µs a call."""
        # An undefined upstream gradient must give none, because 0 times a NaN row is NaN. Only the
        # distributed operators, which are not registered, take zeros: every rank must all-reduce.
        wants_zeros = self.registered is None and self._num_outputs == 1

        def forward(ctx: Context, *arguments: tuple[Sequence[object], Results]) -> object:
            inputs, results = arguments[-1]
            self.save(ctx, inputs, results)
            ctx.set_materialize_grads(wants_zeros)
            return results[: self._num_outputs] if type(results) is tuple else results

        def backward(ctx: Context, *upstreams: Tensor | None) -> Tensors:
            if upstreams[0] is None and all(upstream is None for upstream in upstreams):
                return (None,) * (len(self.gradients.of) + 1)
            return *self.compute_grads(ctx, ctx.saved_tensors, upstreams), None

        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        # The name shows in a result's grad_fn.
        return type(f"Logitkit_{self.definition.name}_", (torch.autograd.Function,), methods)

    def _setup_context(self, ctx: Context, inputs: Sequence[object], results: Results) -> None:
        """`save` for the registered operator, whose inputs and outputs autograd sees in full."""
        self.save(ctx, inputs, results)
        ctx.set_materialize_grads(False)
        if isinstance(results, tuple):
            ctx.mark_non_differentiable(*[x for x in results[self._num_outputs :] if x is not None])

    def _differentiate(self, ctx: Context, *upstreams: Tensor | None) -> Tensors:
        grads: Tensors = ()
        upstreams = upstreams[: self._num_outputs]
        if any(upstream is not None for upstream in upstreams):
            grads = self.compute_grads(ctx, ctx.saved_tensors, upstreams)
        return *grads, *[None] * (len(self.definition.parameters) - len(grads))

    def _dispatch_backward(self, *values: object) -> object:
        is_differentiated = derivatives.are_wanted_of_backward()
        constants = derivatives.detached(values) if is_differentiated else values
        if self._registered_backward is not None:
            grads = registration.without_absent(self._registered_backward(*constants))
        else:
            grads = self.backward.run(
                *[
                    tensors.aligned(x.resolve_neg()) if isinstance(x, Tensor) else x
                    for x in constants
                ]
            )
        if not is_differentiated:
            return grads
        arguments = dict(zip(self.backward.parameters, values, strict=True))
        return self._formula.attach_to_grads(arguments, cast(Results, grads))


def _backward_definition(
    forward: Definition, gradients: Gradients, general: Callable[..., object]
) -> Definition:
    parameters = dict(forward.arrays)
    parameters.update(dict.fromkeys(gradients.saved_results, _kinds.optional(_kinds.ARRAY)))
    # Of several upstream gradients, autograd leaves out those that the loss did not use.
    upstream = _kinds.optional(_kinds.ARRAY) if gradients.more_results else _kinds.ARRAY
    parameters["upstream"] = upstream
    parameters.update({f"{name}_upstream": upstream for name in gradients.more_results})
    # `forward.settings` already has each "<name>_number", which must not be added twice.
    parameters = {name: kind._replace(number_form=None) for name, kind in parameters.items()}
    parameters.update(forward.settings)
    if not gradients.saves_first:
        del parameters[forward.first]
        parameters.update(shape=_SHAPE, order=_kinds.optional(_SHAPE))
    if len(gradients.of) > 1:
        parameters.update({f"{name}_needs_grad": _kinds.FLAG for name in gradients.of})

    def fake_of_saved(**arguments: Tensor) -> object:
        grads = tuple(
            _fakes.empty_like(arguments[name])
            if arguments.get(f"{name}_needs_grad", True)
            else None
            for name in gradients.of
        )
        return grads if len(grads) > 1 else grads[0]

    return Definition(
        f"{forward.name}_backward",
        parameters,
        [f"{name}_grad" for name in gradients.of],
        gradients.fake or (fake_of_saved if gradients.saves_first else _fake_of_unsaved),
        op=forward.op,
        binding=f"{forward.binding}_backward",
        general=general,
    )


def _fake_of_unsaved(
    upstream: Tensor, shape: Sequence[int], order: Sequence[int] | None, **_: object
) -> Tensor:
    return _fakes.empty_in_order(upstream, shape, order)
