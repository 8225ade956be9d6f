"""The kernels' results, in Triton's CPU interpreter."""

import math
import random

import numpy as np
import pytest
import torch
from torch import bfloat16, float16, float32
from torch.overrides import TorchFunctionMode

import cann_bench
import device_check
import interpreter
import tiles
from cann_bench import _plan, cross_entropy_loss
from cann_bench._launches import problem_of
from cases import CASES, Case, golden_loss, meets_thresholds, relative_errors

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, for inf and NaN.
INF, NAN = math.inf, math.nan
REDUCTIONS = ["none", "mean", "sum"]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_accurate(logits, target, reduction="none", ignore_index=-100):
    """The result is one within 1e-5 of the truth, rounded once. It also meets the thresholds."""
    loss = cross_entropy_loss(logits, target, reduction, ignore_index)
    golden = golden_loss(logits, target, reduction, ignore_index)
    assert (loss.dtype, loss.shape) == (logits.dtype, golden.shape)
    assert loss.is_contiguous()
    low, high = ((golden * (1 + s * 1e-5) + s * 1e-12).to(loss.dtype) for s in (-1, 1))
    assert torch.where(golden.isnan(), loss.isnan(), (low <= loss) & (loss <= high)).all()
    if meets_thresholds(golden.to(loss.dtype), golden):
        assert meets_thresholds(loss, golden)


def target_for(logits, kind):
    """A third of the labels are the peak, whose loss may be tiny, and some are ignored."""
    if kind.is_floating_point:
        return (torch.rand(logits.shape) - 0.2).clamp(min=0).to(kind)
    labels = torch.randint_like(peaks := logits.argmax(1), logits.shape[1])
    chance = torch.rand(labels.shape)
    return labels.where(chance > 0.3, peaks).where(chance < 0.9, -100).to(kind)


def plan_for(logits, target, reduction="none"):
    return _plan.best_plan(problem_of(logits, target, reduction, cann_bench._INTERPRETED_CORES))


# Each has a tile that is partly empty. The core counts keep the shapes small.
PATHS = {
    "rows": ((37, 1500), 2, "rows", False),
    "rows-split": ((1, 70_001), 48, "rows", True),
    "columns": ((3, 150, 61), 2, "columns", False),
    "columns-split": ((1, 1201, 61), 8, "columns", True),
    "packed": ((1100, 3), 2, "packed", False),
}


@pytest.fixture(params=PATHS)
def shape(request, monkeypatch):
    shape, cores, layout, is_split = PATHS[request.param]
    monkeypatch.setattr(cann_bench, "_INTERPRETED_CORES", cores)
    logits = torch.empty(shape)
    for target in logits, logits[:, 0].long():
        plan = plan_for(logits, target)
        assert (plan.layout, plan.splits > 1) == (layout, is_split)
    return shape


@pytest.mark.parametrize("dtype", [float32, float16, bfloat16], ids=str)
def test_each_path_takes_each_dtype_target_and_reduction(shape, dtype):
    turn = [float32, float16, bfloat16].index(dtype)
    for i, kind in enumerate([torch.int32, torch.int64, dtype]):
        logits = (torch.rand(shape) * 2 - 1).mul([1, 30, 1000][(i + 2 * turn) % 3]).to(dtype)
        assert_accurate(logits, target_for(logits, kind), REDUCTIONS[(i + turn) % 3])


@pytest.mark.parametrize("place", [0, -1])
def test_a_confident_row_keeps_its_tiny_loss(shape, place):
    logits, one_hot = torch.randn(shape), torch.zeros(shape)
    logits[:, place], one_hot[:, place] = 25, 1
    for target in logits.argmax(1), one_hot:
        assert 0 < golden_loss(logits, target, "mean", -100) < 1e-5
        assert_accurate(logits, target)


