"""Turns the sampler's keywords into the numbers and arrays that the extension takes.

Only their types are checked here. torch.compile traces through all of it.
"""

import operator
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from logitkit import _arrays, _errors, _masked, _options

# One of _arrays' conversions.
Convert: TypeAlias = Callable[[str, str, Any], Any]
# (op, name, value, convert) to an array of the logits' kind, on their device.
Place: TypeAlias = Callable[[str, str, Any, Convert], Any]

_LISTS = (list, tuple, range)
# A bad key of `logit_bias` becomes this id when bad rows are flagged. The kernels would skip -1 as
# padding, and an id beyond int64 cannot reach them.
_FLAGGED_ID = -2


# What `sample_settings` returns, which the extension reads by position.
NUMBERS = (
    "seed",
    "step",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
SETTINGS = (*NUMBERS, "bias_ids", "bias_values", "allowed", "prompt_ids", "output_ids")


class Filters(NamedTuple):
    """The keywords that all sampling functions take, as they were given."""

    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    logit_bias: Any
    allowed: Any
    prompt_ids: Any
    output_ids: Any
    repetition_penalty: Any
    presence_penalty: Any
    frequency_penalty: Any


def sample_settings(
    op: str, place: Place, seed: Any, step: Any, flags: bool, given: Filters
) -> tuple[Any, ...]:
    """The values of SETTINGS. A decode loop calls it for each token, so floats pass at once."""
    heat, top_k, top_p, min_p, bias, allowed, prompt, output, repeat, presence, frequency = given
    return (
        None if seed is None else _integers(op, place, "seed", seed, _seed),
        None if step is None else _integers(op, place, "step", step, _bits),
        heat if type(heat) is float else _numbers(op, place, "temperature", heat, 1.0),
        0 if top_k is None else _integers(op, place, "top_k", top_k, _top_k),
        top_p if type(top_p) is float else _numbers(op, place, "top_p", top_p, 1.0),
        0.0 if min_p is None else _numbers(op, place, "min_p", min_p, 0.0),
        repeat if type(repeat) is float else _numbers(op, place, "repetition_penalty", repeat, 1.0),
        presence
        if type(presence) is float
        else _numbers(op, place, "presence_penalty", presence, 0.0),
        frequency
        if type(frequency) is float
        else _numbers(op, place, "frequency_penalty", frequency, 0.0),
        *((None, None) if bias is None else _bias(op, place, bias, flags)),
        None if allowed is None else place(op, "allowed", allowed, _arrays.as_array),
        None if prompt is None else _ids(op, place, "prompt_ids", prompt),
        None if output is None else _ids(op, place, "output_ids", output),
    )


def flags_invalid_rows(op: str, on_invalid: object) -> bool:
    if on_invalid not in ("raise", "flag"):
        why = f'is {on_invalid!r}, but must be "raise" or "flag".'
        raise _errors.refusal(_errors.ValueError, op, "on_invalid", on_invalid, why)
    return on_invalid == "flag"


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or _arrays.is_tensor(value)


def _map(function: Callable[[Any], Any], nested: Any) -> Any:
    if isinstance(nested, _LISTS):
        return [_map(function, entry) for entry in nested]
    return function(nested)


def _numbers(op: str, place: Place, name: str, value: Any, neutral: float) -> Any:
    if value is None:
        return neutral
    if isinstance(value, _LISTS):
        value = _map(lambda one: neutral if one is None else _options.number(op, name, one), value)
    elif not _is_array(value):
        return _options.number(op, name, value)
    return place(op, name, value, _arrays.as_floats)


def _integers(
    op: str, place: Place, name: str, value: Any, read: Callable[[str, str, Any], int]
) -> Any:
    if type(value) is int and 0 <= value < 1 << 63:
        return value
    if isinstance(value, _LISTS):
        value = _map(lambda one: read(op, name, one), value)
    elif not _is_array(value):
        return read(op, name, value)
    return place(op, name, value, _arrays.as_ids)


def _top_k(op: str, name: str, value: Any) -> int:
    return 0 if value is None else _options.integer(op, name, value)


def _bits(op: str, name: str, value: Any) -> int:
    """A signed or unsigned 64-bit integer, as the int64 with its bits."""
    if isinstance(value, np.integer):
        value = operator.index(value)
    if isinstance(value, int) and 1 << 63 <= value < 1 << 64:
        return value - (1 << 64)
    return _options.integer(op, name, value)


def _seed(op: str, name: str, value: Any) -> int:
    return _bits(op, name, secrets.randbits(64) if value is None else value)


def split_seeds(op: str, seeds: Any) -> tuple[Any, Any] | None:
    """For a list of seeds that holds None: the list with 0 in those places, and their mask."""
    if not isinstance(seeds, _LISTS) or not _holds_none(seeds):
        return None
    given = _map(lambda one: 0 if one is None else _bits(op, "seed", one), seeds)
    return given, _map(lambda one: one is None, seeds)


def _holds_none(nested: Any) -> bool:
    return any(_holds_none(one) for one in nested) if isinstance(nested, _LISTS) else nested is None


def _padded(rows: list[list[Any]], padding: float) -> list[list[Any]]:
    longest = max([len(row) for row in rows] + [1])
    return [row + [padding] * (longest - len(row)) for row in rows]


def _ids(op: str, place: Place, name: str, value: Any) -> Any:
    if isinstance(value, _LISTS):
        if len(value) == 0:
            return None
        first: Any = value[0]
        if first is None or isinstance(first, _LISTS) or (_is_array(first) and first.ndim > 0):
            rows = [_row_of_ids(op, name, i, row) for i, row in enumerate(value)]
            is_deeper = any(len(row) > 0 and isinstance(row[0], _LISTS) for row in rows)
            value = rows if is_deeper else _padded(rows, -1)
    return place(op, name, value, _arrays.as_ids)


def _row_of_ids(op: str, name: str, index: int, row: Any) -> list[Any]:
    if row is None or isinstance(row, _LISTS):
        return [] if row is None else list(row)
    _masked.refuse(op, name, row, (index,))
    if _is_array(row) and row.ndim > 0:
        return list(row.tolist())
    why = f"mixes lists with {row!r}. Give one list of ids, or one for each row."
    raise _errors.refusal(_errors.TypeError, op, name, type(row).__name__, why)


def _bias(op: str, place: Place, value: Any, flags: bool) -> tuple[Any, Any]:
    name = "logit_bias"
    ids: Any
    biases: Any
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
        rows = [_entries(op, {} if row is None else row, flags) for row in value]
        ids, biases = _padded([row[0] for row in rows], -1), _padded([row[1] for row in rows], 0.0)
    else:
        kind = type(value).__name__
        why = (
            f"is a {kind}, but must be a map from id to bias, a list with one for each row, or a "
            "pair of arrays (ids, biases)."
        )
        raise _errors.refusal(_errors.TypeError, op, name, kind, why)
    return place(op, name, ids, _arrays.as_ids), place(op, name, biases, _arrays.as_floats)


def _entries(op: str, biases: Any, flags: bool) -> tuple[list[int], list[float]]:
    ids = [_bias_id(op, key, flags) for key in biases]
    return ids, [_options.number(op, "logit_bias", bias) for bias in biases.values()]


def _bias_id(op: str, key: Any, flags: bool) -> int:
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
