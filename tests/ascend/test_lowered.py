"""The kernels compile for an Ascend 910B2, and their tiles fit its on-chip memory."""

import itertools
import re

import pytest
import torch
from torch import bfloat16, float16, float32, int32, int64

from cann_bench._launches import launches, problem_of
from cann_bench._plan import best_plan, plans
from cases import CASES
from lowering import compiler_log, linalg_of


def empty(*shape, dtype=float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def launches_of(logits, target, reduction, ignore_index=-100, plan=None):
    problem = problem_of(logits, target, reduction, 48)
    out = empty(dtype=logits.dtype)
    return launches(problem, plan or best_plan(problem), logits, target, out, ignore_index)[0]


def assert_lowers(launch, folder):
    """Returns the lowered code. Only hivmc, which would make a binary of it, may be missing."""
    log = compiler_log(linalg_of(launch), folder)
    problems = re.findall(r"error: .*|ub overflow.*|overflow detected.*", log)
    assert not problems, f"{problems} for {launch}"
    assert "IR Dump After ConvertHIVMToStandard" in log
    assert "Cannot find hivmc" in log
    return log


def test_an_oversized_tile_is_refused(tmp_path):
    launch = launches_of(empty(4096, 16384), empty(4096, dtype=int64), "none")[0]
    launch.arguments["tile_classes"] *= 4
    with pytest.raises(AssertionError, match="ub overflow"):
        assert_lowers(launch, tmp_path)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_public_case_runs_on_all_cores_and_has_no_scalar_loop(case, tmp_path):
    steps = launches_of(*case.tensors("meta"), case.reduction, case.ignore_index)
    assert steps[0].programs == 48
    for launch in steps:
        # The two loops are those over the jobs and the classes.
        assert assert_lowers(launch, tmp_path).count("scf.for") <= 2


OTHER_CALLS = {
    "soft rows": (empty(4096, 16384), empty(4096, 16384), "mean"),
    "soft columns, split": (empty(3, 4001, 91, dtype=bfloat16), empty(3, 4001, 91), "none"),
    "soft packed": (empty(1 << 21, 7, dtype=float16), empty(1 << 21, 7, dtype=float16), "sum"),
    "strided rows": (empty(4096, 2000, dtype=float16)[:, ::2], empty(4096, dtype=int32), "none"),
    "strided labels": (empty(64, 100, 1024), empty(1024, 64, dtype=int64).T, "none"),
    "strided labels, 32 by 32": (empty(1000, 17), empty(1000, 2, dtype=int64)[:, 0], "mean"),
    "rank 8": (empty(*[3] * 8).permute(*range(7, -1, -1)), empty(*[3] * 7, dtype=int64), "none"),
    "sizes of 1": (empty(1, 1), empty(1, dtype=int32), "mean"),
    "no positions": (empty(0, 5), empty(0, dtype=int64), "mean"),
    "a huge ignore_index": (empty(1 << 21, 2), empty(1 << 21, dtype=int32), "none", 2**40),
}


@pytest.mark.parametrize("name", OTHER_CALLS)
def test_other_calls_lower(name, tmp_path):
    for launch in launches_of(*OTHER_CALLS[name]):
        assert_lowers(launch, tmp_path)


DTYPES = [(float32, int64), (float16, int32), (float32, float32), (bfloat16, bfloat16)]
TILINGS = [
    *itertools.product(["rows", "columns"], [1 << 20], DTYPES, ["nothing", "logits", "target"]),
    *itertools.product(["packed"], [2, 7, 8, 15], DTYPES, ["nothing"]),
    *itertools.product(["packed"], [2, 15], DTYPES[:2], ["target"]),
]


@pytest.mark.large
@pytest.mark.parametrize(("layout", "classes", "dtypes", "strided"), TILINGS, ids=str)
def test_the_largest_tile_of_each_width_fits(layout, classes, dtypes, strided, tmp_path):
    def tensor(name, dtype, *shape):
        step = 2 if strided == name else 1
        return empty(*shape[:-1], shape[-1] * step, dtype=dtype)[..., ::step]

    shape = (1, classes, 1 << 16) if layout == "columns" else (1 << 16, classes)
    target_shape = shape if dtypes[1].is_floating_point else shape[:1] + shape[2:]
    logits, target = tensor("logits", dtypes[0], *shape), tensor("target", dtypes[1], *target_shape)
    reduction = "none" if dtypes[0] == float16 else "mean"
    fitting = [p for p in plans(problem_of(logits, target, reduction, 48)) if p.layout == layout]
    assert fitting
    for plan in fitting[-1:] if layout == "packed" else fitting:
        assert_lowers(launches_of(logits, target, reduction, plan=plan)[0], tmp_path)
