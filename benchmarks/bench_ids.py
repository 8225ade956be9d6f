"""Selection by ids and masks, with every id checked, beside PyTorch and NumPy."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import logitkit as lk
import peers
from harness import Job, Settings, Table, copy_limits, fastest, ms, race, ratio

Select = Callable[[Tensor, Tensor], Tensor]

_FORWARD_PEERS = ("eager", "compiled", "NumPy", "onnxruntime")


@dataclass(frozen=True)
class Operator:
    ours: Select
    torch: Select
    numpy: Callable[[np.ndarray, np.ndarray], np.ndarray]
    onnx: str  # Computes `y` from `table` and `ids`.


EMBEDDING = Operator(
    lambda table, ids: lk.embedding(ids, table),
    lambda table, ids: F.embedding(ids, table),
    lambda table, ids: table.take(ids, 0),
    "y = Gather (table, ids)",
)
INDEX_SELECT = Operator(
    lambda table, ids: lk.index_select(table, 1, ids),
    lambda table, ids: table.index_select(1, ids),
    lambda table, ids: table.take(ids, 1),
    "y = Gather <axis = 1> (table, ids)",
)
GATHER = Operator(
    lambda table, ids: lk.gather(table, 1, ids),
    lambda table, ids: table.gather(1, ids),
    lambda table, ids: np.take_along_axis(table, ids, 1),
    "y = GatherElements <axis = 1> (table, ids)",
)
_COMPRESS = "y = Compress <axis = 0> (table, ids)"
INDEX = Operator(lk.index, lambda table, key: table[key], lambda table, key: table[key], _COMPRESS)
MASKED_SELECT = Operator(
    lk.masked_select, torch.masked_select, lambda table, mask: table[mask], _COMPRESS
)


@dataclass(frozen=True)
class Row:
    name: str
    operator: Operator
    shape: tuple[int, ...]
    make_ids: Callable[[], Tensor]
    dtype: torch.dtype = torch.float32
    compiles: bool = False  # Whether torch.compile is a peer too.


def _ids(bound: int, *shape: int) -> Callable[[], Tensor]:
    return lambda: torch.randint(bound, shape)


def _mask(size: int, share: float) -> Callable[[], Tensor]:
    return lambda: torch.rand(size) < share


def _words(bound: int, count: int) -> Callable[[], Tensor]:
    """Ids as skewed as text: the chance of an id falls as one over its rank."""
    return lambda: torch.multinomial(1 / torch.arange(1.0, bound + 1), count, replacement=True)


CPU_ROWS = (
    Row(
        "embedding, 8192 ids in 49152 × 576 f32",
        EMBEDDING,
        (49152, 576),
        _ids(49152, 8192),
        compiles=True,
    ),
    Row("embedding, the same in bf16", EMBEDDING, (49152, 576), _ids(49152, 8192), torch.bfloat16),
    Row("embedding, the same in f32, skewed ids", EMBEDDING, (49152, 576), _words(49152, 8192)),
    Row("index_select, 1024 columns of 2048 × 4096", INDEX_SELECT, (2048, 4096), _ids(4096, 1024)),
    Row("gather, 1024 a row of 2048 × 4096", GATHER, (2048, 4096), _ids(4096, 2048, 1024)),
    Row("index, half the rows of 8192 × 576 by mask", INDEX, (8192, 576), _mask(8192, 0.5)),
    Row("masked_select, 16M f32, half true", MASKED_SELECT, (1 << 24,), _mask(1 << 24, 0.5)),
    Row("masked_select, 16M f32, 1% true", MASKED_SELECT, (1 << 24,), _mask(1 << 24, 0.01)),
)
# Each reads several times as much as a GPU's L2 cache holds.
_GPU_TABLE = (128256, 4096)
GPU_ROWS = (
    Row(
        "embedding, 32768 ids in 128256 × 4096 bf16",
        EMBEDDING,
        _GPU_TABLE,
        _ids(128256, 32768),
        torch.bfloat16,
        compiles=True,
    ),
    Row(
        "embedding, the same with skewed ids",
        EMBEDDING,
        _GPU_TABLE,
        _words(128256, 32768),
        torch.bfloat16,
    ),
    Row(
        "index_select, 1024 columns of 32768 × 4096", INDEX_SELECT, (32768, 4096), _ids(4096, 1024)
    ),
    Row("gather, 1024 a row of 32768 × 4096", GATHER, (32768, 4096), _ids(4096, 32768, 1024)),
    Row("index, half the rows of 32768 × 4096 by mask", INDEX, (32768, 4096), _mask(32768, 0.5)),
    Row("masked_select, 128M f32, half true", MASKED_SELECT, (1 << 27,), _mask(1 << 27, 0.5)),
    Row("masked_select, 128M f32, 1% true", MASKED_SELECT, (1 << 27,), _mask(1 << 27, 0.01)),
)


def cpu(settings: Settings) -> Iterator[Table]:
    # glibc reuses blocks up to the largest that it has seen freed, at most 32 MiB. Without this,
    # chance decides which contenders pay for fresh pages on every call.
    np.empty(31 << 20, np.uint8)
    yield from _tables(settings, "cpu")


def gpu(settings: Settings) -> Iterator[Table]:
    yield from _tables(settings, "cuda")


def _tables(settings: Settings, device: str) -> Iterator[Table]:
    forward = Table(
        "Ids and masks, forward (ms)",
        ("job", "logitkit", *_FORWARD_PEERS, "copy", "peer ÷ ours", "ours ÷ copy"),
        note="Results equal PyTorch's bit for bit. *copy* moves as many bytes as the result has, "
        "in order, into existing memory. onnxruntime also writes into existing memory.",
    )
    backward = Table(
        "Ids and masks, with backward (ms)",
        ("job", "logitkit", "eager", "compiled", "peer ÷ ours", "our error", "eager's error"),
        note="An error is the gradient's largest distance from float64, over its largest value.",
    )
    if device == "cpu":
        backward.note += (
            " logitkit reuses the memory of a freed gradient; PyTorch maps fresh pages."
        )
    for row in GPU_ROWS if device == "cuda" else CPU_ROWS:
        if not settings.wants(row.name):
            continue
        table = (3 * torch.randn(row.shape, device=device)).to(row.dtype)
        ids = row.make_ids().to(device)
        selects = {"logitkit": row.operator.ours, "eager": row.operator.torch}
        if row.compiles:
            selects["compiled"] = torch.compile(row.operator.torch, dynamic=False)
        # On a GPU the ids are still checked, but no call waits for the verdict.
        with lk.deferred_checks() if device == "cuda" else contextlib.nullcontext():
            forward.add(row.name, *_forward(row, selects, table, ids, settings))
            backward.add(row.name, *_backward(selects, table, ids, settings))
        lk.check()
    yield forward
    yield backward


def _forward(
    row: Row, selects: dict[str, Select], table: Tensor, ids: Tensor, settings: Settings
) -> list[str]:
    expected = selects["eager"](table, ids)
    if not torch.equal(selects["logitkit"](table, ids), expected):
        raise SystemExit(f"{row.name}: the result differs from PyTorch's.")
    jobs: dict[str, Job] = {name: partial(select, table, ids) for name, select in selects.items()}
    out = torch.empty_like(expected)
    if table.is_cuda:
        jobs["copy"] = lambda: out.copy_(expected)
    else:
        arrays = (
            (table.view(torch.int16) if row.dtype.itemsize == 2 else table).numpy(),
            ids.numpy(),
        )
        jobs["NumPy"] = lambda: row.operator.numpy(*arrays)
        jobs |= peers.onnxruntime(row.operator.onnx, expected, table=table, ids=ids)
        jobs |= copy_limits(expected, out)
    times = race(jobs, settings.repeats, table.device.type)
    copy = fastest(times, "copy")
    cells = _cells(times, _FORWARD_PEERS)
    return [*cells[:-1], ms(copy), cells[-1], ratio(times["logitkit"], copy)]


def _backward(
    selects: dict[str, Select], table: Tensor, ids: Tensor, settings: Settings
) -> list[str]:
    upstream = torch.randn_like(selects["eager"](table, ids))

    def gradient(select: Select, values: Tensor) -> Tensor:
        leaf = values.detach().requires_grad_()
        return torch.autograd.grad(select(leaf, ids), leaf, upstream.to(leaf.dtype))[0]

    exact = gradient(selects["eager"], table.double())
    errors = [
        float((gradient(selects[name], table) - exact).abs_().max() / exact.abs().max())
        for name in ("logitkit", "eager")
    ]
    if not errors[0] <= max(torch.finfo(table.dtype).eps, 1e-5):
        raise SystemExit(f"the gradient is off by {errors[0]} of its largest value.")
    del exact
    jobs = {name: partial(gradient, select, table) for name, select in selects.items()}
    times = race(jobs, settings.repeats, table.device.type)
    return [*_cells(times, ("eager", "compiled")), *(f"{error:.0e}" for error in errors)]


def _cells(times: dict[str, float], names: tuple[str, ...]) -> list[str]:
    """Our time, each peer's, and the fastest peer's over ours."""
    best = min(times[name] for name in names if name in times)
    shown = [ms(times[name]) if name in times else "" for name in ("logitkit", *names)]
    return [*shown, ratio(best, times["logitkit"])]
