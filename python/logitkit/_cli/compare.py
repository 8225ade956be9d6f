"""logitkit compare: a row for each tensor of two files, and the layer where they diverge."""

import argparse
import dataclasses
from typing import Any

from logitkit import _errors
from logitkit._argmax import argmax
from logitkit._arrays import FLOAT_NAMES, NumpyArray
from logitkit._cli import divergence, files, layers
from logitkit._cli.report import Report, UnusableError, escaped, reworded, table
from logitkit._compare import RULES, compare

_COLUMNS = "tensor result shape dtypes beyond max_abs at MERE MARE NaN inf argmax rel_l2"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("actual", metavar="ACTUAL", help="what the port computed")
    add("golden", metavar="GOLDEN", help="what it should have computed")
    add("--rule", choices=RULES, default="close", help="atol and rtol, or MERE and MARE")
    add("--atol", type=float, metavar="X", help="default: by the coarser dtype")
    add("--rtol", type=float, metavar="X", help="default: by the coarser dtype")
    add("--equal-nan", action="store_true", help="let a NaN match a NaN")
    add("--skip-missing", action="store_true", help="leave out tensors that one file lacks")


def run(flags: argparse.Namespace) -> Report:
    actual, golden = files.open_source(flags.actual), files.open_source(flags.golden)
    order, names = layers.in_order(golden, actual)
    if files.UNNAMED in actual.readers or files.UNNAMED in golden.readers:
        ours, theirs = actual.only_name(), golden.only_name()
        pairs = {ours or theirs or actual.label: (ours, theirs)}
    else:
        pairs = {name: (name, name) for name in names}

    rows, missing = [], 0
    errors: dict[str, divergence.Error | None] = dict.fromkeys(pairs)
    for name, (ours, theirs) in pairs.items():
        if ours in actual.readers and theirs in golden.readers:
            row, errors[name] = _measure(name, actual.read(ours), golden.read(theirs), flags)
            rows.append(row)
        elif not flags.skip_missing:
            missing += 1
            lacking = golden if ours in actual.readers else actual
            rows.append(_failure(name, f"missing from {lacking.label}"))
    if not rows:
        raise UnusableError(f"{actual.label} and {golden.label} have no tensor's name in common.")

    failed = [row["name"] for row in rows if not row["passed"]]
    verdict = f"{len(rows) - len(failed)} of {len(rows)} passed"
    if failed and len(rows) > 1:
        verdict += f"; the first to fail is {failed[0]}"
    notes = [verdict]
    if 0 < missing < len(rows):
        notes.append(f"one file lacks {missing} of them, which --skip-missing leaves out")
    parts = [table([_COLUMNS.split(), *map(_cells, rows)])]
    diverges_at = None
    measured = {name: error for name, error in errors.items() if error is not None}
    if len(measured) > 1 and any(error.rel_l2 for error in measured.values()):
        diverges_at, sentence = divergence.first_jump(errors)
        parts.append(f"\n{divergence.chart(measured, diverges_at)}\n")
        if order == "names":
            notes.append("neither file has an order of execution, so it is guessed from the names")
        notes.append(sentence)
    facts = {"diverges_at": diverges_at, "order": order, "tensors": rows}
    return Report(facts, "\n".join([*parts, *map(escaped, notes)]), passed=not failed)


def _failure(name: str, problem: str) -> dict[str, Any]:
    return {"name": name, "passed": False, "problem": problem}


def _measure(
    name: str, actual: NumpyArray, golden: NumpyArray, flags: argparse.Namespace
) -> tuple[dict[str, Any], divergence.Error | None]:
    if files.without_leading_ones(actual.shape) != files.without_leading_ones(golden.shape):
        return _failure(name, f"shape {actual.shape} against {golden.shape}"), None
    shape = min(actual.shape, golden.shape, key=len)
    actual, golden = actual.reshape(shape), golden.reshape(shape)
    options = {key: getattr(flags, key) for key in ("rule", "atol", "rtol", "equal_nan")}
    try:
        found = compare(actual, golden, **options)
    except _errors.Error as error:
        is_side = error.argument in ("actual", "golden")
        source = f"{getattr(flags, error.argument)}, tensor {name}" if is_side else None
        raise reworded(error, source) from None
    are_floats = actual.dtype.name in FLOAT_NAMES and golden.dtype.name in FLOAT_NAMES
    relative = divergence.measure(actual, golden) if are_floats else None
    return {
        "name": name,
        "shape": shape,
        "dtypes": [actual.dtype.name, golden.dtype.name],
        **dataclasses.asdict(found),
        "argmax": _argmax_agreement(actual, golden) if are_floats else None,
        "rel_l2": relative and relative.rel_l2,
    }, relative


def _argmax_agreement(actual: NumpyArray, golden: NumpyArray) -> dict[str, int] | None:
    """How many rows along the last axis would give the same greedy token."""
    if actual.ndim == 0 or actual.size == 0:
        return None
    same = argmax(actual, -1) == argmax(golden, -1)
    return {"agreeing": int(same.sum()), "rows": int(same.size)}


def _cells(row: dict[str, Any]) -> list[object]:
    start = [row["name"], "ok" if row["passed"] else "FAILED"]
    if "problem" in row:
        return [*start, row["problem"]]
    return [
        *start,
        row["shape"],
        "/".join(dict.fromkeys(row["dtypes"])),
        f"{row['mismatch_count']} of {row['count']}",
        f"{row['max_abs']:.3g}",
        list(row["worst_index"]) if row["max_abs"] else "-",
        f"{row['mere']:.3g}",
        f"{row['mare']:.3g}",
        f"{row['nan_count']}/{row['golden_nan_count']}",
        f"{row['inf_count']}/{row['golden_inf_count']}",
        "{agreeing} of {rows}".format(**row["argmax"]) if row["argmax"] else "-",
        "-" if row["rel_l2"] is None else f"{row['rel_l2']:.3g}",
    ]
