"""Turns the sampler's keywords into the numbers and arrays that the extension takes.

Only their types are checked here. torch.compile traces through all of it.
"""

import operator
import secrets
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from logitkit import _arrays, _errors, _options

# One of _arrays' conversions.
Convert: TypeAlias = Callable[[str, str, Any], Any]
# (op, name, value, convert) to an array of the logits' kind, on their device.
Place: TypeAlias = Callable[[str, str, Any, Convert], Any]

_LISTS = (list, tuple, range)


class SampleSettings(NamedTuple):
    """The extension reads these by position. The first NUMBERS may be numbers."""

    seed: Any
    step: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    repetition_penalty: Any
    presence_penalty: Any
    frequency_penalty: Any
    bias_ids: Any
    bias_values: Any
    allowed: Any
    prompt_ids: Any
    output_ids: Any


NUMBERS = 9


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


def sample_settings(op: str, place: Place, seed: Any, step: Any, given: Filters) -> SampleSettings:
    return SampleSettings(
        None if seed is None else _integers(op, place, "seed", seed, _seed),
        None if step is None else _integers(op, place, "step", step, _bits),
        _numbers(op, place, "temperature", given.temperature, 1.0),
        0 if given.top_k is None else _integers(op, place, "top_k", given.top_k, _top_k),
        _numbers(op, place, "top_p", given.top_p, 1.0),
        _numbers(op, place, "min_p", given.min_p, 0.0),
        _numbers(op, place, "repetition_penalty", given.repetition_penalty, 1.0),
        _numbers(op, place, "presence_penalty", given.presence_penalty, 0.0),
        _numbers(op, place, "frequency_penalty", given.frequency_penalty, 0.0),
        *((None, None) if given.logit_bias is None else _bias(op, place, given.logit_bias)),
        None if given.allowed is None else place(op, "allowed", given.allowed, _arrays.as_array),
        None if given.prompt_ids is None else _ids(op, place, "prompt_ids", given.prompt_ids),
        None if given.output_ids is None else _ids(op, place, "output_ids", given.output_ids),
    )


def flags_invalid_rows(op: str, on_invalid: object) -> bool:
    if on_invalid not in ("raise", "flag"):
        why = f'is {on_invalid!r}, but must be "raise" or "flag".'
        raise _errors.refusal(_errors.ValueError, op, "on_invalid", on_invalid, why)
    return on_invalid == "flag"


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or _arrays.is_tensor(value)


def _map(function: Callable[[Any], Any], nested: Any) -> Any:
    if isinstance(nested, _LISTS):
        return [_map(function, entry) for entry in nested]
    return function(nested)


def _numbers(op: str, place: Place, name: str, value: Any, neutral: float) -> Any:
    if type(value) is float:
        return value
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
    if isinstance(value, int):
        return read(op, name, value)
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


def _padded(rows: list[list[Any]], padding: float) -> list[list[Any]]:
    longest = max([len(row) for row in rows] + [1])
    return [row + [padding] * (longest - len(row)) for row in rows]


def _ids(op: str, place: Place, name: str, value: Any) -> Any:
    if isinstance(value, _LISTS):
        if len(value) == 0:
            return None
        first = value[0]
        if first is None or isinstance(first, _LISTS) or (_is_array(first) and first.ndim > 0):
            rows = [_row_of_ids(op, name, row) for row in value]
            is_deeper = any(len(row) > 0 and isinstance(row[0], _LISTS) for row in rows)
            value = rows if is_deeper else _padded(rows, -1)
    return place(op, name, value, _arrays.as_ids)


def _row_of_ids(op: str, name: str, row: Any) -> list[Any]:
    if row is None or isinstance(row, _LISTS):
        return [] if row is None else list(row)
    if _is_array(row) and row.ndim > 0:
        return list(row.tolist())
    why = f"mixes lists with {row!r}. Give one list of ids, or one for each row."
    raise _errors.refusal(_errors.TypeError, op, name, type(row).__name__, why)


def _bias(op: str, place: Place, value: Any) -> tuple[Any, Any]:
    name = "logit_bias"
    ids: Any
    biases: Any
    if isinstance(value, Mapping):
        if len(value) == 0:
            return None, None
        ids, biases = _entries(op, value)
    elif isinstance(value, tuple) and len(value) == 2 and _is_array(value[0]):
        ids, biases = value
    elif isinstance(value, _LISTS) and all(
        row is None or isinstance(row, Mapping) for row in value
    ):
        if len(value) == 0:
            return None, None
        rows = [_entries(op, {} if row is None else row) for row in value]
        ids, biases = _padded([row[0] for row in rows], -1), _padded([row[1] for row in rows], 0.0)
    else:
        kind = type(value).__name__
        why = (
            f"is a {kind}, but must be a map from id to bias, a list with one for each row, or a "
            "pair of arrays (ids, biases)."
        )
        raise _errors.refusal(_errors.TypeError, op, name, kind, why)
    return place(op, name, ids, _arrays.as_ids), place(op, name, biases, _arrays.as_floats)


def _entries(op: str, biases: Any) -> tuple[list[int], list[float]]:
    ids = [_options.integer(op, "logit_bias", token) for token in biases]
    if -1 in ids:  # An array's padding, which a map does not need.
        why = "has the id -1, outside the vocabulary. Ids do not count from the end."
        raise _errors.refusal(_errors.IndexError, op, "logit_bias", -1, why)
    return ids, [_options.number(op, "logit_bias", bias) for bias in biases.values()]
