"""Log-probabilities and entropy for tensors: the registered operators and their autograd."""

from typing import Any

from torch import Tensor

from logitkit import _arrays, _native
from logitkit._arrays import ArrayLike
from logitkit._token_logprobs import LogprobsOptions
from logitkit._torch import gradient_memory, head, operators, tensors

# Every operator ends with LogprobsOptions.
_OPTIONS = "float temperature, float logit_scale, float? softcap, int ignore_index"
_UPSTREAM = "Tensor? of_logprobs, Tensor? of_entropy"


def logprobs(
    logits: Tensor, ids: ArrayLike, entropy: bool, options: LogprobsOptions
) -> tuple[Tensor, Tensor]:
    op = "token_logprobs"
    logits = tensors.checked(op, "logits", logits)
    ids = tensors.as_tensor(op, "ids", ids, logits, _arrays.as_ids)
    results: tuple[Tensor, Tensor] = _forward(logits, ids, entropy, *options)
    return results


def linear_logprobs(
    arguments: tuple[Any, ...], ids: ArrayLike, entropy: bool, options: LogprobsOptions
) -> tuple[Tensor, Tensor]:
    op = "linear_token_logprobs"
    operands = head.operands(op, *arguments)
    ids = tensors.as_tensor(op, "ids", ids, operands.input, _arrays.as_ids)
    results: tuple[Tensor, Tensor] = _linear_forward(*operands, ids, entropy, *options)
    return results


def _results(rows: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
    shape, real = rows.shape[:-1], head.real_dtype(rows)
    return tensors.empty(rows, shape, real), tensors.empty(rows, shape if entropy else (0,), real)


def _run(logits: Tensor, ids: Tensor, entropy: bool, *options: Any) -> tuple[Tensor, Tensor]:
    results = _results(logits, entropy)
    _native.token_logprobs(logits, ids, options, results[0], results[1] if entropy else None)
    return results


def _run_backward(
    logits: Tensor, ids: Tensor, of_logprobs: Tensor, of_entropy: Tensor, *options: Any
) -> Tensor:
    grad = gradient_memory.empty_like(logits)
    _native.token_logprobs_backward(logits, ids, options, of_logprobs, of_entropy, grad)
    return grad


def _run_linear(*arguments: Any) -> tuple[Tensor, Tensor]:
    operands = head.for_extension(head.Operands(*arguments[: head.SIZE]))
    ids, entropy, *options = arguments[head.SIZE :]
    results = _results(arguments[0], entropy)
    _native.linear_token_logprobs(
        operands, ids, tuple(options), results[0], results[1] if entropy else None
    )
    return results


def _linear_grads(*arguments: Any) -> tuple[Tensor, ...]:
    return head.empty_grads(head.Operands(*arguments[: head.SIZE]), arguments[head.SIZE :][:3])


def _run_linear_backward(*arguments: Any) -> tuple[Tensor, ...]:
    grads = _linear_grads(*arguments)
    wanted = arguments[head.SIZE :][:3]
    ids, of_logprobs, of_entropy, *options = arguments[head.SIZE + 3 :]
    operands = head.for_extension(head.Operands(*arguments[: head.SIZE]), grads, wanted)
    _native.linear_token_logprobs_backward(operands, ids, tuple(options), of_logprobs, of_entropy)
    return grads


def _prepare(ctx: Any, entropy: bool, output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.has_entropy = entropy
    if not entropy:
        ctx.mark_non_differentiable(output[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, ids, entropy, *ctx.options = inputs
    ctx.save_for_backward(logits, ids)
    _prepare(ctx, entropy, output)


def _differentiate(ctx: Any, of_logprobs: Any, of_entropy: Any) -> tuple[Tensor | None, ...]:
    upstream = of_logprobs, of_entropy if ctx.has_entropy else None
    grad = _backward(*ctx.saved_tensors, *upstream, *ctx.options)
    return grad, *[None] * (len(ctx.needs_input_grad) - 1)


def _save_linear(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ids, entropy, *ctx.options = inputs[head.SIZE :]
    ctx.save_for_backward(*inputs[:3], ids)
    ctx.settings, ctx.deferred = inputs[3 : head.SIZE], head.checks_are_deferred()
    _prepare(ctx, entropy, output)


def _differentiate_linear(ctx: Any, of_logprobs: Any, of_entropy: Any) -> tuple[Tensor | None, ...]:
    *operands, ids = ctx.saved_tensors
    wanted = ctx.needs_input_grad[:3]
    upstream = of_logprobs, of_entropy if ctx.has_entropy else None
    with head.checking_as_forward(ctx.deferred):
        grads = _linear_backward(*operands, *ctx.settings, *wanted, ids, *upstream, *ctx.options)
    results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    for i in range(3):
        results[i] = head.rounded(grads[i], operands[i]) if wanted[i] else None
    return tuple(results)


def _schema(arguments: str, returns: str) -> str:
    return f"({arguments}, {_OPTIONS}) -> {returns}"


_forward = operators.define(
    "token_logprobs",
    _run,
    lambda logits, _, entropy, *__: _results(logits, entropy),
    operators.Autograd(_save, _differentiate),
    schema=_schema("Tensor logits, Tensor ids, bool entropy", "(Tensor, Tensor)"),
)
_backward = operators.define_backward(
    "token_logprobs_backward",
    _run_backward,
    lambda logits, *_: tensors.empty_like(logits),
    "token_logprobs",
    schema=_schema(f"Tensor logits, Tensor ids, {_UPSTREAM}", "Tensor"),
)
_linear_forward = operators.define(
    "linear_token_logprobs",
    _run_linear,
    lambda *arguments: _results(arguments[0], arguments[head.SIZE + 1]),
    operators.Autograd(_save_linear, _differentiate_linear),
    schema=_schema(f"{head.SCHEMA}, Tensor ids, bool entropy", "(Tensor, Tensor)"),
)
_linear_backward = operators.define_backward(
    "linear_token_logprobs_backward",
    _run_linear_backward,
    _linear_grads,
    "linear_token_logprobs",
    schema=_schema(
        f"{head.SCHEMA}, {head.WANTED}, Tensor ids, {_UPSTREAM}", "(Tensor, Tensor, Tensor)"
    ),
)
