"""The fused head beside PyTorch, TRL and its own matmuls, and log-probabilities."""

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional

import logitkit as lk
from harness import Job, Settings, Table, fastest, ms, race, ratio, read_limit, slow_race
from logitkit._torch import head as torch_head
from memory import peak_bytes

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16"}
# Where torch has no fast bfloat16 matmuls, its peers would take minutes a call at the full size.
_EMULATED_TOKENS = 64
# Here the weight's gradient is far larger than the logits.
_SHORT_BATCH = (64, 2048, 32000)


def _peers() -> dict[str, Loss]:
    peers: dict[str, Loss] = {
        "unfused": lambda x, w, target: functional.cross_entropy(functional.linear(x, w), target)
    }
    if hasattr(functional, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions()
        peers["PyTorch chunked"] = functools.partial(
            functional.linear_cross_entropy, options=options
        )
    with suppress(ImportError):
        from trl.kernels import ChunkedLogProbFunction

        def chunked(x: Tensor, w: Tensor, target: Tensor) -> Tensor:
            # The tile width that TRL's trainers use, and no further outputs.
            outputs: tuple[Tensor, ...] = ChunkedLogProbFunction.apply(
                x, w, None, target, 1.0, 32768, None, 1.0, ()
            )
            return -outputs[0].mean()

        peers["TRL chunked"] = chunked
    return peers


class Head:
    def __init__(self, shape: tuple[int, int, int], dtype: torch.dtype, device: str) -> None:
        tokens, hidden, classes = shape
        self.input = torch.randn(tokens, hidden, device=device).to(dtype).requires_grad_()
        weight = 3 / hidden**0.5 * torch.randn(classes, hidden, device=device)
        self.weight = weight.to(dtype).requires_grad_()
        self.target = torch.randint(classes, (tokens,), device=device)

    def step(self, loss: Loss, target: Tensor | None = None) -> Job:
        labels = self.target if target is None else target
        operands = self.input, self.weight
        return lambda: torch.autograd.grad(loss(*operands, labels), operands)

    def matmuls(self, dtype: torch.dtype) -> Job:
        """The three matmuls, each in one call, into memory that exists."""
        x, w = self.input.detach().to(dtype), self.weight.detach().to(dtype)
        logits, x_grad, w_grad = x.new_empty(len(x), len(w)), x.clone(), w.clone()

        def job() -> None:
            torch.mm(x, w.T, out=logits)
            torch.mm(logits, w, out=x_grad)
            torch.mm(logits.T, x, out=w_grad)

        return job

    def checked_error(self) -> str:
        """The worst of the loss and the gradients against float64, in norm, over several chunks."""
        target = self.target.clone()
        target[96:] = -100
        operands = self.input, self.weight
        budget = 48 * self.weight[:, 0].nbytes
        loss = lk.linear_cross_entropy(*operands, target, workspace_bytes=budget)
        wide = [x.detach().double().requires_grad_() for x in operands]
        expected = functional.cross_entropy(functional.linear(wide[0][:96], wide[1]), target[:96])
        pairs = zip(
            (loss, *torch.autograd.grad(loss, operands)),
            (expected, *torch.autograd.grad(expected, wide)),
            strict=True,
        )
        error = max(((ours - exact).norm() / exact.norm()).item() for ours, exact in pairs)
        # In bfloat16 the logits are rounded, by up to 2^-5 at these sizes.
        assert error < (1e-5 if self.input.dtype == torch.float32 else 2e-2), error
        return f"{error:.1e}"


def _head_table(settings: Settings, shape: tuple[int, int, int], device: str) -> Table:
    peers = _peers()
    columns = ["logitkit", "matmuls", *peers, "÷ matmuls", "best peer ÷", "half ignored", "error"]
    table = Table("linear_cross_entropy with backward (ms)", ["head", *columns])

    def add_row(shape: tuple[int, int, int], dtype: torch.dtype, with_peers: bool) -> None:
        name = f"{shape[0]} × {shape[1]} → {shape[2]} {_NAMES[dtype]}"
        if not settings.wants(name):
            return
        head = Head(shape, dtype, device)
        error = head.checked_error()
        half = head.target.masked_fill(torch.randperm(shape[0], device=device) % 2 == 0, -100)
        jobs = {
            "ours": head.step(lk.linear_cross_entropy),
            "matmuls": head.matmuls(dtype if is_native(dtype) else torch.float32),
            "half": head.step(lk.linear_cross_entropy, half),
        }
        if with_peers:
            jobs |= {f"peer {peer}": head.step(loss) for peer, loss in peers.items()}
        if device == "cuda":
            times = race(jobs, settings.repeats, device)
        else:
            times = slow_race(jobs, settings.repeats)
        table.add(
            name,
            ms(times["ours"]),
            ms(times["matmuls"]),
            *(ms(times[f"peer {peer}"]) if with_peers else "–" for peer in peers),
            ratio(times["ours"], times["matmuls"]),
            ratio(fastest(times, "peer"), times["ours"]) if with_peers else "–",
            ratio(times["half"], times["ours"]),
            error,
        )

    def is_native(dtype: torch.dtype) -> bool:
        return dtype == torch.float32 or torch_head.matmul_for(device, dtype).half_to_half

    for dtype in [torch.bfloat16] if device == "cuda" else _NAMES:
        add_row(shape, dtype, with_peers=is_native(dtype))
        if not is_native(dtype):
            add_row((_EMULATED_TOKENS, *shape[1:]), dtype, with_peers=True)
            table.note = (
                "This processor has no bfloat16 instructions. The limit of those rows is the "
                "float32 matmuls, and the peers, which emulate them, are timed on few tokens."
            )
    return table


def _memory_table(settings: Settings, shape: tuple[int, int, int], device: str) -> Table:
    table = Table(
        "linear_cross_entropy's memory (MiB)",
        ["head", "peak", "gradients", "workspace", "the logits would be"],
        note="The peak is that of the call that computes the loss and both gradients.",
    )
    usual = torch.bfloat16 if device == "cuda" else torch.float32
    heads = (shape, usual), ((10 * shape[0], *shape[1:]), usual), (_SHORT_BATCH, torch.bfloat16)
    for (tokens, hidden, classes), dtype in heads:
        if not settings.wants(f"memory at {tokens}"):
            continue
        head = Head((tokens, hidden, classes), dtype, device)
        lk.linear_cross_entropy(head.input[:1], head.weight.detach(), head.target[:1])  # Imports.
        job = functools.partial(lk.linear_cross_entropy, head.input, head.weight, head.target)
        peak = peak_bytes(job, device)
        # Only a batch that fits one chunk needs no float32 sum for the weight's gradient.
        weight_grad = head.weight.nbytes if tokens == _SHORT_BATCH[0] else 4 * head.weight.numel()
        grads = 4 * head.input.numel() + weight_grad
        sizes = peak, grads, peak - grads, tokens * classes * dtype.itemsize
        name = f"{tokens} × {hidden} → {classes} {_NAMES[dtype]}"
        table.add(name, *(f"{size / 2**20:.0f}" for size in sizes))
    return table


def _logprobs_table(settings: Settings, shape: tuple[int, int], device: str) -> Table:
    table = Table(
        "token_logprobs (ms)",
        [
            *("logits", "read", "logitkit", "PyTorch", "with entropy", "PyTorch"),
            *("with entropy and backward", "PyTorch", "error"),
        ],
    )

    def pytorch(logits: Tensor, ids: Tensor, entropy: bool) -> tuple[Tensor, ...]:
        logs = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        logprobs = logs.gather(-1, ids[:, None])[:, 0]
        return (logprobs, -(logs.exp() * logs).sum(-1)) if entropy else (logprobs,)

    def add_row(name: str, logits: Tensor, ids: Tensor) -> None:
        ours = torch.stack(lk.token_logprobs(logits[:64], ids[:64], entropy=True))
        exact = torch.stack(pytorch(logits[:64].double(), ids[:64], True))
        error = ((ours - exact) / exact).abs().max().item()
        assert error < 1e-5, error
        leaf = logits.detach().requires_grad_()

        def with_backward(function: Callable[..., tuple[Tensor, ...]]) -> Job:
            return lambda: torch.autograd.grad(
                torch.add(*function(leaf, ids, entropy=True)).sum(), leaf
            )

        jobs = {
            "read": logits.amax if device == "cuda" else read_limit(logits),
            "ours": lambda: lk.token_logprobs(logits, ids),
            "pytorch": lambda: pytorch(logits, ids, False),
            "ours, entropy": lambda: lk.token_logprobs(logits, ids, entropy=True),
            "pytorch, entropy": lambda: pytorch(logits, ids, True),
            "ours, backward": with_backward(lk.token_logprobs),
            "pytorch, backward": with_backward(pytorch),
        }
        table.add(name, *map(ms, race(jobs, settings.repeats, device).values()), f"{error:.1e}")

    for dtype, dtype_name in _NAMES.items():
        name = f"{shape[0]} × {shape[1]} {dtype_name}"
        if settings.wants(name):
            logits = (3 * torch.randn(shape, device=device)).to(dtype)
            add_row(name, logits, torch.randint(shape[1], shape[:1], device=device))
    return table


def cpu(settings: Settings) -> Iterator[Table]:
    yield _head_table(settings, (2048, 576, 49152), "cpu")
    yield _memory_table(settings, (2048, 576, 49152), "cpu")
    yield _logprobs_table(settings, (256, 128256), "cpu")


def gpu(settings: Settings) -> Iterator[Table]:
    yield _head_table(settings, (8192, 4096, 151936), "cuda")
    yield _memory_table(settings, (2048, 4096, 151936), "cuda")
    yield _logprobs_table(settings, (8192, 128256), "cuda")
