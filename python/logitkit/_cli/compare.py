"""logitkit compare: a row for each tensor of two files."""

import argparse
import dataclasses
import re
from typing import Any

from logitkit import _errors
from logitkit._argmax import argmax
from logitkit._arrays import FLOAT_NAMES, NumpyArray
from logitkit._cli import files
from logitkit._cli.report import Report, table
from logitkit._compare import RULES, compare

_COLUMNS = "tensor result shape dtypes beyond max_abs at MERE MARE NaN inf argmax".split()  # noqa: SIM905


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("actual", metavar="ACTUAL", help="what the port computed")
    add("golden", metavar="GOLDEN", help="what it should have computed")
    add("--rule", choices=RULES, default="close", help="atol and rtol, or MERE and MARE")
    add("--atol", type=float, metavar="X", help="default: by the coarser dtype")
    add("--rtol", type=float, metavar="X", help="default: by the coarser dtype")
    add("--equal-nan", action="store_true", help="let a NaN match a NaN")


def run(flags: argparse.Namespace) -> Report:
    actual, golden = files.open_source(flags.actual), files.open_source(flags.golden)
    if files.UNNAMED in actual.readers or files.UNNAMED in golden.readers:
        ours, theirs = actual.only_name(), golden.only_name()
        rows = [
            _measure(ours or theirs or actual.label, actual.read(ours), golden.read(theirs), flags)
        ]
    else:
        rows = []
        for name in sorted(actual.readers | golden.readers, key=_natural_order):
            if name in actual.readers and name in golden.readers:
                rows.append(_measure(name, actual.read(name), golden.read(name), flags))
            else:
                lacking = golden if name in actual.readers else actual
                rows.append(_failure(name, f"missing from {lacking.label}"))

    failed = [row["name"] for row in rows if not row["passed"]]
    verdict = f"{len(rows) - len(failed)} of {len(rows)} passed"
    if failed and len(rows) > 1:
        verdict += f"; the first to fail is {failed[0]}"
    text = f"{table([_COLUMNS, *map(_cells, rows)])}\n{verdict}"
    return Report({"tensors": rows}, text, passed=not failed)


def _natural_order(name: str) -> list[str | int]:
    """layers.2 comes before layers.10, so that the first failure is the earliest layer's."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def _failure(name: str, problem: str) -> dict[str, Any]:
    return {"name": name, "passed": False, "problem": problem}


def _measure(
    name: str, actual: NumpyArray, golden: NumpyArray, flags: argparse.Namespace
) -> dict[str, Any]:
    if files.without_leading_ones(actual.shape) != files.without_leading_ones(golden.shape):
        return _failure(name, f"shape {actual.shape} against {golden.shape}")
    shape = min(actual.shape, golden.shape, key=len)
    actual, golden = actual.reshape(shape), golden.reshape(shape)
    options = {key: getattr(flags, key) for key in ("rule", "atol", "rtol", "equal_nan")}
    try:
        found = compare(actual, golden, **options)
    except _errors.Error as error:
        if error.argument in ("actual", "golden"):
            error.args = (f"{getattr(flags, error.argument)}, tensor {name}: {error}",)
        raise
    return {
        "name": name,
        "shape": shape,
        "dtypes": [actual.dtype.name, golden.dtype.name],
        **dataclasses.asdict(found),
        "argmax": _argmax_agreement(actual, golden),
    }


def _argmax_agreement(actual: NumpyArray, golden: NumpyArray) -> dict[str, int] | None:
    """How many rows along the last axis would give the same greedy token."""
    are_floats = actual.dtype.name in FLOAT_NAMES and golden.dtype.name in FLOAT_NAMES
    if not are_floats or actual.ndim == 0 or actual.size == 0:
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
    ]
