"""Sampling and the operators along a row, beside PyTorch, NumPy and llama.cpp."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import llama_sampler
import logitkit as lk
import peers
from harness import (
    Job,
    Settings,
    Table,
    best_peer,
    beyond_cache,
    ms,
    race,
    ratio,
    read_limit,
    slow_race,
)

VOCABULARY = 128256
BATCHES = (1, 64)
K = 50
DRAFT = 4
NEW_TOKENS = 32
FILTERS: dict[str, dict[str, Any]] = {
    "plain": {},
    "top_k 50, top_p .9": {"top_k": K, "top_p": 0.9},
    "top_p .9": {"top_p": 0.9},
}
# The deviation of the logits.
SPREADS = {"": 3.0, ", flat": 0.1, ", peaked": 10.0}
_ONNX_NODES = {
    "argmax": "y = ArgMax <axis = -1, keepdims = 0> (x)",
    f"topk {K}": f"k = Constant <value_ints = [{K}]> () y, indices = TopK (x, k)",
    "softmax": "y = Softmax (x)",
    "log_softmax": "y = LogSoftmax (x)",
    "logsumexp": "axes = Constant <value_ints = [-1]> () "
    "y = ReduceLogSumExp <keepdims = 0> (x, axes)",
}


def filtered(logits: Tensor, top_k: int | None = None, top_p: float | None = None) -> Tensor:
    """The usual PyTorch recipe's probabilities. After top_k it sorts only what is left."""
    if top_k is None and top_p is None:
        return logits.softmax(-1)
    values, order = logits.sort(descending=True) if top_k is None else logits.topk(top_k)
    probs = values.softmax(-1)
    if top_p is not None:
        probs = probs.masked_fill(probs.cumsum(-1) - probs >= top_p, 0)
    return torch.zeros_like(logits).scatter_(-1, order, probs)


def recipe(logits: Tensor, **filters: Any) -> Tensor:
    return torch.multinomial(filtered(logits, **filters), 1)


def sampling_error(logits: Tensor, filters: dict[str, Any], token: Tensor) -> float:
    """The total variation distance from float64's probabilities."""
    exact = filtered(logits.double(), **filters)
    exact /= exact.sum(-1, keepdim=True)
    # Sorted, since which of two equal logits top_p keeps is a matter of taste.
    probs = lk.sampling_probs(logits, **filters)
    error = float((probs.sort().values - exact.sort().values).abs().sum(-1).max()) / 2
    if not error < 1e-4 or not bool((probs.gather(-1, token[:, None]) > 0).all()):
        raise AssertionError(f"sampling with {filters} is off by {error}")
    return error


def fed(function: Callable[[Tensor], object], inputs: Iterator[Tensor]) -> Job:
    return lambda: function(next(inputs))


def compared(times: dict[str, float]) -> list[str]:
    ours, peer = times.values()
    return [ms(ours), ms(peer), ratio(peer, ours)]


def sampling(settings: Settings, device: str) -> Table:
    on_cpu = device == "cpu"
    llama = llama_sampler.library() if on_cpu else None
    table = Table(
        "Sampling, ms",
        ["logits", "filters", "logitkit", "PyTorch recipe", "speed-up"]
        + (["logitkit on an array", "llama.cpp", "speed-up"] if llama else [])
        + ["error"],
        note="The error is the total variation distance from float64's probabilities.",
    )
    if on_cpu and llama is None:
        table.note += " llama.cpp was not timed, because installing it needs micromamba."
    shapes = [(1, form) for form in SPREADS] if on_cpu else [(rows, "") for rows in BATCHES]
    for rows, form in shapes:
        name = f"{rows} × {VOCABULARY} f32{form}"
        logits = torch.randn(rows, VOCABULARY, device=device) * SPREADS[form]
        inputs = beyond_cache(logits)
        for label, filters in FILTERS.items():
            if not settings.wants(f"sample {name} {label}"):
                continue
            sampler = lk.Sampler(0, **filters)
            error = sampling_error(logits, filters, sampler.sample(logits))
            jobs: dict[str, Job] = {
                "ours": fed(sampler.sample, inputs),
                "recipe": fed(functools.partial(recipe, **filters), inputs),
            }
            with contextlib.nullcontext() if on_cpu else lk.deferred_checks():
                cells = compared(race(jobs, settings.repeats, device))
            lk.check()
            if llama:
                row = logits[0].numpy()
                chain = llama_sampler.Chain(llama, row, **filters)
                if not lk.sampling_probs(row, **filters)[chain()] > 0:
                    raise AssertionError(f"llama.cpp drew a token that {label} should drop")
                jobs = {"ours": functools.partial(sampler.sample, row), "llama": chain}
                cells += compared(race(jobs, settings.repeats))
            table.add(name, label, *cells, f"{error:.0e}")
    return table


