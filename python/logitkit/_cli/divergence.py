"""Tells a bug from rounding: rounding errors grow gradually from layer to layer, and a bug jumps.

The constants lie above what correct bfloat16 runs of distilgpt2, SmolLM2-135M, T5, BERT, Whisper
and small random models showed against float32.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import ml_dtypes
import numpy as np

from logitkit._arrays import NumpyArray
from logitkit._cli.layers import layer_of, modules_between
from logitkit._cli.report import table

# The relative error of one rounding. Wider types get more than theirs, because there the order of
# a sum and the accuracy of exp dominate, and float64 models keep parts in float32.
_ROUNDOFF = {np.dtype(ml_dtypes.bfloat16): 2.0**-8, np.dtype(np.float16): 2.0**-11}
_WIDE_ROUNDOFF = 2.0**-18
_JUMP = 3.0  # A correct module multiplies the largest error so far by less than this.
_LEAST_ERROR, _LEAST_GAIN = 3.5, 1.25  # In roundoffs. Nothing smaller is a jump.
# A norm's weights may favour the small channels. One of Whisper's turns 1.4 roundoffs into 7.3.
_NORM, _LEAST_NORM_ERROR = re.compile(r"(norm|\bln)[^.]*$", re.IGNORECASE), 12.0
# `model.to(bfloat16)` rounds the rotary frequencies, so an angle's error grows with its position.
_ROTARY, _ERROR_PER_POSITION = re.compile(r"rotary|rope"), 0.2
# In half precision, a router's near ties send some tokens to other experts. That changes those
# tokens' rows, and shifts all rows inside the experts, where the tokens are grouped by expert.
_EXPERTS, _INSIDE_EXPERTS = re.compile(r"experts|moe"), re.compile(r"\bexperts\.")
_SPREAD = 2.0  # Attention spreads those tokens' error over all rows, to this times its input's.
# From a generation's second step on, the tokens are the model's own, and a near tie changes them.
_NEXT_TOKENS = re.compile(r"\b(embed_tokens|embed_in|wte|word_embeddings)#[0-9]+$")
_MASKED = -65504.0  # A mask holds -inf or its dtype's lowest number, of which this is the highest.
_GAIN_SHARE = 0.65  # A gain counts where it is at least this part of the whole error.
_GAIN_ROWS, _GAIN_VALUES = 8, 256  # Fewer do not average the rounding errors out.
_TELLING_VALUES = 16  # Masks and constants fit a narrow type by chance.
_CHUNK, _SAMPLE = 1 << 20, 1 << 16
_BAR_PER_DECADE, _DECADES = 10, 5
_NO_JUMP = "the error never jumps above the noise"


@dataclass(frozen=True)
class Error:
    """How far one float tensor is from its reference.

    Attributes:
        rel_l2: norm(actual - golden) / norm(golden). Unmatched NaNs and infinities make it inf.
        quartile: The lower quartile of the rows' relative errors, which a few rows cannot move.
        gain: The median of actual / golden - 1. Rounding has none, so it shows a wrong scale, such
            as a norm's epsilon gives, that is too small to make `rel_l2` jump.
        roundoff: That of the coarser side.
        positions: The length of the last axis but one.
    """

    rel_l2: float
    quartile: float
    gain: float
    roundoff: float
    positions: int


class Finding(NamedTuple):
    """`name` is the tensor where the port diverges, if there is one."""

    name: str | None
    sentence: str


@np.errstate(all="ignore")
def measure(actual: NumpyArray, golden: NumpyArray) -> Error:
    rows, positions = math.prod(actual.shape[:-1]), math.prod(actual.shape[-2:-1])
    actual, golden = actual.reshape(-1), golden.reshape(-1)
    distance = size = 0.0
    for start in range(0, actual.size, _CHUNK):
        ours, theirs = (side[start : start + _CHUNK].astype(float) for side in (actual, golden))
        same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
        masked = np.maximum(ours, theirs) <= _MASKED
        distance += np.square(ours - theirs).sum(where=~(same | masked))
        size += np.square(theirs).sum(where=np.isfinite(theirs) & ~masked)
    if distance == 0:
        return Error(0.0, 0.0, 0.0, _WIDE_ROUNDOFF, positions)
    rel_l2 = float(np.sqrt(distance / size))
    quartile = _quartile(actual.reshape(rows, -1), golden.reshape(rows, -1))

    step = actual.size // _SAMPLE | 1  # An odd step visits every channel of an even width.
    actual, golden = actual[::step], golden[::step]
    ratios = actual.astype(float) / golden.astype(float)
    ratios = ratios[np.isfinite(ratios)]
    has_gain = rows >= _GAIN_ROWS and ratios.size >= _GAIN_VALUES
    return Error(
        math.inf if math.isnan(rel_l2) else rel_l2,
        quartile,
        float(np.median(ratios)) - 1 if has_gain else 0.0,
        max(_roundoff(actual), _roundoff(golden)),
        positions,
    )


def _quartile(actual: NumpyArray, golden: NumpyArray) -> float:
    step = actual.size // _CHUNK + 1
    ours, theirs = (side[::step].astype(float) for side in (actual, golden))
    errors = np.linalg.norm(ours - theirs, axis=1) / np.linalg.norm(theirs, axis=1)
    errors = errors[np.isfinite(errors)]
    return float(np.quantile(errors, 0.25)) if errors.size else 0.0


def _roundoff(values: NumpyArray) -> float:
    """The values tell too, since many ports widen their tensors to save them."""
    wide = values.astype(float)
    is_telling = len(np.unique(wide[: _SAMPLE // 16])) >= _TELLING_VALUES
    for dtype, roundoff in _ROUNDOFF.items():
        fits = np.array_equal(wide.astype(dtype).astype(float), wide, equal_nan=True)
        if values.dtype.name == dtype.name or (is_telling and fits):
            return roundoff
    return _WIDE_ROUNDOFF


def first_jump(errors: Mapping[str, Error | None]) -> Finding:
    """`errors` is in the order of execution, with None for a tensor that could not be compared."""
    roundoff = max(error.roundoff for error in errors.values() if error)
    is_routed = roundoff > _WIDE_ROUNDOFF and any(map(_EXPERTS.search, errors))
    noise = gain_noise = last = 0.0
    steps, previous = 0, ""
    for name, error in errors.items():
        if is_routed and _INSIDE_EXPERTS.search(name):
            continue
        steps += 1
        if error is None:
            continue
        size = error.quartile if is_routed and error.rel_l2 < math.inf else error.rel_l2
        # Noise also grows in the modules that were not compared.
        slack = max(steps, modules_between(previous, name)) ** (1 / 3)
        steps, previous = 0, name
        limit = slack * max(_JUMP * noise, _least_error(name, error) * roundoff)
        if size > max(limit, _SPREAD * last):
            if _NEXT_TOKENS.search(name):
                return Finding(None, f"{_NO_JUMP} up to {name}, where the runs' tokens differ")
            cause = f"the relative L2 error jumps from {noise:.2g} to {error.rel_l2:.2g}"
            return Finding(name, f"diverges at {name}: {cause}")
        gain = abs(error.gain)
        is_scaled = gain > _GAIN_SHARE * error.rel_l2
        if is_scaled and gain > slack * max(_JUMP * gain_noise, _LEAST_GAIN * roundoff):
            cause = f"its values are {1 + error.gain:.6g} times the golden ones"
            return Finding(name, f"diverges at {name}: {cause}")
        noise, gain_noise, last = max(noise, size), max(gain_noise, gain), error.rel_l2
    return Finding(None, f"{_NO_JUMP} before it")


def _least_error(name: str, error: Error) -> float:
    if _ROTARY.search(name):
        return max(_LEAST_ERROR, _ERROR_PER_POSITION * error.positions)
    return _LEAST_NORM_ERROR if _NORM.search(name) else _LEAST_ERROR


def chart(errors: Mapping[str, Error], marked: str | None) -> str:
    """A bar for each layer's largest error, on a logarithmic scale."""
    layers = [(layer, list(names)) for layer, names in groupby(errors, layer_of)]
    worst = [max(errors[name].rel_l2 for name in names) for _, names in layers]
    decades = [math.log10(error) for error in worst if 0 < error < math.inf] or [0.0]
    high = math.ceil(max(decades))
    low = max(math.ceil(min(decades)) - 1, high - _DECADES)
    axis = "".join(f"1e{power}".ljust(_BAR_PER_DECADE) for power in range(low, high + 1))
    rows = [("layer", "rel_l2", axis)]
    for (layer, names), error in zip(layers, worst, strict=True):
        decade = min(max(math.log10(error), low), high) if error else None
        bar = "" if decade is None else "#" * (1 + round((decade - low) * _BAR_PER_DECADE))
        rows.append((layer, f"{error:.2g}", bar + (" <--" if marked in names else "")))
    return table(rows)
