"""The fused head for tensors: its operands, its gradients, and the products that torch lends."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from logitkit import _arrays, _head, _native, _runtime
from logitkit._torch import forks, operators, tensors

# Every operator on a head begins with these: the fields of Operands.
SCHEMA = (
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, ScalarType? autocast, "
    "ScalarType? logits_dtype, int? workspace_bytes, bool half_weight_grad"
)
WANTED = "bool for_input, bool for_weight, bool for_bias"

_AUTOCAST_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


class Operands(NamedTuple):
    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    # The operator casts for itself, so that no cast copy is kept for backward.
    autocast: torch.dtype | None
    logits_dtype: torch.dtype | None
    workspace_bytes: int | None
    # Whether the weight's gradient is written in half precision at once, with no float32 sum. It
    # is an argument so that a compiled graph and its kernel agree on that dtype.
    half_weight_grad: bool = False

    def dtype(self) -> torch.dtype:
        """That of the products' operands. torch 2.10 cannot trace it as a property."""
        return self.autocast or self.input.dtype

    def wanted_grads(self) -> tuple[bool, ...]:
        enabled = torch.is_grad_enabled()
        return tuple(enabled and x is not None and x.requires_grad for x in self[:3])


SIZE = len(Operands._fields)


def operands(
    op: str,
    input: Tensor,
    linear_weight: Any,
    linear_bias: Any,
    logits_dtype: Any,
    workspace_bytes: Any,
) -> Operands:
    input = tensors.checked(op, "input", input)
    casts = tensors.is_autocasting(input) and input.dtype in _AUTOCAST_DTYPES
    head = Operands(
        input,
        tensors.as_tensor(op, "linear_weight", linear_weight, input, _arrays.as_floats),
        None
        if linear_bias is None
        else tensors.as_tensor(op, "linear_bias", linear_bias, input, _arrays.as_floats),
        torch.get_autocast_dtype(input.device.type) if casts else None,
        None if logits_dtype is None else tensors.float_dtype(op, "logits_dtype", logits_dtype),
        _head.budget(op, workspace_bytes),
    )
    return Operands(*head[:-1], _needs_no_weight_sum(head))


def _needs_no_weight_sum(head: Operands) -> bool:
    """With a single chunk, one product gives the whole gradient of a half-precision weight."""
    input, weight = head.input, head.linear_weight
    if head.dtype().itemsize != 2 or weight.dtype != head.dtype() or weight.dim() != 2:
        return False
    # Float32 logits come with a half-precision copy of their gradient.
    row_bytes = weight.shape[0] * (6 if head.logits_dtype == torch.float32 else 2)
    fits = _head.fits_one_chunk(
        math.prod(input.shape[:-1]), weight.shape[1], row_bytes, head.workspace_bytes, input.is_cuda
    )
    if not torch.compiler.is_compiling():
        return bool(fits)
    # This import is slow, but the compiler has already paid for it.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    # A graph for any number of tokens keeps the sum, so that it needs no guard on that number.
    return statically_known_true(fits)


def real_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that arithmetic on `tensor` is done in."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def empty_grads(head: Operands, wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    """Where the extension writes the gradients. One that is not wanted has no elements."""
    real = real_dtype(head.input)
    dtypes = real, head.dtype() if head.half_weight_grad else real, real
    return tuple(
        tensors.empty(head.input, x.shape if wants and x is not None else (0,), dtype)
        for x, wants, dtype in zip(head[:3], wanted, dtypes, strict=True)
    )


def for_extension(
    head: Operands, grads: Sequence[Tensor] = (), wanted: Sequence[bool] = ()
) -> _head.Head:
    def cast(x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        casts = head.autocast is not None and x.dtype in _AUTOCAST_DTYPES
        return tensors.aligned(forks.call(Tensor.to, x, head.autocast) if casts else x)

    name = None if head.logits_dtype is None else str(head.logits_dtype).removeprefix("torch.")
    return _head.Head(
        cast(head.input),
        cast(head.linear_weight),
        cast(head.linear_bias),
        name,
        head.workspace_bytes,
        products(head.input.is_cuda, head.dtype()),
        tuple(grad if wants else None for grad, wants in zip(grads, wanted, strict=True))
        or (None, None, None),
    )


def rounded(grad: Tensor, like: Tensor, factor: Tensor | None = None) -> Tensor:
    """`grad * factor` in the dtype of `like`. It may overwrite `grad`."""
    direct = operators.can_call_directly(grad, factor)
    if factor is not None and grad.itemsize == 2 and (grad.is_cuda or not direct):
        # A GPU would round a factor that has no axes to half precision before it multiplies.
        factor = factor.reshape(1)
    if not direct:
        return (grad if factor is None else grad * factor).to(like.dtype)
    out = grad if grad.dtype == like.dtype else tensors.empty(grad, grad.shape, like.dtype)
    if factor is not None and grad.is_cuda:
        return torch.mul(grad, factor, out=out)
    if factor is not None and factor != 1:
        forks.call(Tensor.mul_, grad, factor)
    return out if out is grad else forks.call(Tensor.copy_, out, grad)


def checks_are_deferred() -> bool:
    deferred = _native.swap_deferred_checks(False)
    _native.swap_deferred_checks(deferred)
    return deferred


def checking_as_forward(deferred: bool) -> contextlib.AbstractContextManager[None]:
    """For backward, which runs on another thread: it waits for a GPU only if forward did."""
    return _runtime.deferred_checks() if deferred else contextlib.nullcontext()


@functools.cache
def products(on_cuda: bool, dtype: torch.dtype) -> _head.Products:
    multiply = functools.partial(forks.call, _multiply)
    return _head.Products(multiply, True, on_cuda or _processor_multiplies(dtype), on_cuda)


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
