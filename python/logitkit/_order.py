"""The forms of argmax, max and topk that no kernel has, in NumPy's or torch's own operators."""

import math
from collections.abc import Sequence
from typing import Any

from logitkit import _arrays, _errors, _operands
from logitkit._arrays import Array, Field
from logitkit._ids import gather
from logitkit._operator import Operator, Results


def of_integers(operator: Operator[Any], input: Field, settings: dict[str, Any]) -> object:
    """The results of argmax, argmin, max, min or topk, or None if `input` holds no integers."""
    if not _operands.holds_integers(input):
        return None
    op = operator.definition.op
    input = _operands.accept(op, "input", input)
    shape = _checked_shape(operator, input, **settings)
    keys, dim = _keys(input), settings["dim"]
    if op == "topk":
        return _lowest(input, ~keys, settings["k"], dim, shape)
    library = _operands.library(input)
    search = library.argmax if op.endswith("max") else library.argmin
    if dim is None or input.ndim == 0:
        indices = _operands.cast(search(keys), library.int64)
    else:
        indices = search(keys, axis=int(dim), keepdims=True)
    if op.startswith("arg"):
        return indices.reshape(shape)
    return gather(input, dim, indices).reshape(shape), indices.reshape(shape)


def smallest(topk: Operator[Results], input: Field, k: int, dim: int) -> tuple[Field, Field]:
    """The values and indices of `topk` with largest=False. NaN comes last, after +inf."""
    input = _operands.accept("topk", "input", input)
    if not _operands.holds_floats(input):
        shape = _checked_shape(topk, input, k=k, dim=dim)
        return _lowest(input, _keys(input), k, dim, shape)
    x, library = _operands.detached(input), _operands.library(input)
    is_number = x == x
    negated = _operands.cast(library.where(is_number, -x, -math.inf), x.dtype)
    keys, indices = topk.entry()(negated, k=k, dim=dim)
    # +inf and NaN have tied for the last places. A second search tells only those two apart.
    ranks = _operands.cast(is_number, library.float32) + (x < math.inf)
    _, last = topk.entry()(ranks, k=k, dim=dim)
    indices = library.where(keys == -math.inf, last, indices)
    return gather(input, dim, indices), indices


def elementwise(op: str, input: Array, other: Field) -> Array:
    """The larger or the smaller of each pair of elements. The two broadcast."""
    input = _operands.accept(op, "input", input)
    is_typed = hasattr(other, "dtype")
    convert = _arrays.as_floats if _operands.holds_floats(input) else _arrays.as_ids
    other = _operands.accept(op, "other", other, input, convert)
    for name, array in ("input", input), ("other", other):
        if not (_operands.holds_floats(array) or _operands.holds_integers(array)):
            why = f"has the dtype {array.dtype}, but must hold floats or integers."
            raise _errors.refusal(_errors.TypeError, op, name, str(array.dtype), why)
    sizes = zip(input.shape[::-1], other.shape[::-1], strict=False)
    if any(a != b and a != 1 and b != 1 for a, b in sizes):
        shape = tuple(other.shape)
        why = f"has shape {shape}, which does not broadcast with input's {tuple(input.shape)}."
        raise _errors.refusal(_errors.ValueError, op, "other", str(shape), why)
    if _operands.holds_floats(input) and not is_typed:
        other = _operands.cast(other, input.dtype)  # Python's numbers widen no result.
    library = _operands.library(input)
    result = (library.maximum if op == "max" else library.minimum)(input, other)
    # NumPy returns a scalar for arrays without axes.
    pairs: Array = _operands.cast(result, result.dtype)
    return pairs


def _checked_shape(operator: Operator[Any], input: Field, **settings: object) -> Sequence[int]:
    """The shape of the results. The kernel checks the call, with floats for the integers."""
    if _operands.holds_integers(input):
        library = _operands.library(input)
        place = {"device": input.device} if _arrays.is_tensor(input) else {}
        input = library.broadcast_to(library.zeros((), dtype=library.float32, **place), input.shape)
    results = operator.entry()(input, **settings)
    return tuple((results[0] if isinstance(results, tuple) else results).shape)


def _keys(input: Field) -> Field:
    """Signed integers in the order of `input`. torch can search no others but uint8."""
    library = _operands.library(input)
    keys = _operands.cast(input, library.int64)
    return keys ^ -(1 << 63) if input.dtype == library.uint64 else keys


def _lowest(
    input: Field, keys: Field, k: int, dim: int, shape: Sequence[int]
) -> tuple[Field, Field]:
    """The `k` elements with the lowest keys, and their indices. Ties go by lowest index."""
    library, dim = _operands.library(input), int(dim)
    rows = library.atleast_1d(keys).swapaxes(dim, -1)
    order = rows.argsort(stable=True) if _arrays.is_tensor(rows) else rows.argsort(kind="stable")
    indices = order[..., :k].swapaxes(dim, -1)
    indices = indices.flatten().reshape(shape)  # Dense, as the kernel's are.
    return gather(input, dim, indices), indices