def drafts(settings: Settings, device: str) -> Table:
    table = Table(
        f"verify_draft, {DRAFT} draft tokens of {VOCABULARY}, ms",
        ["filters", f"{DRAFT + 1} calls of sample", "verify_draft", "÷", "with draft_probs", "÷"],
        note="The draft's logits are the target's plus noise.",
    )
    logits = 3 * torch.randn(DRAFT + 1, VOCABULARY, device=device)
    rows, of_draft = list(logits), logits[:-1] + torch.randn_like(logits[:-1])

    def add_row(label: str, filters: dict[str, Any]) -> None:
        probs = lk.sampling_probs(of_draft, **filters)
        draft = lk.sample(of_draft, seed=0, step=0, **filters)
        verify = functools.partial(lk.verify_draft, logits, draft, seed=1, step=0, **filters)

        def one_by_one() -> list[Tensor]:
            return [lk.sample(row, seed=1, step=i, **filters) for i, row in enumerate(rows)]

        tokens, count = verify()
        if not torch.equal(tokens[:count], torch.stack(one_by_one())[:count]):
            raise AssertionError(f"with {label}, a draft changed the text")
        jobs: dict[str, Job] = {
            "sample": one_by_one,
            "ids": verify,
            "probs": functools.partial(verify, draft_probs=probs),
        }
        with contextlib.nullcontext() if device == "cpu" else lk.deferred_checks():
            limit, *ours = race(jobs, settings.repeats, device).values()
        table.add(label, ms(limit), *[cell for x in ours for cell in (ms(x), ratio(x, limit))])

    for label, filters in FILTERS.items():
        if settings.wants(f"verify_draft {label}"):
            add_row(label, filters)
    return table


def generation(settings: Settings) -> Table:
    table = Table(
        "generate on distilgpt2 with top_p .9, tokens a second",
        ["sequences", "transformers", "with lk.hf.generate", "speed-up"],
        note=f"Each sequence has {NEW_TOKENS} new tokens. The model runs in float32.",
    )
    if not settings.wants("generate"):
        return table
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    for rows in 1, 16:
        prompts = torch.randint(50000, (rows, 8))
        theirs = functools.partial(
            model.generate,
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=True,
            top_k=0,
            top_p=0.9,
            max_new_tokens=NEW_TOKENS,
            eos_token_id=None,
        )
        ours = functools.partial(theirs, custom_generate=lk.hf.generate)
        times = slow_race({"theirs": theirs, "ours": ours}, settings.repeats).values()
        rates = [f"{rows * NEW_TOKENS * 1e3 / time:.0f}" for time in times]
        table.add(str(rows), *rates, ratio(*times))
    return table


def largest_error(result: Any, exact: Any) -> float:
    """Relative for floats. Indices must be equal, unless their values tie."""
    if isinstance(result, tuple):
        result, exact = result[0], exact[0]
    error = float(((result - exact).abs() / exact.abs().clamp(min=1e-30)).max())
    if not error < 1e-5:
        raise AssertionError(f"a result is off by {error}")
    return error


def along_rows(settings: Settings, device: str) -> Table:
    on_cpu = device == "cpu"
    operators: dict[str, Callable[[Any, Any], Any]] = {
        "argmax": lambda module, x: module.argmax(x, -1),
        f"topk {K}": lambda module, x: module.topk(x, K),
        "softmax": lambda module, x: module.softmax(x, -1),
        "log_softmax": lambda module, x: module.log_softmax(x, -1),
        "logsumexp": lambda module, x: module.logsumexp(x, -1),
    }
    table = Table(
        "Along a row, ms",
        ["operator", "logits", "logitkit", "fastest peer", "its time", "speed-up"]
        + (["of a read"] if on_cpu else [])
        + ["error"],
        note="An error is the largest relative distance from float64.",
    )
    for label, operator in operators.items():
        for rows in BATCHES if on_cpu else (*BATCHES, 2048):
            name = f"{rows} × {VOCABULARY} f32"
            if not settings.wants(f"{label} {name}"):
                continue
            logits = torch.randn(rows, VOCABULARY, device=device) * 3
            error = largest_error(operator(lk, logits), operator(torch, logits.double()))
            eager = functools.partial(operator, torch)
            inputs = beyond_cache(logits)
            jobs: dict[str, Job] = {
                "ours": fed(functools.partial(operator, lk), inputs),
                "eager": fed(eager, inputs),
            }
            if not label.startswith("topk"):  # For topk the compiler only calls the eager kernel.
                jobs |= {
                    name: fed(one, inputs) for name, one in peers.compiled(eager, on_cpu).items()
                }
            if on_cpu:
                expected = eager(logits)[0] if label.startswith("topk") else eager(logits)
                jobs |= peers.onnxruntime(_ONNX_NODES[label], expected, x=logits)
                jobs |= peers.onednn_softmax(logits) if label == "softmax" else {}
                jobs["read"] = read_limit(logits)
            times = race(jobs, settings.repeats, device)
            ours = times.pop("ours")
            limit = [ratio(ours, times.pop("read"))] if on_cpu else []
            peer = best_peer(times, times)
            against = peer, ms(times[peer]), ratio(times[peer], ours)
            table.add(label, name, ms(ours), *against, *limit, f"{error:.0e}")
            if on_cpu and label == "argmax":
                # In a race of its own: torch's threads spin after a job, and would starve ours.
                array = logits.numpy()
                jobs = {one.__name__: functools.partial(operator, one, array) for one in (lk, np)}
                own, *against_numpy = compared(race(jobs, settings.repeats))
                table.add("argmax of an array", name, own, "NumPy", *against_numpy, "", "")
    return table


def cpu(settings: Settings) -> Iterator[Table]:
    yield sampling(settings, "cpu")
    yield drafts(settings, "cpu")
    yield generation(settings)
    yield along_rows(settings, "cpu")


def gpu(settings: Settings) -> Iterator[Table]:
    yield sampling(settings, "cuda")
    yield drafts(settings, "cuda")
    yield along_rows(settings, "cuda")
