"""Looks for cliffs between the other benchmarks' rows: every operator beside eager PyTorch, over
widths, row counts, dtypes, layouts and options, and on logits that are awkward to exponentiate."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from harness import DTYPE_NAMES, Job, Settings, Table, ms, race, ratio
from sweep_operators import OPERATORS, Operator

WIDTHS = (2, 3, 8, 16, 31, 32, 64, 100, 256, 1000, 4096, 32768, 262144)
# Dtypes, layouts and options are swept at these.
FEW_WIDTHS = (4, 100, 32768)
ELEMENTS = 1 << 21
# Below this many elements, the call from Python is much of the time.
FEWEST_ELEMENTS = 1 << 18


def _columns(rows: int, width: int, inner: int) -> Tensor:
    """Of shape (N, width, inner), as for images."""
    return torch.randn(max(1, rows // inner), width, inner)


# The operators work along axis 1.
LAYOUTS: dict[str, Callable[[int, int], Tensor]] = {
    "": torch.randn,
    "transposed": lambda rows, width: torch.randn(width, rows).T,
    "every other column": lambda rows, width: torch.randn(rows, 2 * width)[:, ::2],
    "padded rows": lambda rows, width: torch.randn(rows, width + 3)[:, :width],
    "(N, C, 2)": partial(_columns, inner=2),
    "(N, C, 49)": partial(_columns, inner=49),
}


@dataclass(frozen=True)
class Shape:
    rows: int
    width: int
    dtype: torch.dtype = torch.float32
    layout: str = ""

    def __str__(self) -> str:
        return f"{self.rows} × {self.width} {DTYPE_NAMES[self.dtype]} {self.layout}".strip()

    def logits(self) -> Tensor:
        values = LAYOUTS[self.layout](self.rows, self.width).mul_(3)
        return values if self.layout else values.to(self.dtype)


def shapes(operator: Operator) -> Iterator[Shape]:
    few = [Shape(ELEMENTS // width, width) for width in FEW_WIDTHS]
    if operator.is_option:
        yield from few
        return
    for width in WIDTHS:
        most = ELEMENTS // width
        yield from (Shape(rows, width) for rows in sorted({1, max(1, most // 64), most}))
    for shape in few:
        for dtype in torch.bfloat16, torch.float16, torch.float64:
            yield Shape(shape.rows, shape.width, dtype)
        for layout in list(LAYOUTS)[1:]:
            if operator.takes_images or not layout.startswith("("):
                yield Shape(shape.rows, shape.width, layout=layout)


def sweep(settings: Settings) -> Iterator[Table]:
    """Prints each slower case, or with --only each case. The manual gets only the summary."""
    every = Table(
        "Each case (ms)" if settings.only else "The slower cases (ms)",
        ["operator", "input", "logitkit", "eager", "speed-up"],
        for_manual=False,
    )
    large, small = f"from {FEWEST_ELEMENTS:,} elements", "below that"
    found: dict[str, dict[str, float]] = {large: {}, small: {}}
    for name, operator in OPERATORS.items():
        for shape in shapes(operator):
            if not settings.wants(f"{name}, {shape}"):
                continue
            ours, eager = race(operator.checked_jobs(shape.logits()), settings.repeats).values()
            size = large if shape.rows * shape.width >= FEWEST_ELEMENTS else small
            found[size][f"{name}, {shape}"] = eager / ours
            if settings.only or ours > eager:
                every.add(name, str(shape), ms(ours), ms(eager), ratio(eager, ours))
    summary = Table(
        "Speed-up over eager PyTorch", ["size", "cases", "slower", "median", "lowest", "at"]
    )
    for size, speedups in found.items():
        if speedups:
            summary.add(size, *_summary(speedups))
    yield from [every, summary]


def _summary(speedups: dict[str, float]) -> list[str]:
    worst = min(speedups, key=speedups.__getitem__)
    return [
        str(len(speedups)),
        str(sum(speedup < 1 for speedup in speedups.values())),
        ratio(statistics.median(speedups.values()), 1),
        ratio(speedups[worst], 1),
        worst,
    ]


def _mostly_masked(logits: Tensor) -> Tensor:
    masked = torch.rand(logits.shape) < 0.99
    masked[:, 0] = False
    return logits.masked_fill(masked, -torch.inf)


def _far_below(logits: Tensor, by: float) -> Tensor:
    return logits.index_fill(1, torch.tensor(0), by)


AWKWARD: dict[str, Callable[[Tensor], Tensor]] = {
    "99% -inf": _mostly_masked,
    "80 below": partial(_far_below, by=80),
    "95 below": partial(_far_below, by=95),
    "rising": lambda logits: logits.sort().values,
    "all equal": torch.zeros_like,
}
ON_AWKWARD = (
    "cross_entropy",
    "cross_entropy with backward",
    "cross_entropy, smoothing, with backward",
    "token_logprobs with entropy and backward",
    "softmax",
    "softmax with backward",
    "argmax",
    "topk 50",
    "sample",
    "sample, top_k 50",
    "sample, top_p .9",
    "compare",
)


def awkward(settings: Settings) -> Table:
    table = Table(
        "Time on awkward logits, over that on random ones",
        ["operator", "input", *AWKWARD],
        note="A logit 95 below its row's maximum has a subnormal exponential, and one 80 below "
        "has a subnormal gradient.",
        for_manual=False,
    )
    for name in ON_AWKWARD:
        for shape in Shape(32768, 16), Shape(4096, 256), Shape(16, 128256):
            if not settings.wants(f"awkward {name}, {shape}"):
                continue
            logits = shape.logits()
            inputs = {"": logits} | {kind: make(logits) for kind, make in AWKWARD.items()}
            jobs = {kind: OPERATORS[name].jobs(x)[0] for kind, x in inputs.items()}
            usual, *others = race(jobs, settings.repeats).values()
            table.add(name, str(shape), *(ratio(time, usual) for time in others))
    return table


def growth(settings: Settings) -> Table:
    table = Table(
        "Time for ten times the input, over that for 256 × 49152 f32",
        ["operator", "ms", "ten times the rows", "ten times the width"],
        for_manual=False,
    )
    sizes = Shape(256, 49152), Shape(2560, 49152), Shape(256, 491520)
    names = [name for name, one in OPERATORS.items() if not one.is_option]
    names = [name for name in names if settings.wants(f"growth {name}")]
    inputs = [shape.logits() for shape in sizes] if names else []
    for name in names:
        jobs: dict[str, Job] = {str(x.shape): OPERATORS[name].jobs(x)[0] for x in inputs}
        usual, *others = race(jobs, min(settings.repeats, 3)).values()
        table.add(name, ms(usual), *(ratio(time, usual) for time in others))
    return table


def cpu(settings: Settings) -> Iterator[Table]:
    yield from sweep(settings)
    yield awkward(settings)
    yield growth(settings)


def gpu(settings: Settings) -> Iterator[Table]:
    """The sweep is of the CPU's kernels."""
    yield from ()
