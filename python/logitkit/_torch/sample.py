"""Sampling for tensors."""

from typing import Any

import torch
from torch import Tensor

from logitkit import _axis, _native
from logitkit._sample_settings import NUMBERS, Convert, Filters, SampleSettings, sample_settings
from logitkit._torch import tensors

_INT64 = torch.iinfo(torch.int64)
_LOWEST_SEED, _HIGHEST_SEED = _INT64.min, _INT64.max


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

    def place(op: str, name: str, value: Any, convert: Convert) -> Tensor:
        return tensors.as_tensor(op, name, value, logits, convert).detach()

    is_greedy = isinstance(filters.temperature, (int, float)) and filters.temperature == 0
    if seed is None and not is_greedy and op != "sampling_probs":
        seed = torch.randint(_LOWEST_SEED, _HIGHEST_SEED, (), device=logits.device)
        step = 0 if step is None else step
    settings = sample_settings(op, place, seed, step, filters)
    # Asking whether a number is a Tensor is slow.
    given = [None if isinstance(one, (float, int)) else one for one in settings]
    if tensors.can_call_directly(logits, *given, with_autograd=True):
        return _run(op, logits, settings, flags, num_top)
    numbers = [one if isinstance(one, (float, int)) else None for one in settings[:NUMBERS]]
    results: list[Tensor] = _operator(op, logits.detach(), flags, num_top, *given, *numbers)
    return results


def _outputs(op: str, logits: Tensor, num_top: int | None) -> list[Tensor]:
    if op == "sampling_probs":
        return [tensors.empty(logits, logits.shape, torch.float32)]
    rows = logits.shape[:-1]
    tokens = logits.new_empty(rows, dtype=torch.int64)
    if num_top is None:
        return [tokens]
    top = _axis.topk_shape(logits.shape, num_top, -1)
    return [
        tokens,
        logits.new_empty(rows, dtype=torch.int32),
        logits.new_empty(rows, dtype=torch.float32),
        logits.new_empty(top, dtype=torch.int64),
        logits.new_empty(top, dtype=torch.float32),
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
    settings = list(arguments[:-NUMBERS])
    for i, number in enumerate(arguments[-NUMBERS:]):
        if number is not None:
            settings[i] = number
    return _run(op, logits, tuple(settings), flags, num_top)


# Each setting as a tensor, then those that may be numbers as numbers.
_SETTINGS = ", ".join(
    [f"Tensor? {name}" for name in SampleSettings._fields]
    + [f"Scalar? one_{name}" for name in SampleSettings._fields[:NUMBERS]]
)
_operator = torch.library.custom_op(
    "logitkit::sample",
    _run_operator,
    mutates_args=(),
    schema=f"(str op, Tensor logits, bool flags, SymInt? num_top, {_SETTINGS}) -> Tensor[]",
)
_operator.register_fake(lambda op, logits, flags, num_top, *_: _outputs(op, logits, num_top))
