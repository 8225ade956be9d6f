"""The sampler's parameters, and the lists, maps and numbers that they take.

Only types are checked here. torch.compile traces through all of it.
"""

import operator
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from logitkit import _arrays, _errors, _masked, _options
from logitkit._arrays import NumpyArray
from logitkit._kinds import ARRAY, FLAG, FLOATS, IDS, Kind, optional

if TYPE_CHECKING:
    from torch import Tensor

_LISTS = (list, tuple, range)
# A bad key of `logit_bias` becomes this id when bad rows are flagged. The kernels would skip -1 as
# padding, and an id beyond int64 cannot reach them.
_FLAGGED_ID = -2


def flags_invalid_rows(op: str, on_invalid: object) -> bool:
    if on_invalid not in ("raise", "flag"):
        why = f'is {on_invalid!r}, but must be "raise" or "flag".'
        raise _errors.refusal(_errors.ValueError, op, "on_invalid", on_invalid, why)
    return on_invalid == "flag"


def _is_array(value: object) -> "TypeGuard[NumpyArray | Tensor]":
    return isinstance(value, np.ndarray) or _arrays.is_tensor(value)


def _map(function: Callable[[object], object], nested: object) -> object:
    if isinstance(nested, _LISTS):
        return [_map(function, entry) for entry in nested]
    return function(nested)


def _numbers(neutral: float) -> Kind:
    """One number, or one for each row. In a list, None stands for `neutral`."""

    def simplify(op: str, name: str, value: object) -> object:
        if _is_array(value):
            return value
        return _map(lambda one: neutral if one is None else _options.number(op, name, one), value)

    return optional(FLOATS)._replace(simplify=simplify, number_form="number")


def _integers(read: Callable[[str, str, object], int]) -> Kind:
    """One integer, or one for each row."""

    def simplify(op: str, name: str, value: object) -> object:
        return value if _is_array(value) else _map(lambda one: read(op, name, one), value)

    return optional(IDS)._replace(simplify=simplify, number_form="integer")


def _limit(op: str, name: str, value: object) -> int:
    return 0 if value is None else _options.integer(op, name, value)


def _bits(op: str, name: str, value: object) -> int:
    """A signed or unsigned 64-bit integer, as the int64 with its bits."""
    if isinstance(value, np.integer):
        value = operator.index(value)
    if isinstance(value, int) and 1 << 63 <= value < 1 << 64:
        return value - (1 << 64)
    return _options.integer(op, name, value)


def _seed(op: str, name: str, value: object) -> int:
    return _bits(op, name, secrets.randbits(64) if value is None else value)


def split_seeds(op: str, seeds: object) -> tuple[object, object] | None:
    """For a list of seeds that holds None: the list with 0 in those places, and their mask."""
    if not isinstance(seeds, _LISTS) or not _holds_none(seeds):
        return None
    given = _map(lambda one: 0 if one is None else _bits(op, "seed", one), seeds)
    return given, _map(lambda one: one is None, seeds)


def _holds_none(nested: object) -> bool:
    return any(_holds_none(one) for one in nested) if isinstance(nested, _LISTS) else nested is None


def _padded(rows: Sequence[Sequence[object]], padding: float) -> list[list[object]]:
    longest = max([len(row) for row in rows] + [1])
    return [[*row, *[padding] * (longest - len(row))] for row in rows]


def _ids(op: str, name: str, value: object) -> object:
    """Pads ragged lists with -1."""
    if isinstance(value, _LISTS):
        if len(value) == 0:
            return None
        first: object = value[0]
        if first is None or isinstance(first, _LISTS) or (_is_array(first) and first.ndim > 0):
            rows = [_row_of_ids(op, name, i, row) for i, row in enumerate(value)]
            is_deeper = any(len(row) > 0 and isinstance(row[0], _LISTS) for row in rows)
            value = rows if is_deeper else _padded(rows, -1)
    return value


