"""The fused head for tensors: autocast, its gradients, and torch's matmul.

A reduced loss has one number as its upstream gradient. So forward computes the gradients too, while
it has the logits, and backward only scales these early gradients: three matmuls in place of four.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol, cast

import torch
from torch import Tensor

from logitkit import _arrays, _head, _native, _runtime
from logitkit._definition import Arguments
from logitkit._torch import derivatives, forks, tensors
from logitkit._torch.operators import Context, DifferentiableOperator, Results, Tensors

_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class _HeadContext(Context, Protocol):
    early_grads: Tensors | None
    deferred: bool
    sum_over_ranks: Callable[[Tensor], None] | None


class HeadOperator(DifferentiableOperator):
    records_natively = False

    def accept(self, given: Arguments) -> Arguments:
        arguments = super().accept(given)
        names = self.gradients.of
        input = cast(Tensor, arguments[names[0]])
        autocast = autocast_dtype(input)
        dtype = autocast or input.dtype
        arguments["autocast"] = autocast
        arguments["half_weight_grad"] = _needs_no_weight_sum(input, names[1], dtype, arguments)
        if autocast is not None and arguments.get("out_dtype", dtype) is None:
            arguments["out_dtype"] = torch.float32
        # In float16 most of a gradient rounds to zero unless it waits for the loss scale.
        early = arguments.get("reduction", "none") != "none" and dtype != torch.float16
        if early and arguments["is_recorded"]:
            for name in names:
                arguments[f"{name}_grad_is_early"] = tensors.requires_grad(arguments[name])
        return arguments

    def save(self, ctx: Context, inputs: Sequence[object], results: Results) -> None:
        super().save(ctx, inputs, results)
        context = cast(_HeadContext, ctx)
        named = dict(zip(self.definition.results, results, strict=True))
        early = [named.get(f"{name}_grad") for name in self.gradients.of]
        context.early_grads = early if any(grad is not None for grad in early) else None
        context.deferred = checks_are_deferred()
        ranks = dict(zip(self.definition.parameters, inputs, strict=True)).get("ranks")
        context.sum_over_ranks = getattr(ranks, "sum", None)

    def compute_grads(self, ctx: Context, saved: Tensors, upstreams: Tensors) -> Tensors:
        context = cast(_HeadContext, ctx)
        # Early gradients are scaled in place and given away, so a second backward computes its own.
        sums, context.early_grads = context.early_grads, None
        factor = upstreams[0]
        if sums is None or derivatives.are_wanted_of_backward():
            with checking_as_forward(context.deferred):
                sums, factor = super().compute_grads(ctx, saved, upstreams), None
        if context.sum_over_ranks is not None and sums[0] is not None:
            context.sum_over_ranks(sums[0])
        return [
            None if grad is None or tensor is None else rounded(grad, tensor, factor)
            for grad, tensor in zip(sums, saved, strict=False)
        ]


def _needs_no_weight_sum(
    input: Tensor, weight_name: str, dtype: torch.dtype, arguments: Arguments
) -> bool:
    """With a single chunk, one matmul gives the whole gradient of a half-precision weight."""
    weight = cast(Tensor, arguments[weight_name])
    if dtype.itemsize != 2 or weight.dtype != dtype or weight.dim() != 2:
        return False
    # Float32 logits come with a half-precision copy of their gradient.
    row_bytes = weight.shape[0] * (6 if arguments["logits_dtype"] == torch.float32 else 2)
    fits = _head.fits_one_chunk(
        math.prod(input.shape[:-1]) * (2 if _head.TEACHER.input in arguments else 1),
        weight.shape[1],
        row_bytes,
        cast("int | None", arguments["workspace_bytes"]),
        input.device.type,
    )
    if not torch.compiler.is_compiling():
        return bool(fits)
    # This import is slow, but the compiler has already paid for it.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    # A graph for any number of tokens keeps the sum, so that it needs no guard on that number.
    return statically_known_true(fits)


def autocast_dtype(input: Tensor) -> torch.dtype | None:
    """The dtype that autocast gives a head with these hidden states, if it casts them."""
    casts = _arrays.is_autocasting(input) and input.dtype in _AUTOCAST_DTYPES
    return torch.get_autocast_dtype(input.device.type) if casts else None


def autocast_to(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The extension calls this for each of the head's tensors."""
    return forks.call(Tensor.to, tensor, dtype) if tensor.dtype in _AUTOCAST_DTYPES else tensor


def rounded(grad: Tensor, like: Tensor, factor: Tensor | None = None) -> Tensor:
    """`grad * factor` in the dtype of `like`. It may overwrite `grad`."""
    direct = tensors.may_change_in_place(grad, factor)
    if factor is not None and grad.itemsize == 2 and not (grad.is_cpu and direct):
        # A GPU would round a factor that has no axes to half precision before it multiplies.
        factor = factor.reshape(1)
    if not direct:
        return (grad if factor is None else grad * factor).to(like.dtype)
    out = grad if grad.dtype == like.dtype else grad.new_empty(grad.shape, dtype=like.dtype)
    if out is not grad and out.is_cpu:
        _native.advise_huge_pages(out.data_ptr(), out.nbytes)
    if factor is not None and not grad.is_cpu:
        return torch.mul(grad, factor, out=out)
    if factor is not None and factor.item() != 1:
        forks.call(Tensor.mul_, grad, factor)
    return out if out is grad else forks.call(Tensor.copy_, out, grad)


def checks_are_deferred() -> bool:
    deferred = _native.swap_deferred_checks(False)
    _native.swap_deferred_checks(deferred)
    return deferred


def checking_as_forward(deferred: bool) -> contextlib.AbstractContextManager[None]:
    """Makes backward, which runs on another thread, wait for a GPU only if forward did."""
    return _runtime.deferred_checks() if deferred else contextlib.nullcontext()


@functools.cache
def matmul_for(device_type: str, dtype: torch.dtype) -> _head.Matmul:
    if device_type == "metal":
        return _head.Matmul(_multiply_on_metal, True, True, False)
    on_cuda = device_type == "cuda"
    multiply = functools.partial(forks.call, _multiply)
    return _head.Matmul(multiply, True, on_cuda or _processor_multiplies(dtype), on_cuda)


def _processor_multiplies(dtype: torch.dtype) -> bool:
    """Without instructions for a half type, torch multiplies it far more slowly than float32."""
    if not torch.backends.mkldnn.is_available():
        return False
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        if dtype == torch.bfloat16:
            return bool(torch.cpu._is_avx512_bf16_supported())
        return bool(torch.cpu._is_amx_fp16_supported())
    return dtype == torch.bfloat16 and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _multiply(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    wider: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
    if accumulate:
        torch.addmm(out, a, b, **wider, out=out)
    else:
        torch.mm(a, b, **wider, out=out)


def _multiply_on_metal(a: Tensor, b: Tensor, out: Tensor, accumulate: bool) -> None:
    """Before macOS 15, torch's matmul loses a result that is strided or starts at an offset."""
    is_whole = out.is_contiguous() and out.storage_offset() == 0
    dense = out if is_whole else out.clone(memory_format=torch.contiguous_format)
    _multiply(a, b, dense, accumulate)
    if dense is not out:
        out.copy_(dense)
