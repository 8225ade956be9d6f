"""The divergence beside PyTorch and its own matmuls, and TRL's heads without and with the patch."""

import functools
import importlib.util
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import logitkit as lk
import peers
from harness import DTYPE_NAMES, Job, Settings, Table, best_peer, ms, race, ratio, slow_race
from memory import peak_bytes

_BETAS = {"forward KL": 0.0, "JSD": 0.5, "reverse KL": 1.0}


def _by_pytorch(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    real = torch.promote_types(student.dtype, torch.float32)
    q, p = student.log_softmax(-1, dtype=real), teacher.log_softmax(-1, dtype=real)

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return functional.kl_div(second, first, reduction="batchmean", log_target=True)

    if beta in (0, 1):
        return kl(q, p) if beta else kl(p, q)
    mixture = torch.logaddexp(p + math.log(beta), q + math.log1p(-beta))
    return beta * kl(p, mixture) + (1 - beta) * kl(q, mixture)


def _step(loss: Callable[[], Tensor], *inputs: Tensor) -> Job:
    return lambda: torch.autograd.grad(loss(), inputs)


def _error(ours: Tensor, exact: Tensor, bound: float) -> str:
    error = abs(ours.item() / exact.item() - 1)
    assert error < bound, error
    return f"{error:.0e}"


def _race(jobs: dict[str, Job], settings: Settings, device: str) -> dict[str, float]:
    if device == "cpu":
        return slow_race(jobs, settings.repeats)
    return race(jobs, settings.repeats, device)


def _of_logits(settings: Settings, shape: tuple[int, int], device: str) -> Table:
    table = Table(
        "divergence with backward (ms)",
        ["logits", "divergence", "logitkit", "fastest peer", "its time", "speed-up", "error"],
    )
    cases = [(torch.float32, label) for label in _BETAS] + [(torch.bfloat16, "forward KL")]
    for dtype, label in cases:
        name, beta = f"{shape[0]} × {shape[1]} {DTYPE_NAMES[dtype]}", _BETAS[label]
        if not settings.wants(f"{name} {label}"):
            continue
        student, teacher = ((3 * torch.randn(shape, device=device)).to(dtype) for _ in range(2))
        few = student[:32], teacher[:32]
        exact = _by_pytorch(few[0].double(), few[1].double(), beta)
        error = _error(lk.divergence(*few, beta=beta), exact, 2e-5)
        functions: dict[str, Any] = {"ours": lk.divergence, "eager": _by_pytorch}
        functions |= peers.compiled(_by_pytorch, device == "cpu")
        student.requires_grad_()
        jobs = {
            key: _step(functools.partial(function, student, teacher, beta=beta), student)
            for key, function in functions.items()
        }
        times = race(jobs, settings.repeats, device)
        ours = times.pop("ours")
        peer = best_peer(times, times)
        table.add(name, label, ms(ours), peer, ms(times[peer]), ratio(times[peer], ours), error)
    return table


def _head(tokens: int, width: int, classes: int, dtype: torch.dtype, device: str) -> list[Tensor]:
    weight = 3 / width**0.5 * torch.randn(classes, width, device=device)
    return [torch.randn(tokens, width, device=device).to(dtype), weight.to(dtype)]


def _of_heads(settings: Settings, shape: tuple[int, int, int], dtype: Any, device: str) -> Table:
    table = Table(
        "linear_divergence with backward (ms)",
        ["heads", "divergence", "logitkit", "matmuls", "÷ matmuls", "workspace (MiB)", "error"],
    )
    tokens, width, classes = shape
    name = f"{tokens} × {width // 2} and {width} → {classes} {DTYPE_NAMES[dtype]}"
    if not settings.wants(name):
        return table
    x, w = _head(tokens, width // 2, classes, dtype, device)
    teacher = _head(tokens, width, classes, dtype, device)
    logits, x_grad, w_grad = x.new_empty(tokens, classes), x.clone(), w.clone()
    student = x.clone().requires_grad_(), w.clone().requires_grad_()

    def matmuls() -> None:
        torch.mm(teacher[0], teacher[1].T, out=logits)
        torch.mm(x, w.T, out=logits)
        torch.mm(logits, w, out=x_grad)
        torch.mm(logits.T, x, out=w_grad)

    for label in "forward KL", "JSD":
        beta = _BETAS[label]
        few = x[:32], w, teacher[0][:32], teacher[1]
        wide = [functional.linear(few[i].double(), few[i + 1].double()) for i in (0, 2)]
        exact = _by_pytorch(wide[0], wide[1], beta)
        error = _error(
            lk.linear_divergence(*few, beta=beta), exact, 2e-5 if x.itemsize > 2 else 1e-2
        )
        loss = functools.partial(lk.linear_divergence, *student, *teacher, beta=beta)
        times = _race(
            {"ours": _step(loss, *student), "matmuls": matmuls}, settings, device
        ).values()
        workspace = peak_bytes(loss, device) - 4 * (x.numel() + w.numel())
        table.add(name, label, *map(ms, times), ratio(*times), str(workspace >> 20), error)
    return table


def _in_trl(settings: Settings, shape: tuple[int, int, int], dtype: Any, device: str) -> Table:
    table = Table(
        "The head of a TRL step, with backward",
        ["trainer", "head", "TRL (ms)", "patched", "speed-up", "TRL (MiB)", "patched", "÷"],
        note="The memory is the peak beside the gradients. A teacher has the student's width.",
    )
    name = f"{shape[0]} × {shape[1]} → {shape[2]} {DTYPE_NAMES[dtype]}"
    if importlib.util.find_spec("trl") is None or not settings.wants(f"TRL {name}"):
        return table
    from trl.trainer import distillation_trainer, utils

    from logitkit.trl._hooks import DivergenceHook, LogprobsHook

    student = [tensor.requires_grad_() for tensor in _head(*shape, dtype, device)]
    targets = torch.randint(shape[2], shape[:1], device=device)
    outputs = "log_probs", "entropy", "is_top1"
    chunk = utils._CHUNKED_LOGPROB_CHUNK_SIZE
    cases = {
        "SFT": (
            LogprobsHook(utils._ChunkedLogProbFunction),
            (*student, None, targets, 1.0, chunk, None, 1.0, outputs, None, None),
        ),
        "distillation, JSD": (
            DivergenceHook(distillation_trainer.ChunkedDivergenceFunction),
            (*student, None, *_head(*shape, dtype, device), None, 0.5, 1.0, 1.0, None, 1.0, None),
        ),
    }

    def loss(function: Any, arguments: tuple[object, ...]) -> Tensor:
        return torch.mean(function.apply(*arguments)[0])

    for trainer, (hook, arguments) in cases.items():
        losses = [functools.partial(loss, one, arguments) for one in (hook.original, hook)]
        _error(losses[1](), losses[0](), 1e-3)
        jobs = {str(i): _step(one, *student) for i, one in enumerate(losses)}
        times = _race(jobs, settings, device).values()
        peaks = [peak_bytes(job, device) - sum(x.nbytes for x in student) for job in jobs.values()]
        sizes = [str(peak >> 20) for peak in peaks]
        table.add(trainer, name, *map(ms, times), ratio(*times), *sizes, ratio(*peaks))
    return table


def cpu(settings: Settings) -> Iterator[Table]:
    yield _of_logits(settings, (512, 50257), "cpu")
    yield _of_heads(settings, (1024, 768, 50257), torch.float32, "cpu")
    yield _in_trl(settings, (1024, 768, 50257), torch.float32, "cpu")


def gpu(settings: Settings) -> Iterator[Table]:
    yield _of_logits(settings, (4096, 151936), "cuda")
    yield _of_heads(settings, (8192, 4096, 151936), torch.bfloat16, "cuda")
    yield _in_trl(settings, (8192, 4096, 151936), torch.bfloat16, "cuda")
