"""Cross-entropy beside PyTorch, eager and compiled, and beside the machine's limits."""

import ctypes
import functools
import importlib
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import logitkit as lk
import peers
from harness import (
    DTYPE_NAMES,
    Job,
    Settings,
    Table,
    best_peer,
    copy_limits,
    fastest,
    ms,
    native,
    race,
    ratio,
    read_limit,
)

Loss = Callable[[Tensor, Tensor], Tensor]

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
# The relative error that a result may have: the stated accuracy, and the dtype's rounding.
_TOLERANCES = {F32: 1e-5, F16: 2**-10, BF16: 2**-7}
# Elements that the float64 reference takes at a time.
_REFERENCE_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Row:
    shape: tuple[int, ...]
    dtype: torch.dtype = F32
    variant: str = ""

    @property
    def name(self) -> str:
        sizes = " × ".join(map(str, self.shape))
        return f"{sizes} {DTYPE_NAMES[self.dtype]}" + (f", {self.variant}" if self.variant else "")


CPU_ROWS = [
    Row((2048, 49152)),
    Row((1024, 50257)),
    Row((1024, 128256), BF16),
    Row((4096, 16384), F16),
    Row((1024, 32768), variant="soft targets"),
    Row((1024, 49152), variant="smoothing and weights"),
    Row((1024, 49152), variant="z-loss"),
    Row((1024, 49152), variant="half ignored"),
    Row((4, 257, 49152), variant="[:, :-1]"),
    Row((1024, 2048)),
    Row((1048576, 2)),
    Row((65536, 100)),
    Row((8, 21, 256, 256)),
    Row((8, 21, 256, 256), variant="channels-last"),
    Row((1, 262144)),
]
# Each is several times the size of a GPU's L2 cache.
GPU_ROWS = [
    *(
        Row(shape, dtype)
        for shape in [(8192, 32768), (8192, 128256), (4096, 262144)]
        for dtype in (BF16, F32)
    ),
    Row((8192, 50257), BF16),
    Row((4096, 262144), BF16, "softcap"),
    Row((8192, 128256), BF16, "smoothing"),
    Row((65536, 2048)),
    Row((33554432, 2)),
    Row((1048576, 100)),
    Row((64, 21, 256, 256)),
]
OPTIONS = ["smoothing", "weights", "smoothing and weights", "z-loss", "soft targets", "softcap"]
_OPTIONS_SHAPE = (1024, 49152)
_SOFTCAP = 30.0
_Z_LOSS = 1e-4