def test_masked_classes_and_nan_mean_what_they_do_on_other_devices(shape):
    labels = torch.ones_like(torch.empty(shape)[:, 0], dtype=torch.int64)
    one_hot = torch.zeros(shape).scatter_(1, labels[:, None], 1)
    for label_logit, last_logit, expected in [
        (3, -INF, 0),
        (3, 3, math.log(2)),
        (-INF, 3, INF),
        (-INF, -INF, NAN),
        (3, NAN, NAN),
        (NAN, 3, NAN),
        (3, INF, NAN),
        (INF, 3, NAN),
        (3e38, -3e38, 0),
        (torch.finfo(float32).min, torch.finfo(float32).min, math.log(2)),
    ]:
        logits = torch.full(shape, -INF)
        logits[:, 1], logits[:, -1] = label_logit, last_logit
        for target in labels, one_hot:
            loss = cross_entropy_loss(logits, target, "mean")
            assert loss.item() == pytest.approx(expected, nan_ok=True), (label_logit, last_logit)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_each_logit_is_read_once_and_the_bytes_are_those_that_the_script_prints(
    shape, reduction, monkeypatch
):
    monkeypatch.setattr(tiles, "CORES", cann_bench._INTERPRETED_CORES)
    logits, labels = Case(shape, float16, (-1, 1)).tensors()
    labels.view(-1)[0] = 2**40
    with interpreter.accesses() as accesses:
        loss = cross_entropy_loss(logits, labels, reduction)
    assert loss.view(-1)[0].isnan()
    offsets = np.concatenate([at for at, size in accesses if size == 2]) - logits.data_ptr()
    reads = np.sort(offsets[(offsets >= 0) & (offsets < logits.nbytes)])
    assert np.array_equal(reads, np.arange(0, logits.nbytes, 2))
    moved = tiles.bytes_moved(plan_for(logits, labels, reduction), logits, labels, reduction)
    assert sum(at.size * size for at, size in accesses) == moved


def scrambled(tensor, generator):
    """The same values, with the axes in any order, gaps between elements, and maybe an offset."""
    order = generator.sample(range(tensor.dim()), tensor.dim())
    steps = [generator.choice([1, 1, 2]) for _ in order]
    sizes = [size * step for size, step in zip(tensor.shape, steps, strict=True)]
    memory = torch.empty_permuted(sizes, order, dtype=tensor.dtype)
    memory.fill_(NAN if tensor.is_floating_point() else -7)
    return memory[tuple(slice(step - 1, None, step) for step in steps)].copy_(tensor)


@pytest.mark.parametrize("rank", range(2, 9))
@pytest.mark.parametrize("kind", [torch.int32, torch.int64, float32], ids=str)
def test_any_strides_are_read_in_place(rank, kind):
    generator = random.Random(f"{rank} {kind}")
    shape = [generator.choice([2, 3] if rank < 7 else [2]) for _ in range(rank)]
    shape[generator.randrange(rank)] = 19
    logits = scrambled(torch.randn(shape) * 5, generator)
    assert_accurate(logits, scrambled(target_for(logits, kind), generator))


@pytest.mark.parametrize("kind", [torch.int64, float32], ids=str)
def test_every_plan_that_fits_gives_the_same_loss(kind, monkeypatch):
    logits = torch.randn(2, 7, 5).transpose(1, 2)[:, :, :6]
    target = target_for(logits, kind)
    if kind.is_floating_point:
        target = torch.empty_strided(logits.shape, logits.stride()).copy_(target)
    plans = list(_plan.plans(problem_of(logits, target, "none", 48)))
    assert {plan.layout for plan in plans} == {"rows", "columns", "packed"}
    for plan in plans:
        monkeypatch.setattr(cann_bench, "best_plan", lambda _, plan=plan: plan)
        assert_accurate(logits, target)


def test_expanded_tensors_and_offsets_past_2_to_the_31():
    assert_accurate(torch.randn(1, 5, 1).expand(3, 5, 4), torch.tensor(2).expand(3, 4))
    memory = torch.empty(2**31 + 64, dtype=float16)  # Only the pages that are touched take memory.
    for strides in (2**30, 1), (1, 2**30):
        logits = memory.as_strided((3, 3), strides).copy_(torch.randn(3, 3))
        assert_accurate(logits, torch.tensor([2, 0, 2]))


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (1, 16_384), (2, 16_384, 3)], ids=str)
def test_the_ends_of_the_range_of_classes(shape):
    logits = torch.randn(shape)
    assert_accurate(logits, torch.full_like(logits.argmax(1), shape[1] - 1), "sum")


