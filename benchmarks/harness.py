"""Times contenders side by side, and prints their figures as Markdown tables."""

import ctypes
import functools
import itertools
import os
import re
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

Job = Callable[[], object]

DTYPE_NAMES = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float64: "f64",
}

# A sample is at least this long, so that the clock and the loop do not show.
_SHORTEST_SAMPLE_SECONDS = 0.004
# A short job starts with its threads awake and its data in the cache. The L3 cache takes a few
# calls to fill, and with fewer the first contender would warm it for the next.
_WARMING_CALLS = 4
_MOST_SLOW_REPEATS = 3
# A GPU's queue holds about a thousand launches, and one call of a peer may make thirty.
_MOST_QUEUED_CALLS = 20
# How long the GPU is held back for each call that is queued: about 0.4 ms.
_QUEUEING_CYCLES = 800_000


@dataclass(frozen=True)
class Settings:
    repeats: int
    only: str  # A row runs if this regular expression is found in its name.

    def wants(self, name: str) -> bool:
        return re.search(self.only, name) is not None


@dataclass
class Table:
    title: str
    columns: Sequence[str]
    rows: list[Sequence[str]] = field(default_factory=list)
    note: str = ""
    for_manual: bool = True  # If not, the table is printed, and --update leaves it out.

    def add(self, *cells: str) -> None:
        self.rows.append(cells)

    def markdown(self) -> str:
        lines = [self.columns, ["---"] * len(self.columns), *self.rows]
        body = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
        return f"### {self.title}\n\n{body}\n" + (f"\n{self.note}\n" if self.note else "")


def race(jobs: Mapping[str, Job], repeats: int, device: str = "cpu") -> dict[str, float]:
    """Each job's median time in ms. Jobs take turns, so a change in the machine's load hits all."""
    sample = {"cpu": _cpu_seconds, "cuda": _cuda_seconds, "mps": _mps_seconds}[device]
    calls = {}
    for name, job in jobs.items():
        sample(job, 1)
        calls[name] = max(1, round(_SHORTEST_SAMPLE_SECONDS / sample(job, 1)))
        if device == "cuda":
            calls[name] = min(calls[name], _MOST_QUEUED_CALLS)
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(repeats):
        for name, job in jobs.items():
            if calls[name] > 1:
                sample(job, _WARMING_CALLS)
            times[name].append(sample(job, calls[name]))
    return {name: 1e3 * statistics.median(seconds) for name, seconds in times.items()}


def slow_race(jobs: Mapping[str, Job], repeats: int) -> dict[str, float]:
    """`race` for jobs of seconds on a CPU. The median drops each one's first, cold call."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(min(repeats, _MOST_SLOW_REPEATS)):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in times.items()}


def beyond_cache(tensor: Tensor) -> Iterator[Tensor]:
    """Yields the input for each call in turn.

    On a GPU these are copies that together fill the L2 cache four times, so that every call reads
    the GPU's memory. A tensor of that size, or one on the CPU, is yielded itself.
    """
    if tensor.is_cpu:
        return itertools.repeat(tensor)
    cache = torch.cuda.get_device_properties(tensor.device).L2_cache_size
    return itertools.cycle([tensor, *(tensor.clone() for _ in range(4 * cache // tensor.nbytes))])


def ms(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def ratio(numerator: float, denominator: float) -> str:
    value = numerator / denominator
    return f"{value:.2f}×" if value < 10 else f"{value:.0f}×"


def read_limit(*tensors: Tensor) -> Job:
    """One pass over the memory of dense CPU tensors, on torch's threads."""

    def job() -> None:
        for tensor in tensors:
            native().read_bytes(*_bytes_of(tensor), torch.get_num_threads())

    return job


def copy_limits(source: Tensor, out: Tensor) -> dict[str, Job]:
    """Ways to copy a dense CPU tensor into existing memory. The fastest is the limit."""
    arguments = ctypes.c_void_p(out.data_ptr()), *_bytes_of(source), torch.get_num_threads()
    return {
        "copy by torch": lambda: out.copy_(source),
        "copy past the cache": lambda: native().stream_bytes(*arguments),
    }


def best_peer(times: Mapping[str, float], peers: Iterable[str]) -> str:
    return min(peers, key=times.__getitem__)


def fastest(times: Mapping[str, float], prefix: str) -> float:
    return min(value for name, value in times.items() if name.startswith(prefix))


@functools.cache
def native() -> ctypes.CDLL:
    """The functions of this folder's C++ files."""
    build = os.environ.get("LOGITKIT_BUILD_DIR", Path(__file__).parents[1] / "build/release")
    return ctypes.CDLL(f"{build}/benchmarks/liblogitkit_limits.so")


def _bytes_of(tensor: Tensor) -> tuple[ctypes.c_void_p, ctypes.c_int64]:
    return ctypes.c_void_p(tensor.data_ptr()), ctypes.c_int64(tensor.nbytes)


def _cpu_seconds(job: Job, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        job()
    return (time.perf_counter() - start) / calls


def _mps_seconds(job: Job, calls: int) -> float:
    """The time until the GPU has finished, which includes Python's."""
    torch.mps.synchronize()
    return _cpu_seconds(job, calls) + _cpu_seconds(torch.mps.synchronize, 1) / calls


def _cuda_seconds(job: Job, calls: int) -> float:
    """The GPU's time. It is held back while Python queues the calls, so Python's does not count."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    torch.cuda._sleep(calls * _QUEUEING_CYCLES)
    start.record()
    for _ in range(calls):
        job()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls
