"""Cross-entropy over CANN Bench's range of shapes, dtypes and values, under its thresholds."""

import itertools
import math
import random
from typing import NamedTuple

import pytest
import torch

import logitkit as lk

THRESHOLDS = {torch.float32: 2**-13, torch.float16: 2**-10, torch.bfloat16: 2**-7}
TARGETS = ["int32", "int64", "soft"]
REDUCTIONS = ["none", "mean", "sum"]
MOST_ROWS, MOST_CLASSES = 2_097_152, 16_384
ALIGNED = [1 << power for power in range(22)]
PRIMES = [2, 3, 5, 7, 13, 31, 61, 127, 251, 509, 1021, 2039, 4093, 8191, 16_381, 65_521]
PRIMES += [262_139, 1_000_003, 2_097_143]
VALUE_RANGES = [(-0.1, 0.1), (-1, 1), (-10, 10), (-100, 100), (-1000, 1000), (0, 1000)]
VALUE_RANGES += [(-1000, -990), (0, 0)]


class Case(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    target: str
    reduction: str
    values: tuple[float, float]
    ignore_index: int
    seed: int

    def __str__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{'x'.join(map(str, self.shape))}-{dtype}-{self.target}-{self.reduction}"


def random_shape(generator, rank, elements):
    """The sizes are aligned or prime. The batch takes what the other axes leave of `elements`."""

    def sizes(least, most):
        return [size for size in generator.choice([ALIGNED, PRIMES]) if least <= size <= most]

    shape = [generator.choice(sizes(2, MOST_CLASSES))]
    for axes_left in range(rank - 1, 1, -1):
        share = (elements / math.prod(shape)) ** (1 / axes_left)
        shape.append(generator.choice(sizes(1, 2 * share) or [1]))
    return max(sizes(1, min(MOST_ROWS, elements / math.prod(shape))), default=1), *shape


def cases(seed, elements, corners):
    """Every dtype, target and reduction together at a random shape, and each at every corner."""
    generator = random.Random(seed)
    choices = list(itertools.product(THRESHOLDS, TARGETS, REDUCTIONS))
    shaped = [
        (random_shape(generator, 2 + number % 7, elements), *choice)
        for number, choice in enumerate(choices)
    ]
    for turn, shape in enumerate(corners):
        shaped += [
            (shape, dtype, TARGETS[(i + turn) % 3], REDUCTIONS[(i + 2 * turn + turn // 3) % 3])
            for i, dtype in enumerate(THRESHOLDS)
        ]
    return [
        Case(
            *start,
            values=VALUE_RANGES[(number + seed) % len(VALUE_RANGES)],
            ignore_index=generator.choice([-100, -1, 0, start[0][1] - 1]),
            seed=generator.getrandbits(32),
        )
        for number, start in enumerate(shaped)
    ]


LIGHT = [
    *cases(0, 1 << 16, [(1, 2), (1, MOST_CLASSES), (3, 16_381), (2,) * 8]),
    *cases(1, 1 << 17, [(65_521, 2)]),
]
HEAVY = [
    *cases(2, 1 << 22, [(MOST_ROWS, 2), (2_097_143, 3), (MOST_ROWS, 16), (1_000_003, 31)]),
    *cases(3, 1 << 24, [(4096, MOST_CLASSES), (2039, 16_381), (2, MOST_CLASSES, 31, 32)]),
]


def arguments(case):
    generator = torch.Generator().manual_seed(case.seed)
    logits = torch.empty(case.shape).uniform_(*case.values, generator=generator).to(case.dtype)
    if case.target == "soft":
        shares = torch.rand(case.shape, generator=generator).add_(1e-3)
        return logits, shares.div_(shares.sum(1, keepdim=True)).to(case.dtype)
    positions = (case.shape[0], *case.shape[2:])
    target = torch.randint(case.shape[1], positions, generator=generator)
    chance = torch.rand(positions, generator=generator)
    # A model is often right, and its loss is then tiny, which is the hard case.
    target = torch.where(chance < 0.3, logits.argmax(1), target)
    target[chance > 0.9] = case.ignore_index
    return logits, target.to(getattr(torch, case.target))


def golden_losses(logits, target, ignore_index):
    """In float64, with log1p: PyTorch's own float64 loses a loss below 1e-12."""
    shifted = logits.double()
    largest, place = shifted.max(1, keepdim=True)
    shifted -= largest
    surprise = shifted.exp().scatter_(1, place, 0).sum(1, keepdim=True).log1p_() - shifted
    if target.is_floating_point():
        return (surprise * target).sum(1)
    counted = target != ignore_index
    return surprise.gather(1, (target.long() * counted).unsqueeze(1)).squeeze(1) * counted


def golden_loss(case, logits, target):
    rows = max(1, (1 << 18) // logits[0].numel())
    pieces = zip(logits.split(rows), target.split(rows), strict=True)
    losses = torch.cat([golden_losses(*piece, case.ignore_index) for piece in pieces])
    if case.reduction == "none":
        return losses
    counted = losses.numel() if case.target == "soft" else (target != case.ignore_index).sum()
    return losses.sum() / (counted if case.reduction == "mean" else 1)


def meets_the_thresholds(actual, golden):
    errors = (actual.double() - golden).abs() / (golden.abs() + 1e-7)
    threshold = THRESHOLDS[actual.dtype]
    return bool(errors.mean() < threshold and errors.max() < 10 * threshold)


@pytest.mark.parametrize(
    "case", [*LIGHT, *(pytest.param(case, marks=pytest.mark.large) for case in HEAVY)], ids=str
)
def test_the_loss_meets_the_thresholds_wherever_the_rounded_truth_does(case):
    logits, target = arguments(case)
    golden = golden_loss(case, logits, target)
    loss = lk.cross_entropy_loss(logits, target, case.reduction, case.ignore_index)
    assert (loss.dtype, loss.shape) == (case.dtype, golden.shape)
    if meets_the_thresholds(golden.to(case.dtype), golden):
        assert meets_the_thresholds(loss, golden)
    # float16 cannot hold every sum, nor every tiny loss. This holds there too: the result is one
    # within 1e-5 of the truth, rounded once.
    margin = 1e-5 * golden + 1e-12
    lowest, highest = ((golden + side * margin).to(case.dtype) for side in (-1, 1))
    assert torch.where(golden.isnan(), loss.isnan(), (lowest <= loss) & (loss <= highest)).all()


def test_the_cases_span_the_range():
    shapes = [case.shape for case in LIGHT + HEAVY]
    for axis, least, most in (0, 1, MOST_ROWS), (1, 2, MOST_CLASSES):
        assert (min(s[axis] for s in shapes), max(s[axis] for s in shapes)) == (least, most)
    for group in LIGHT, HEAVY:
        assert {len(case.shape) for case in group} == set(range(2, 9))
        assert len({(case.dtype, case.values) for case in group}) == 3 * len(VALUE_RANGES)
