"""Sampling for tensors."""

from typing import Any

import torch
from torch import Tensor

from logitkit import _arrays, _axis, _native
from logitkit._sample_settings import (
    NUMBERS,
    SETTINGS,
    Convert,
    Filters,
    sample_settings,
    split_seeds,
)
from logitkit._torch import operators, tensors


def sample(
    op: str,
    logits: Tensor,
    seed: Any,
    step: Any,
    flags: bool,
    filters: Filters,
    num_top: int | None,
) -> list[Tensor]:
    logits = tensors.checked(op, "logits", logits)
    if logits.requires_grad:
        logits = logits.detach()
    placed = [logits]

    def place(op: str, name: str, value: Any, convert: Convert) -> Tensor:
        placed.append(tensors.as_tensor(op, name, value, logits, convert).detach())
        return placed[-1]

    if seed is None and op != "sampling_probs" and not _is_greedy(filters.temperature):
        seed = _fresh_seeds((), logits.device)
        step = 0 if step is None else step
    elif (seeds := split_seeds(op, seed)) is not None:
        seed = place(op, "seed", seeds[0], _arrays.as_ids)
        if not _is_greedy(filters.temperature):
            missing = place(op, "seed", seeds[1], _arrays.as_array)
            seed = torch.where(missing, _fresh_seeds(seed.shape, logits.device), seed)
    settings = sample_settings(op, place, seed, step, flags, filters)
    if operators.can_call_directly(*placed):
        return _run(op, logits, settings, flags, num_top)
    given = [one if isinstance(one, Tensor) else None for one in settings]
    numbers = [None if isinstance(one, Tensor) else one for one in settings[: len(NUMBERS)]]
    results: list[Tensor] = _operator(op, logits, flags, num_top, *given, *numbers)
    return results


def _fresh_seeds(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randint(-(1 << 63), (1 << 63) - 1, shape, device=device)


def _is_greedy(temperature: Any) -> bool:
    return isinstance(temperature, (int, float)) and temperature == 0


def _outputs(op: str, logits: Tensor, num_top: int | None) -> list[Tensor]:
    if op == "sampling_probs":
        return [tensors.empty(logits, logits.shape, torch.float32)]
    rows = logits.shape[:-1]
    tokens = tensors.empty(logits, rows, torch.int64)
    if num_top is None:
        return [tokens]
    top = _axis.topk_shape(logits.shape, num_top, -1)
    return [
        tokens,
        tensors.empty(logits, rows, torch.int32),
        tensors.empty(logits, rows, torch.float32),
        tensors.empty(logits, top, torch.int64),
        tensors.empty(logits, top, torch.float32),
    ]


def _run(
    op: str, logits: Tensor, settings: tuple[Any, ...], flags: bool, num_top: int | None
) -> list[Tensor]:
    results = _outputs(op, logits, num_top)
    _native.sample(op, logits, settings, flags, results)
    return results


def _run_operator(
    op: str, logits: Tensor, flags: bool, num_top: int | None, *arguments: Any
) -> list[Tensor]:
    settings = list(arguments[: len(SETTINGS)])
    for i, number in enumerate(arguments[len(SETTINGS) :]):
        if number is not None:
            settings[i] = number
    return _run(op, logits, tuple(settings), flags, num_top)


# Each setting as a tensor, then those that may be numbers as numbers.
_INTEGERS = ("seed", "step", "top_k")
_SCHEMA = ", ".join(
    [f"Tensor? {name}" for name in SETTINGS]
    + [f"{'SymInt' if name in _INTEGERS else 'Scalar'}? one_{name}" for name in NUMBERS]
)
_operator = operators.register(
    "sample",
    _run_operator,
    lambda op, logits, flags, num_top, *_: _outputs(op, logits, num_top),
    schema=f"(str op, Tensor logits, bool flags, SymInt? num_top, {_SCHEMA}) -> Tensor[]",
)
