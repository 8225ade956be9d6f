"""logitkit loss: the cross-entropy and perplexity of saved logits."""

import argparse
import json
import math
from typing import Any

import numpy as np

from logitkit import _errors
from logitkit._arrays import NumpyArray
from logitkit._cli import files
from logitkit._cli.report import Report, UnusableError, reworded, table
from logitkit._cross_entropy import cross_entropy


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("logits", metavar="LOGITS")
    add("labels", metavar="LABELS", help="a class for each position, or probabilities")
    add("--dim", type=int, help="the class axis (default: the one that the shapes imply)")
    add("--shift", action="store_true", help="score position t against label t + 1")
    add("--weight", metavar="FILE", help="a weight for each class")
    add("--ignore-index", type=int, default=-100, metavar="ID", help="default: -100")
    add("--reduction", choices=["mean", "sum", "none"], default="mean")
    add("--label-smoothing", type=float, default=0.0, metavar="X")
    add("--logit-scale", type=float, default=1.0, metavar="X", help="multiplies the logits")
    add("--softcap", type=float, metavar="C", help="turns a logit x into C * tanh(x / C)")
    add("--z-loss", type=float, default=0.0, metavar="Z", help="adds Z * logsumexp^2")
    add("--normalizer", type=float, metavar="N", help="replaces the mean's denominator")


def run(flags: argparse.Namespace) -> Report:
    logits, labels = _aligned(
        files.read_tensor(flags.logits, "floats"), files.read_tensor(flags.labels, "ids"), flags
    )
    weight = None if flags.weight is None else _read_weight(flags.weight)
    # The perplexity is the model's own: the terms that only serve training are left out of it.
    model: dict[str, Any] = {
        "dim": -1,
        "ignore_index": flags.ignore_index,
        "logit_scale": flags.logit_scale,
        "softcap": flags.softcap,
        "out_dtype": np.float64,
    }
    try:
        surprise = cross_entropy(logits, labels, reduction="none", **model)
        loss = cross_entropy(
            logits,
            labels,
            weight,
            reduction=flags.reduction,
            label_smoothing=flags.label_smoothing,
            z_loss=flags.z_loss,
            normalizer=flags.normalizer,
            **model,
        )
    except _errors.Error as error:
        file = {"input": flags.logits, "target": flags.labels, "weight": flags.weight}
        source = file.get(error.argument)
        if source and flags.shift and error.position:
            source += " (shifted by one)"
        raise reworded(error, source) from None

    ignored = 0 if labels.ndim == logits.ndim else int(np.sum(labels == flags.ignore_index))
    counted = surprise.size - ignored
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(surprise.sum() / counted)) if counted else math.nan
    nans = np.argwhere(np.isnan(surprise))
    facts = {
        "loss": loss.tolist(),
        "perplexity": perplexity,
        "counted": counted,
        "ignored": ignored,
        "nan_count": len(nans),
    }
    first, *more = np.array2string(loss, formatter={"all": "{:.8g}".format}).split("\n")
    rows: list[tuple[str, object]] = [
        ("loss", first),
        *(("", line) for line in more),
        ("perplexity", f"{perplexity:.8g}"),
        ("counted", counted),
        ("ignored", ignored),
    ]
    if len(nans):
        cause = "whose logits hold NaN or +inf, or only -inf"
        label = labels[tuple(nans[0])]
        if len(wrong := np.flatnonzero(~np.isfinite(label))):
            value = json.dumps(float(label[wrong[0]]))
            cause = f"where {flags.labels} holds {value} for class {wrong[0]}"
        rows.append(("FAILED", f"NaN at {len(nans)} positions, first {nans[0].tolist()}, {cause}"))
    return Report(facts, table(rows), passed=len(nans) == 0)


def _read_weight(argument: str) -> NumpyArray:
    weight = files.read_tensor(argument, "floats")
    weight = weight.reshape(files.without_leading_ones(weight.shape) or (1,))
    return weight.astype(np.float64) if weight.dtype.kind in "iu" else weight


def _aligned(
    logits: NumpyArray, labels: NumpyArray, flags: argparse.Namespace
) -> tuple[NumpyArray, NumpyArray]:
    """Views with the classes last, whose positions are numbered as in the labels' file."""
    trim = files.without_leading_ones
    is_soft = labels.dtype.kind not in "iub" and trim(labels.shape) == trim(logits.shape)
    if not is_soft:
        advice = f" Probabilities need the logits' shape, {logits.shape}."
        labels = files.as_ids(labels, flags.labels, advice=advice)
    axis = _class_axis(logits.shape, None if is_soft else labels.shape, flags)
    if is_soft:
        labels = np.moveaxis(labels.reshape(logits.shape), axis, -1)
    logits = np.moveaxis(logits, axis, -1)
    if not is_soft:
        logits = logits.reshape(*labels.shape, logits.shape[-1])
    if not flags.shift:
        return logits, labels
    if logits.ndim < 2:
        raise UnusableError(f"--shift needs a sequence, but {flags.logits} holds one position.")
    return logits[..., :-1, :], labels[..., 1:, :] if is_soft else labels[..., 1:]


def _class_axis(
    shape: tuple[int, ...], positions: tuple[int, ...] | None, flags: argparse.Namespace
) -> int:
    """Language models put the classes last, and PyTorch second. Leading axes of 1 do not count.

    `positions` is the shape of class labels, and None for probabilities.
    """
    trim = files.without_leading_ones
    rank, last = len(shape), len(shape) - 1
    has_shape = f"{flags.logits} has shape {shape}"
    if rank == 0:
        raise UnusableError(f"{has_shape}, but logits need a class axis.")
    leading_ones = rank - len(trim(shape))
    if flags.dim is not None:
        if not -rank <= flags.dim < rank:
            raise UnusableError(f"--dim is {flags.dim}, but {has_shape}.")
        axes = [int(flags.dim) % rank]
    else:
        axes = sorted({last, *range(1, min(leading_ones + 2, rank))})
    if positions is not None:
        axes = [axis for axis in axes if trim(shape[:axis] + shape[axis + 1 :]) == trim(positions)]
    if not axes:
        raise UnusableError(
            f"{has_shape}, but {flags.labels} has shape {positions}. Labels need the shape of the "
            "logits without the class axis, which --dim names."
        )
    is_one_batch = rank - leading_ones <= 2 and (positions is None or len(positions) <= 1)
    if len(axes) > 1 and not is_one_batch:
        choices = " or ".join(f"--dim {axis}" for axis in axes)
        raise UnusableError(f"{has_shape}, so the class axis is ambiguous. Pass {choices}.")
    return axes[-1]
