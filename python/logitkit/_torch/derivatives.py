"""Forward mode, torch.func and double backward, for which the kernels give only the values.

A call runs twice. The kernel checks the arguments and computes the results, and the operator's
formula (formulas.py) lends them its derivatives, which torch can take to any order.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from logitkit import _operands
from logitkit._definition import Arguments, Definition, Gradients
from logitkit._torch import formulas, tensors

Tensors: TypeAlias = Sequence[Tensor | None]
Results: TypeAlias = Tensor | Tensors


def are_transformed() -> bool:
    """Whether forward mode or torch.func may differentiate a call."""
    if forward_ad._current_level >= 0:
        return True
    return torch._C._are_functorch_transforms_active() and torch.is_grad_enabled()


def are_wanted_of(values: Iterable[object]) -> bool:
    """Whether forward mode, or the innermost transform, differentiates one of these arguments."""
    if not are_transformed():
        return False
    records = torch._C._are_functorch_transforms_active() and torch.is_grad_enabled()
    return any(tensors.has_tangent(x) or (records and tensors.requires_grad(x)) for x in values)


def are_wanted_of_backward() -> bool:
    # Within backward, gradients are enabled only by create_graph=True.
    return torch.is_grad_enabled() or forward_ad._current_level >= 0


def detached(values: Iterable[object]) -> list[object]:
    return [x.detach() if isinstance(x, Tensor) else x for x in values]


class Unwrapped(torch.autograd.Function):
    """Runs `kernel(*values)` on the plain tensors within torch.func's wrappers, as the dispatcher
    does for a registered operator. The values are detached."""

    @staticmethod
    def forward(kernel: Callable[..., Results], *values: object) -> Results:
        return kernel(*values)

    @staticmethod
    def setup_context(*_: object, **__: object) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Sequence[object], *batch: Any) -> tuple[object, int]:
        def example(i: int) -> Tensors:
            pairs = zip(batch, axes, strict=True)
            values = [x.select(axis, i) if isinstance(axis, int) else x for x, axis in pairs]
            return _as_tuple(Unwrapped.apply(*values))

        columns = zip(*map(example, range(info.batch_size)), strict=True)
        results = tuple(None if x[0] is None else torch.stack(x) for x in columns)
        return results if len(results) > 1 else results[0], 0


class Formula:
    def __init__(self, definition: Definition, gradients: Gradients) -> None:
        self.definition, self.gradients = definition, gradients
        # max and min are differentiated as topk is.
        name = "topk" if "indices" in gradients.saved_results else definition.binding
        self.function: Callable[..., Tensor | tuple[Tensor, ...]] = getattr(formulas, name)

    def attach_to_results(self, arguments: Arguments, results: Results) -> Results:
        """The kernel's `results` for these arguments, made differentiable."""
        values = _as_tuple(results)
        # A lookup's table may have a dtype that has no gradient.
        if not (values[0].is_complex() or _operands.holds_floats(values[0])):
            return results
        named = dict(zip(self.definition.results, values, strict=True))
        saved = {name: named[name] for name in self.gradients.saved_results}
        lenders = self._evaluate({**arguments, **saved})
        attached = [_with_derivatives(values[i], lender) for i, lender in enumerate(lenders)]
        return attached[0] if len(values) == 1 else (*attached, *values[len(lenders) :])

    def attach_to_grads(self, arguments: Arguments, results: Results) -> Results:
        """The backward kernel's `results` for its arguments, made differentiable."""
        grads = dict(zip(self.gradients.of, _as_tuple(results), strict=True))
        names = [name for name, grad in grads.items() if grad is not None]
        upstreams = [arguments["upstream"]]
        upstreams += [arguments[f"{name}_upstream"] for name in self.gradients.more_results]
        given = {i: x for i, x in enumerate(upstreams) if isinstance(x, Tensor)}
        if not self.gradients.saves_first:
            # Such an operator is linear in its first argument, so any values will do.
            zero = torch.zeros((), dtype=given[0].dtype, device=given[0].device, requires_grad=True)
            with torch.enable_grad():
                arguments = {**arguments, names[0]: zero.expand(arguments["shape"])}  # type: ignore[call-overload]

        def outputs(*primals: Tensor) -> list[Tensor]:
            found = self._evaluate({**arguments, **dict(zip(names, primals, strict=True))})
            return [found[i].reshape(x.shape).to(x.dtype) for i, x in given.items()]

        primals: list[Tensor] = [arguments[name] for name in names]  # type: ignore[misc]
        for name, lender in zip(names, _vjp(outputs, primals, list(given.values())), strict=True):
            grads[name] = _with_derivatives(grads[name], lender)
        return grads[names[0]] if len(grads) == 1 else tuple(grads.values())

    def _evaluate(self, arguments: Arguments) -> tuple[Tensor, ...]:
        others = {name: x for name, x in arguments.items() if name != self.definition.first}
        return _as_tuple(self.function(arguments[self.definition.first], **others))


def _as_tuple(results: Results) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)


def _vjp(
    function: Callable[..., list[Tensor]], primals: list[Tensor], upstreams: list[Tensor]
) -> Sequence[Tensor]:
    # torch.func refuses hooks on saved tensors, and autograd cannot see through a transform.
    if torch._C._are_functorch_transforms_active():
        return tuple(torch.func.vjp(function, *primals)[1](upstreams))
    records = torch.is_grad_enabled()
    with torch.enable_grad():
        # With views, a tensor that is passed twice gets a gradient for each place.
        views = [primal.view_as(primal) for primal in primals]
        return torch.autograd.grad(function(*views), views, upstreams, create_graph=records)


def _with_derivatives(value: Tensor, lender: Tensor) -> Tensor:
    """`value`, with the derivatives of `lender`, which is equal to it but for rounding."""
    lender = lender.reshape(value.shape).to(value.dtype)
    zeros = torch.where(lender.isfinite(), lender.detach() - lender, 0)
    is_same = (lender == value) | (lender.isnan() & value.isnan())
    return torch.where(is_same, lender, value - zeros)