def _draft_ids(op: str, name: str, value: object) -> object:
    """Pads ragged lists with -1. Empty drafts stay empty, because their length is K."""
    if isinstance(value, _LISTS) and all(
        (isinstance(x, _LISTS) or (_is_array(x) and x.ndim > 0)) and len(x) == 0 for x in value
    ):
        return [[] for _ in value]
    return _ids(op, name, value)


def _row_of_ids(op: str, name: str, index: int, row: object) -> list[object]:
    if row is None or isinstance(row, _LISTS):
        return [] if row is None else list(row)
    _masked.refuse(op, name, row, (index,))
    if _is_array(row) and row.ndim > 0:
        return list(row.tolist())
    why = f"mixes lists with {row!r}. Give one list of ids, or one for each row."
    raise _errors.refusal(_errors.TypeError, op, name, type(row).__name__, why)


def split_bias(op: str, value: object, flags: bool) -> tuple[object, object]:
    """`logit_bias` as its ids and its biases."""
    ids: object
    biases: object
    if isinstance(value, Mapping):
        if len(value) == 0:
            return None, None
        ids, biases = _entries(op, value, flags)
    elif isinstance(value, tuple) and len(value) == 2 and _is_array(value[0]):
        ids, biases = value
    elif isinstance(value, _LISTS) and all(
        row is None or isinstance(row, Mapping) for row in value
    ):
        if len(value) == 0:
            return None, None
        rows = [_entries(op, row if isinstance(row, Mapping) else {}, flags) for row in value]
        ids, biases = _padded([row[0] for row in rows], -1), _padded([row[1] for row in rows], 0.0)
    else:
        kind = type(value).__name__
        why = (
            f"is a {kind}, but must be a map from id to bias, a list with one for each row, or a "
            "pair of arrays (ids, biases)."
        )
        raise _errors.refusal(_errors.TypeError, op, "logit_bias", kind, why)
    return ids, biases


def _entries(
    op: str, biases: Mapping[object, object], flags: bool
) -> tuple[list[int], list[float]]:
    ids = [_bias_id(op, key, flags) for key in biases]
    return ids, [_options.number(op, "logit_bias", bias) for bias in biases.values()]


def _bias_id(op: str, key: object, flags: bool) -> int:
    if type(key) is int and 0 <= key < 1 << 63:
        return key
    if isinstance(key, str):  # JSON has no other keys.
        try:
            key = int(key)
        except ValueError:
            why = f"has the key {key!r}, but a key must be a token's id, such as 7 or '7'."
            raise _errors.refusal(_errors.TypeError, op, "logit_bias", key, why) from None
    if flags and isinstance(key, (int, np.integer)) and not 0 <= int(key) < 1 << 63:
        return _FLAGGED_ID
    token = _options.integer(op, "logit_bias", key)
    if token == -1:  # An array's padding, which a map does not need.
        why = "has the id -1, outside the vocabulary. Ids do not count from the end."
        raise _errors.refusal(_errors.IndexError, op, "logit_bias", -1, why)
    return token


FILTERS = {
    "temperature": _numbers(1.0),
    "top_k": _integers(_limit),
    "top_p": _numbers(1.0),
    "min_p": _numbers(0.0),
    "bias_ids": optional(IDS)._replace(label="logit_bias"),
    "bias_values": optional(FLOATS)._replace(label="logit_bias"),
    "allowed": optional(ARRAY),
    "prompt_ids": optional(IDS)._replace(simplify=_ids),
    "output_ids": optional(IDS)._replace(simplify=_ids),
    "repetition_penalty": _numbers(1.0),
    "presence_penalty": _numbers(0.0),
    "frequency_penalty": _numbers(0.0),
    "no_repeat_ngram_size": _integers(_limit),
}
DRAFT = {"draft_ids": IDS._replace(simplify=_draft_ids), "draft_probs": optional(FLOATS)}
DRAW = {"seed": _integers(_seed), "step": _integers(_bits), "flags_invalid_rows": FLAG}