def test_a_long_sum_of_equal_losses_does_not_drift(monkeypatch):
    monkeypatch.setattr(cann_bench, "_INTERPRETED_CORES", 1)
    monkeypatch.setattr(cann_bench, "best_plan", lambda problem: next(_plan.plans(problem)))
    loss = cross_entropy_loss(torch.zeros(200, 3), torch.zeros(200, dtype=torch.int64), "sum")
    assert loss.item() == pytest.approx(200 * math.log(3), rel=2e-7)


SINES = torch.arange(12.0).sin().reshape(3, 4)


@pytest.mark.parametrize("ignored", [-100, 0, 2**24 + 1, 2**32 - 100, -(2**63)])
def test_ignored_labels_leave_the_denominator_whatever_their_rows_hold(ignored):
    logits = SINES.clone()
    logits[1] = NAN
    loss = cross_entropy_loss(logits, torch.tensor([2, ignored, 1]), "mean", ignored, check=True)
    assert loss.item() == pytest.approx(1.1282307)


@pytest.mark.parametrize("label", [-1, 4, 15, 2**24, 2**32 + 1, -(2**63)])
def test_a_label_outside_the_classes_makes_its_loss_nan(label):
    labels, ignored = torch.tensor([2, label, 1]), 2**24 + 1
    assert cross_entropy_loss(SINES, labels, "none", ignored).isnan().tolist() == [0, 1, 0]
    assert all(cross_entropy_loss(SINES, labels, way).isnan() for way in ("mean", "sum"))


def test_check_names_the_first_bad_label(shape):
    logits, labels = Case(shape, float32, (0, 1)).tensors()
    labels.view(-1)[labels.numel() // 2 :] = shape[1]
    with pytest.raises(IndexError, match=f"is {shape[1]}, outside") as caught:
        cross_entropy_loss(logits, labels, "none", check=True)
    assert caught.value.position == np.unravel_index(labels.numel() // 2, labels.shape)


def test_with_nothing_to_count_the_mean_is_nan_and_the_sum_is_0():
    for shape in (3, 4), (0, 4), (2, 4, 0):
        logits = torch.zeros(shape)
        for reduction in REDUCTIONS:
            labels = torch.full(shape[:1] + shape[2:], -100)
            loss = cross_entropy_loss(logits, labels, reduction, check=True)
            expected = torch.nn.functional.cross_entropy(logits, labels, reduction=reduction)
            torch.testing.assert_close(loss, expected, equal_nan=True)


def test_autocast_gives_a_float32_loss():
    with torch.autocast("cpu"):
        loss = cross_entropy_loss(SINES.bfloat16(), torch.tensor([2, 0, 1]))
    assert loss.dtype == float32


def test_the_wrapper_calls_no_operator_of_torch(shape):
    called = set()

    class Recorder(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            called.add(function.__name__)
            return function(*arguments, **keywords or {})

    logits, labels = Case(shape, float16, (0, 1)).tensors()
    with Recorder():
        cross_entropy_loss(logits, labels)
    properties = {"__get__", "stride", "numel", "is_floating_point", "is_neg"}
    of_the_interpreter = {"cpu", "data_ptr"}
    assert called - properties - of_the_interpreter == {"empty"}


def test_the_device_check_reports_a_wrong_result_and_goes_on_after_an_error(capsys, monkeypatch):
    good = Case((2, 3), float32, (-1, 1))
    assert device_check.report([good], "cpu", calls=1)
    assert "| 1 | 2x3 float32 mean | passed |" in capsys.readouterr().out
    monkeypatch.setattr(device_check, "golden_loss", lambda *all: golden_loss(*all) * 1.001)
    assert not device_check.report([good._replace(reduction="avg"), good], "cpu", calls=1)
    assert capsys.readouterr().out.count("FAILED") == 2


@pytest.mark.large
@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_public_cases_meet_the_thresholds(case):
    logits, labels = case.tensors()
    loss = cross_entropy_loss(logits, labels, case.reduction, case.ignore_index)
    golden = golden_loss(logits, labels, case.reduction, case.ignore_index)
    assert (loss.dtype, loss.shape) == (case.dtype, golden.shape)
    assert meets_thresholds(loss, golden), relative_errors(loss, golden)


@pytest.mark.large
def test_the_most_rows_of_the_specification():
    logits = torch.randn(2_097_152, 2) * 10
    assert_accurate(logits, target_for(logits, torch.int32))
