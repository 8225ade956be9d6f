"""compare, against the same figures from PyTorch and against torch.allclose, a verdict alone."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

import logitkit as lk
from harness import Job, Settings, Table, ms, race, ratio, read_limit

ROWS = {
    "f32 against f32": (torch.float32, torch.float32),
    "bf16 against f32": (torch.bfloat16, torch.float32),
    "f32 against f64": (torch.float32, torch.float64),
}


def figures(actual: Tensor, golden: Tensor) -> tuple[Tensor, ...]:
    difference = (actual.double() - golden).abs()
    relative = difference / (golden.double().abs() + 1e-7)
    return relative.mean(), relative.max(), difference.max(), actual.isnan().sum()


def cpu(settings: Settings) -> Iterator[Table]:
    yield table(settings, "cpu", (256, 128256))


def gpu(settings: Settings) -> Iterator[Table]:
    yield table(settings, "cuda", (4096, 128256))


def table(settings: Settings, device: str, shape: tuple[int, int]) -> Table:
    columns = ["dtypes", "logitkit", "eager", "compiled", "allclose", "read", "speed-up", "of read"]
    result = Table(f"compare, {shape[0]} × {shape[1]} (ms)", columns)
    for name, dtypes in ROWS.items():
        if not settings.wants(name):
            continue
        exact = 3 * torch.randn(shape, device=device)
        actual, golden = (exact * (1 + 1e-6)).to(dtypes[0]), exact.to(dtypes[1])
        found = lk.compare(actual, golden)
        wanted = figures(actual, golden)
        for ours, theirs in zip((found.mere, found.mare, found.max_abs), wanted[:3], strict=True):
            assert math.isclose(ours, theirs.item(), rel_tol=1e-9), name
        times = race(jobs(actual, golden), settings.repeats, device)
        peer = min(times["eager"], times["compiled"], times["allclose"])
        ours = times["logitkit"]
        result.add(name, *map(ms, times.values()), ratio(peer, ours), ratio(ours, times["read"]))
    return result


def jobs(actual: Tensor, golden: Tensor) -> dict[str, Job]:
    compiled = torch.compile(figures, dynamic=False)
    widened = actual.to(golden.dtype)  # allclose takes one dtype.
    return {
        "logitkit": lambda: lk.compare(actual, golden),
        "eager": lambda: figures(actual, golden),
        "compiled": lambda: compiled(actual, golden),
        "allclose": lambda: torch.allclose(widened, golden),
        "read": read_limit(actual, golden)
        if actual.is_cpu
        else lambda: (actual.sum(), golden.sum()),
    }
