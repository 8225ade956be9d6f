"""The fused head's loss for tensors: the registered operators and their autograd.

A reduced loss has one number as its upstream gradient. So forward computes the gradients too, while
it has the logits, and backward only scales them: three products in place of four.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitkit import _native
from logitkit._arrays import ArrayLike
from logitkit._loss_options import LossOptions
from logitkit._torch import cross_entropy, head, operators, tensors


class Request(NamedTuple):
    """The operators' arguments, in groups."""

    head: head.Operands
    target: Tensor
    weight: Tensor | None
    normalizer: Tensor | None
    divisor: float | None  # The normalizer, if it is a number.
    upstream: Tensor | None  # Only in backward.
    dtype: torch.dtype
    return_stats: bool
    wanted: tuple[bool, ...]
    options: LossOptions

    @staticmethod
    def of(flat: Sequence[Any]) -> "Request":
        own = flat[head.SIZE :]
        groups = head.Operands(*flat[: head.SIZE]), *own[:7], tuple(own[7:10])
        return Request._make((*groups, LossOptions(*own[10:])))

    def flat(self) -> tuple[Any, ...]:
        return (*self.head, *self[1:8], *self.wanted, *self.options)


_SCHEMA = (
    f"({head.SCHEMA}, Tensor target, Tensor? weight, Tensor? normalizer, Scalar? divisor, "
    f"Tensor? upstream, ScalarType dtype, bool return_stats, {head.WANTED}, "
    f"{cross_entropy.OPTIONS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
)
# The loss, three statistics and three gradients.
Results = tuple[Tensor, ...]


def loss(*arguments: Any) -> Results:
    request = forward_request(*arguments)
    direct = operators.can_call_directly(*request.head[:3], *request[1:4])
    results: Results = run(request) if direct else _forward(*request.flat())
    return results


def forward_request(
    arguments: tuple[Any, ...],
    target: ArrayLike,
    weight: ArrayLike,
    normalizer: ArrayLike,
    options: LossOptions,
    out_dtype: Any,
    return_stats: bool,
) -> Request:
    operands = head.operands(options.op, *arguments)
    labels = cross_entropy.accept(operands.input, target, weight, normalizer, options)
    if torch.is_grad_enabled():
        cross_entropy.refuse_constants_with_grad(labels, options.op)
    dtype = operands.logits_dtype or operands.input.dtype
    if out_dtype is not None or operands.autocast is not None:
        dtype = tensors.float_dtype(options.op, "out_dtype", out_dtype or torch.float32)
    # In float16 most of a gradient rounds to zero unless it waits for the loss scale.
    early = options.reduction != "none" and operands.dtype() != torch.float16
    wanted = operands.wanted_grads() if early else (False, False, False)
    return Request(operands, *labels[1:], None, dtype, return_stats, wanted, options)


def run(request: Request, ranks: object = None) -> Results:
    results = _outputs(request)
    forward = request.upstream is None
    _native.linear_cross_entropy(
        head.for_extension(request.head, results[4:], request.wanted),
        request.target,
        request.weight,
        request.divisor if request.normalizer is None else request.normalizer,
        request.options,
        results[0] if forward else None,
        results[1:4] if request.return_stats else None,
        1.0 if forward else request.upstream,
        ranks,
    )
    return results


def _outputs(request: Request) -> Results:
    input = request.head.input
    shape = tuple(input.shape[:-1]) if request.options.reduction == "none" else ()
    stats = () if request.return_stats else (0,)
    return (
        tensors.empty(input, shape if request.upstream is None else (0,), request.dtype),
        tensors.empty(input, stats, torch.int64),
        tensors.empty(input, stats, torch.int64),
        tensors.empty(input, stats, head.real_dtype(input)),
        *head.empty_grads(request.head, request.wanted),
    )


def save(ctx: Any, request: Request, results: Results) -> None:
    ctx.save_for_backward(*request.head[:3], *request[1:4])
    ctx.set_materialize_grads(False)
    ctx.settings = request.head[3:], request.divisor, request.dtype, request.options
    ctx.early_grads = results[4:] if any(request.wanted) else None
    ctx.deferred = head.checks_are_deferred()


def differentiate(
    ctx: Any,
    upstream: Tensor | None,
    compute: Callable[[Request], Results],
    finish_input_grad: Callable[[Tensor], object] = lambda _: None,
) -> tuple[Tensor | None, ...]:
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    if upstream is None:
        return tuple(grads)
    saved, wanted = ctx.saved_tensors, tuple(ctx.needs_input_grad[:3])
    # The early gradients are scaled in place and given away, so a second backward computes its own.
    sums, ctx.early_grads = ctx.early_grads, None
    factor: Tensor | None = upstream
    if sums is None or torch.is_grad_enabled():
        settings, divisor, dtype, options = ctx.settings
        operands = head.Operands(*saved[:3], *settings)
        request = Request._make(
            (operands, *saved[3:], divisor, upstream, dtype, False, wanted, options)
        )
        with head.checking_as_forward(ctx.deferred):
            sums, factor = compute(request)[4:], None
    if wanted[0]:
        finish_input_grad(sums[0])
    for i in range(3):
        grads[i] = head.rounded(sums[i], saved[i], factor) if wanted[i] else None
    return tuple(grads)


def _register(name: str, autograd: operators.Autograd) -> Any:
    return operators.register(
        name,
        lambda *flat: run(Request.of(flat)),
        lambda *flat: _outputs(Request.of(flat)),
        autograd,
        schema=_SCHEMA,
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    ctx.mark_non_differentiable(*output[1:])
    save(ctx, Request.of(inputs), output)


def _differentiate(ctx: Any, upstream: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    return differentiate(ctx, upstream, lambda request: _backward(*request.flat()))


_forward = _register("linear_cross_entropy", operators.Autograd(_save, _differentiate))
_backward = _register("linear_cross_entropy_backward", operators.once_only("linear_cross_entropy"))
