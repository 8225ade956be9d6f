"""Seeds from torch's generator, for sampling from tensors."""

import torch
from torch import Tensor

from logitkit import _arrays
from logitkit._sample_settings import split_seeds
from logitkit._torch import tensors


def fresh_seeds(shape: tuple[int, ...], logits: Tensor) -> Tensor:
    return torch.randint(-(1 << 63), (1 << 63) - 1, shape, device=logits.device)


def with_fresh_seeds(op: str, seeds: object, logits: Tensor, is_greedy: bool) -> object:
    """`seeds`, with a fresh one in the place of each None of a list. Greedy calls draw none."""
    split = split_seeds(op, seeds)
    if split is None:
        return seeds
    given = tensors.as_tensor(op, "seed", split[0], logits, _arrays.as_ids)
    if is_greedy:
        return given
    missing = tensors.as_tensor(op, "seed", split[1], logits, _arrays.as_array)
    return torch.where(missing, fresh_seeds(given.shape, logits), given)
