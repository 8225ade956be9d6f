"""The forms of linear_cross_entropy that compute their logits in full.

A target of probabilities is as large as the logits anyway. A weight of shape (V, d1, ..., H) gives
each token several positions.
"""

import math
from typing import Any

import numpy as np

from logitkit import _arrays, _errors, _operands
from logitkit._arrays import DTypeLike, Field
from logitkit._cross_entropy import define_loss
from logitkit._definition import Arguments
from logitkit._operator import Operator, Results

_OP = "linear_cross_entropy"
_LOSS = define_loss("cross_entropy_of_head", "input", op=_OP)


def compose(fused: Operator[Results], input: object, arguments: Arguments) -> object:
    """The loss and no statistics, or None if the kernel of `fused` can take these arguments."""
    if _rank(arguments["linear_weight"]) <= 2:
        # Floats in the shape of the tokens were meant as classes, and the kernel says so.
        if _rank(arguments["target"]) != _rank(input):
            return None
        target = _operands.accept(_OP, "target", arguments["target"], input, _arrays.as_ids)
        if not _operands.holds_floats(target):
            return None
    return _loss(fused, input, **arguments), None, None, None  # type: ignore[arg-type]


def _loss(
    fused: Operator[Results],
    input: Field,
    linear_weight: Field,
    linear_bias: Field,
    logits_dtype: DTypeLike,
    workspace_bytes: int | None,
    target: Field,
    return_stats: bool,
    **options: Any,
) -> Field:
    if return_stats:
        why = "is set, but needs classes as the target and a linear_weight of two axes."
        raise _errors.refusal(_errors.ValueError, _OP, "return_stats", return_stats, why)
    input = _operands.accept(_OP, "input", input)
    weight = _operands.accept(_OP, "linear_weight", linear_weight, input)
    bias = None if linear_bias is None else _operands.accept(_OP, "linear_bias", linear_bias, input)
    target = _operands.accept(_OP, "target", target, input, _arrays.as_ids)
    _check_shapes(input, weight, bias, target)
    tokens, outputs, width = input.shape[:-1], weight.shape[:-1], weight.shape[-1]
    weight = weight.reshape(math.prod(outputs), width)
    bias = None if bias is None else bias.reshape(-1)
    # Without any tokens, the fused head only checks the dtypes, the devices and its own options.
    none = _operands.detached(input).reshape(math.prod(tokens), width)[:0]
    fused.entry()(
        none,
        linear_weight=_operands.detached(weight),
        linear_bias=_operands.detached(bias),
        logits_dtype=logits_dtype,
        workspace_bytes=workspace_bytes,
        target=_operands.cast(target.reshape(-1)[:0], _operands.library(input).int64),
        return_stats=False,
        **{**options, "weight": None, "normalizer": None, "reduction": "sum"},
    )
    if _arrays.is_tensor(input):
        import logitkit._torch.formulas as formulas
        import logitkit._torch.head as head

        counted = None
        if not target.is_floating_point():
            ids = target.long().reshape(*tokens, math.prod(outputs[1:]))
            counted = (ids != options["ignore_index"]).any(-1)
        autocast = head.autocast_dtype(input)
        logits = formulas.head_logits(input, weight, bias, counted, autocast, logits_dtype)  # type: ignore[arg-type]
    else:
        logits = _numpy_logits(input, weight, bias, logits_dtype)
    result, _ = _LOSS.entry()(
        logits.reshape((*tokens, *outputs)), target=target, dim=len(tokens), **options
    )
    return result


def _rank(value: object, most: int = 64) -> int:
    """The number of axes, without converting a list. `most` ends a list that holds itself."""
    if not isinstance(value, (list, tuple)):
        return getattr(value, "ndim", 0)
    return 1 + (_rank(value[0], most - 1) if value and most else 0)


def _check_shapes(input: Field, weight: Field, bias: Field, target: Field) -> None:
    def require(name: str, array: Field, shape: tuple[int, ...], meaning: str) -> None:
        if tuple(array.shape) != shape:
            found = tuple(array.shape)
            why = f"has shape {found}, but must have shape {shape}: {meaning}."
            raise _errors.refusal(_errors.ValueError, _OP, name, str(found), why)

    if weight.ndim < 2:
        why = f"has shape {tuple(weight.shape)}, but must have a row for each class: shape (V, H)."
        raise _errors.refusal(_errors.ValueError, _OP, "linear_weight", weight.ndim, why)
    tokens, outputs = tuple(input.shape[:-1]), tuple(weight.shape[:-1])
    require("input", input, (*tokens, weight.shape[-1]), "its last axis is linear_weight's")
    if bias is not None:
        require("linear_bias", bias, outputs, "linear_weight's without the last axis")
    if _operands.holds_floats(target):
        require("target", target, (*tokens, *outputs), "a probability for each logit")
    else:
        require("target", target, (*tokens, *outputs[1:]), "a class for each position")


# NaN and overflow are results here, as they are in the kernels.
@np.errstate(all="ignore")
def _numpy_logits(input: Field, weight: Field, bias: Field, logits_dtype: Any) -> Field:
    real = np.float64 if input.itemsize == 8 else np.float32
    logits = _operands.cast(input, real) @ _operands.cast(weight, real).T
    if bias is not None:
        logits += _operands.cast(bias, real)
    return _operands.cast(logits, input.dtype if logits_dtype is None else logits_dtype)