class Case:
    """A row's tensors, and each contender's way to its loss."""

    def __init__(self, row: Row, device: str) -> None:
        self.dense = torch.randn(row.shape, device=device).mul_(3).to(row.dtype)
        if row.variant == "channels-last":
            self.dense = self.dense.contiguous(memory_format=torch.channels_last)
        self.sliced = row.variant == "[:, :-1]"
        self.logits = self.dense[:, :-1] if self.sliced else self.dense
        self.dim = 2 if self.sliced else 1
        classes = row.shape[self.dim]
        positions = self.logits.select(self.dim, 0).shape
        self.target = torch.randint(classes, positions, device=device)
        self.options: dict[str, Any] = {}
        if row.variant == "soft targets":
            self.target = torch.randn_like(self.logits).softmax(1)
        elif row.variant == "half ignored":
            self.target[torch.rand(positions, device=device) < 0.5] = -100
        if "smoothing" in row.variant:
            self.options["label_smoothing"] = 0.1
        if "weights" in row.variant:
            self.options["weight"] = torch.rand(classes, device=device).to(row.dtype)
        self.z_loss = _Z_LOSS if row.variant == "z-loss" else 0.0
        self.softcap = _SOFTCAP if row.variant == "softcap" else None
        self.our_options = {"softcap": self.softcap, "z_loss": self.z_loss, **self.options}
        self.grad = torch.empty_like(self.logits)

    def ours(self, logits: Tensor, target: Tensor) -> Tensor:
        return lk.cross_entropy(logits, target, dim=self.dim, **self.our_options)

    def fused(self) -> Tensor:
        return lk.cross_entropy_with_grad(
            self.logits, self.target, dim=self.dim, out=self.grad, **self.our_options
        )[0]

    def pytorch(self, logits: Tensor, target: Tensor) -> Tensor:
        if self.sliced:
            logits, target = logits.flatten(0, 1), target.flatten()
        loss = functional.cross_entropy(self.capped(logits), target, **self.options)
        return loss + self.z_loss * logits.logsumexp(1).square().mean() if self.z_loss else loss

    def capped(self, logits: Tensor) -> Tensor:
        return logits if self.softcap is None else self.softcap * (logits / self.softcap).tanh()

    def jobs(self, others: dict[str, Loss]) -> tuple[dict[str, Job], dict[str, Job]]:
        """Each contender's forward call, and the same with backward."""
        losses = {
            "logitkit": self.ours,
            "eager": self.pytorch,
            **peers.compiled(self.pytorch, self.logits.is_cpu),
            **others,
        }

        def forward(loss: Loss) -> Job:
            return lambda: loss(self.logits, self.target)

        def both(loss: Loss) -> Job:
            leaf = self.logits.detach().requires_grad_()
            return lambda: torch.autograd.grad(loss(leaf, self.target), leaf)

        return (
            {name: forward(loss) for name, loss in losses.items()},
            {name: both(loss) for name, loss in losses.items()},
        )

    def onnxruntime(self) -> dict[str, Job]:
        """Its loss has no gradient, and of the options only weights and ignore_index."""
        if self.options or self.z_loss or self.target.is_floating_point():
            return {}
        node = "y = SoftmaxCrossEntropyLoss <ignore_index = -100> (x, target)"
        expected = self.ours(self.logits, self.target)
        return peers.onnxruntime(node, expected, x=self.logits, target=self.target)

    def checked_errors(self) -> tuple[str, str]:
        """The errors of the loss and of the gradient. Stops the benchmark if either is wrong."""
        options = dict(self.options)
        if "weight" in options:
            options["weight"] = options["weight"].double()
        soft = self.target.is_floating_point()
        if soft:
            divisor = float(len(self.target))
        else:
            counted = self.target[self.target >= 0]
            divisor = float(
                options["weight"][counted].sum() if "weight" in options else counted.numel()
            )

        leaf = self.logits.detach().requires_grad_()
        losses = [self.fused(), self.ours(leaf, self.target)]
        grads = [self.grad, torch.autograd.grad(losses[1], leaf)[0]]
        tolerance = _TOLERANCES[self.logits.dtype]
        finfo = torch.finfo(self.logits.dtype)
        exact = grad_error = 0.0
        step = max(1, _REFERENCE_ELEMENTS // self.logits[0].numel())
        for begin in range(0, len(self.logits), step):
            part = slice(begin, begin + step)
            logits = self.logits[part].double().requires_grad_()
            target = self.target[part].double() if soft else self.target[part]
            share = functional.cross_entropy(
                self.capped(logits).movedim(self.dim, 1), target, reduction="sum", **options
            )
            if self.z_loss:
                share = share + self.z_loss * logits.logsumexp(self.dim).square().sum()
            share = share / divisor
            exact += share.item()
            if begin == 0 or begin + step >= len(self.logits):
                (expected,) = torch.autograd.grad(share, logits)
                floor = 1e-5 * float(expected.abs().max()) + finfo.tiny * finfo.eps
                for grad in grads:
                    torch.testing.assert_close(
                        grad[part].double(), expected, rtol=tolerance, atol=floor
                    )
                    distance = (grad[part] - expected).abs().max() / expected.abs().max()
                    grad_error = max(grad_error, float(distance))
        error = max(abs(loss.item() - exact) / exact for loss in losses)
        if not error <= tolerance:
            raise SystemExit(f"cross_entropy is wrong by {error:.1e}")
        return f"{error:.0e}", f"{grad_error:.0e}"


def cpu(settings: Settings) -> Iterator[Table]:
    race_columns = ["logits", "logitkit", "eager", "fastest peer", "its time", "speed-up"]
    forward = Table("Forward (ms)", [*race_columns, "read", "exp", "÷ read", "error"])
    backward = Table(
        "With the gradient (ms)", [*race_columns, "fused", "copy", "fused ÷ copy", "error"]
    )
    speedups: dict[str, list[float]] = {forward.title: [], backward.title: []}

    def race_cells(table: Table, times: dict[str, float], jobs: dict[str, Job]) -> list[str]:
        ours, peer = times["logitkit"], best_peer(times, jobs.keys() - {"logitkit"})
        speedups[table.title].append(times[peer] / ours)
        return [ms(ours), ms(times["eager"]), peer, ms(times[peer]), ratio(times[peer], ours)]

    for row in CPU_ROWS:
        if not settings.wants(row.name):
            continue
        case = Case(row, "cpu")
        loss_error, grad_error = case.checked_errors()
        forward_jobs, backward_jobs = case.jobs({})
        forward_jobs |= case.onnxruntime()
        times = race({**forward_jobs, **_forward_limits(case)}, settings.repeats)
        limits = ms(times["read"]), ms(times["exp"]), ratio(times["logitkit"], times["read"])
        forward.add(row.name, *race_cells(forward, times, forward_jobs), *limits, loss_error)

        copies = copy_limits(case.dense, torch.empty_like(case.dense))
        times = race({**backward_jobs, "fused": case.fused, **copies}, settings.repeats)
        copy = fastest(times, "copy")
        fused = ms(times["fused"]), ms(copy), ratio(times["fused"], copy)
        backward.add(row.name, *race_cells(backward, times, backward_jobs), *fused, grad_error)

    for table in forward, backward:
        if table.rows:
            mean = statistics.geometric_mean(speedups[table.title])
            table.note = f"Geometric mean of the speed-ups: {ratio(mean, 1)}."
            if table is backward:
                table.note += (
                    " From 32 MiB up logitkit reuses a freed gradient's memory;"
                    " PyTorch maps fresh pages."
                )
        yield table
    yield _options(settings)


def _options(settings: Settings) -> Table:
    table = Table(
        "Time with an option, over that of the plain loss",
        ["logits", "forward", "fused", "loss error", "gradient error"],
        note="Soft targets are a second input, so at the same bandwidth forward takes 2× and the "
        "fused call 1.5×.",
    )
    for dtype in F32, BF16:
        rows = [Row(_OPTIONS_SHAPE, dtype, option) for option in OPTIONS]
        rows = [row for row in rows if settings.wants(f"options {row.name}")]
        if not rows:
            continue
        plain = Case(Row(_OPTIONS_SHAPE, dtype), "cpu")
        for row in rows:
            case = Case(row, "cpu")
            errors = case.checked_errors()
            jobs: dict[str, Job] = {}
            for name, one in ("plain", plain), ("option", case):
                jobs[name] = functools.partial(one.ours, one.logits, one.target)
                jobs[f"{name}, fused"] = one.fused
            times = race(jobs, settings.repeats)
            ratios = (ratio(times[f"option{way}"], times[f"plain{way}"]) for way in ("", ", fused"))
            table.add(row.name, *ratios, *errors)
    return table


def _forward_limits(case: Case) -> dict[str, Job]:
    count, threads = ctypes.c_int64(case.logits.numel()), torch.get_num_threads()
    return {
        "read": read_limit(case.dense, case.target),
        "exp": lambda: native().exponentiate(count, threads),
    }


def _installed_gpu_peers() -> dict[str, Loss]:
    """Those of Liger and quack that import. Neither checks ids."""

    def load(module: str, name: str) -> Any:
        try:
            return getattr(importlib.import_module(module), name)
        except ImportError:
            return None

    found: dict[str, Loss] = {}
    if liger := load("liger_kernel.transformers", "LigerCrossEntropyLoss"):
        found["Liger"] = liger()
    if quack := load("quack", "cross_entropy"):
        found["quack"] = lambda logits, target: quack(logits, target, reduction="mean")
    return found


def gpu(settings: Settings) -> Iterator[Table]:
    others = _installed_gpu_peers()
    names = ["logitkit", "eager", "compiled", *others]
    note = "Ids are checked in deferred mode. A rate counts the bytes read and written."
    forward = Table(
        "Forward (ms)", ["logits", *names, "copy", "of copy's rate", "loss error"], note=note
    )
    backward = Table("With the gradient (ms)", ["logits", *names, "fused", "fused, of copy's rate"])
    for row in GPU_ROWS:
        if not settings.wants(row.name):
            continue
        case = Case(row, "cuda")
        error, _ = case.checked_errors()
        forward_jobs, backward_jobs = case.jobs(
            others if len(row.shape) == 2 and not row.variant else {}
        )
        with lk.deferred_checks():
            copy = {"copy": functools.partial(case.grad.copy_, case.logits)}
            first = race({**forward_jobs, **copy}, settings.repeats, "cuda")
            second = race({**backward_jobs, "fused": case.fused}, settings.repeats, "cuda")
        lk.check()
        forward.add(
            row.name,
            *(ms(first.get(name, math.nan)) for name in [*names, "copy"]),
            f"{first['copy'] / 2 / first['logitkit']:.0%}",
            error,
        )
        backward.add(
            row.name,
            *(ms(second.get(name, math.nan)) for name in [*names, "fused"]),
            f"{first['copy'] / second['fused']:.0%}",
        )
    yield forward
    yield backward
    if settings.wants("3 × 4"):
        yield _small_gpu_call(settings)


def _small_gpu_call(settings: Settings) -> Table:
    """By the host's clock, which the other GPU tables leave out."""
    logits, target = torch.randn(3, 4, device="cuda"), torch.tensor([2, -100, 1], device="cuda")
    ours = functools.partial(lk.cross_entropy, logits, target)
    theirs = functools.partial(functional.cross_entropy, logits, target)
    times = race({"logitkit, waiting for its check": ours, "PyTorch": theirs}, settings.repeats)
    with lk.deferred_checks():
        times |= race({"logitkit, deferred": ours}, settings.repeats)
    table = Table("A 3 × 4 call from Python (µs)", list(times))
    table.add(*(ms(1e3 * time) for time in times.values()))
    return table
