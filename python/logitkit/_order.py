"""The forms of argmax, max and topk that no kernel has, in NumPy's or torch's own operators."""

import math
from typing import Any

from logitkit import _arrays, _errors, _options
from logitkit._arrays import Field
from logitkit._ids import gather
from logitkit._operator import Operator, Results


def of_integers(operator: Operator[Any], input: Field, **settings: Any) -> object:
    """The results of argmax, argmin, max, min or topk, or None if `input` holds no integers."""
    if not _arrays.holds_integers(input):
        return None
    op = operator.definition.op
    input = _checked(operator, input, **settings)
    if op == "topk":
        return _lowest(input, ~_keys(input), settings["k"], settings["dim"])
    dim, keepdim = settings["dim"], bool(settings["keepdim"])
    keys, library = _keys(input), _arrays.library(input)
    search = library.argmax if op.endswith("max") else library.argmin
    if dim is None or input.ndim == 0:
        indices = library.asarray(search(keys)).reshape((1,) * input.ndim if keepdim else ())
        return indices if op.startswith("arg") else (gather(input, 0, indices), indices)
    dim = _options.integer(op, "dim", dim)
    indices = search(keys, axis=dim, keepdims=True)
    if op.startswith("arg"):
        return indices if keepdim else indices.squeeze(dim)
    return tuple(x if keepdim else x.squeeze(dim) for x in (gather(input, dim, indices), indices))


def smallest(topk: Operator[Results], input: Field, k: int, dim: int) -> tuple[Field, Field]:
    """The values and indices of `topk` with largest=False. NaN comes last, after +inf."""
    if not _arrays.holds_floats(input := _arrays.accept("topk", "input", input)):
        input = _checked(topk, input, k=k, dim=dim)
        return _lowest(input, _keys(input), k, dim)
    x, library = _arrays.detached(input), _arrays.library(input)
    is_number = x == x
    negated = _arrays.cast(library.where(is_number, -x, -math.inf), x.dtype)
    keys, indices = topk.entry()(negated, k=k, dim=dim)
    # +inf and NaN have tied for the last places. A second search tells only those two apart.
    ranks = _arrays.cast(is_number, library.float32) + (x < math.inf)
    _, last = topk.entry()(ranks, k=k, dim=dim)
    indices = library.where(keys == -math.inf, last, indices)
    return gather(input, dim, indices), indices


def elementwise(op: str, input: Field, other: Field) -> Field:
    """The larger or the smaller of each pair of elements. The two broadcast."""
    input = _arrays.accept(op, "input", input)
    other = _arrays.accept(op, "other", other, input)
    for name, array in ("input", input), ("other", other):
        if not (_arrays.holds_floats(array) or _arrays.holds_integers(array)):
            why = f"has the dtype {array.dtype}, but must hold floats or integers."
            raise _errors.refusal(_errors.TypeError, op, name, str(array.dtype), why)
    sizes = zip(input.shape[::-1], other.shape[::-1], strict=False)
    if any(a != b and a != 1 and b != 1 for a, b in sizes):
        shape = tuple(other.shape)
        why = f"has shape {shape}, which does not broadcast with input's {tuple(input.shape)}."
        raise _errors.refusal(_errors.ValueError, op, "other", str(shape), why)
    library = _arrays.library(input)
    result = (library.maximum if op == "max" else library.minimum)(input, other)
    return _arrays.accept(op, "input", result)  # NumPy returns a scalar for arrays without axes.


def _checked(operator: Operator[Any], input: Field, **settings: object) -> Field:
    """Lets the kernel check a call on integers, by giving it floats of the same shape."""
    input = _arrays.accept(operator.definition.op, "input", input)
    library = _arrays.library(input)
    stand_in = input  # The kernel refuses any other dtype.
    if _arrays.holds_integers(input):
        zero = _arrays.cast(library.zeros_like(input.reshape(-1)[:1]), library.float32)
        stand_in = library.broadcast_to(zero.sum(), input.shape)
    operator.entry()(stand_in, **settings)
    return input


def _keys(input: Field) -> Field:
    """Signed integers in the order of `input`. torch can search no others but uint8."""
    library = _arrays.library(input)
    keys = _arrays.cast(input, library.int64)
    return keys ^ -(1 << 63) if input.dtype == library.uint64 else keys


def _lowest(input: Field, keys: Field, k: int, dim: int) -> tuple[Field, Field]:
    """The `k` elements with the lowest keys, and their indices. Ties go by lowest index."""
    k, dim = _options.integer("topk", "k", k), _options.integer("topk", "dim", dim)
    library = _arrays.library(input)
    rows = library.moveaxis(library.atleast_1d(keys), dim, -1)
    order = rows.argsort(stable=True) if _arrays.is_tensor(rows) else rows.argsort(kind="stable")
    indices = library.moveaxis(order[..., :k], -1, dim)
    shape = () if input.ndim == 0 and k == 1 else indices.shape
    indices = indices.flatten().reshape(shape)  # Dense, as the kernel's are.
    return gather(input, dim, indices), indices
