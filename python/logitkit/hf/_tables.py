"""The hooks that check ids before an embedding table looks them up."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Embedding, Module

from logitkit import _errors
from logitkit._check_indices import check_indices
from logitkit._torch.head import checks_are_deferred
from logitkit._torch.tensors import PLAIN_TYPES
from logitkit.hf._call import is_transformed, running

_ADVICE_ON_TOKENS = (
    "If tokens were added to the tokenizer, call model.resize_token_embeddings(len(tokenizer)). "
    "Only labels may hold -100."
)
_ADVICE_ON_POSITIONS = "A sequence can be no longer than the model's table of positions."


def hook(model: Any) -> bool:
    """Hooks each table that can be checked, and returns whether the input ids' table is one."""
    inputs, checks_inputs = model.get_input_embeddings(), False
    # An adapter holds the table that it wraps under this name.
    inputs = getattr(inputs, "base_layer", inputs)
    for name, table in model.named_modules():
        if _takes_row_numbers(table):
            table.register_forward_pre_hook(CheckIds(None if table is inputs else name))
            table.register_forward_hook(mark_bad_rows, prepend=True)
            checks_inputs = checks_inputs or (table is inputs and _is_whole(table))
    return checks_inputs


def check_last(table: Module | None) -> None:
    """Moves the check behind hooks that were added since, because they may change the ids."""
    hooks: Any = getattr(table, "_forward_pre_hooks", {})
    for key in [key for key, one in hooks.items() if isinstance(one, CheckIds)]:
        hooks.move_to_end(key)


class CheckIds:
    """A pre-hook. `name` is that of the table within the model, or None for the input ids'."""

    def __init__(self, name: str | None) -> None:
        self.name = name

    def __call__(self, table: Embedding, args: tuple[Any, ...]) -> Tensor | None:
        running.bad_ids.clear()
        ids = args[0] if len(args) == 1 else None
        if (
            is_transformed()
            or list(table._forward_pre_hooks.values())[-1] is not self
            or not _is_whole(table)
            or type(ids) is not Tensor
            or ids.dtype not in (torch.int32, torch.int64)
            or not (ids.is_cpu or ids.is_cuda)
        ):
            return None
        rows = table.weight.shape[0]
        try:
            check_indices(ids, rows)
        except _errors.IndexError as error:
            raise self._reworded(error) from None
        if not _may_be_deferred(ids):
            return None
        # torch's lookup must not see a bad id: on a GPU it asserts, which ends the process's use
        # of the device.
        safe = ids.clamp(0, rows - 1)
        running.bad_ids.append(safe != ids)
        return safe

    def _reworded(self, error: _errors.IndexError) -> _errors.IndexError:
        if self.name is None:
            return reworded(error, "input_ids", 0, "rows of the embedding", _ADVICE_ON_TOKENS)
        what = f"rows of {self.name}"
        if "pos" in self.name.rpartition(".")[2] or self.name.endswith("wpe"):
            return reworded(error, "position_ids", 0, what, _ADVICE_ON_POSITIONS)
        return reworded(error, "ids", 0, what, "")


def mark_bad_rows(_: Module, __: tuple[Any, ...], rows: Tensor) -> Tensor | None:
    """Puts NaN where an id was bad, as `logitkit.embedding` does when checks are deferred."""
    if not running.bad_ids:
        return None
    return rows.masked_fill(running.bad_ids.pop().to(rows.device).unsqueeze(-1), math.nan)


def reworded(
    error: _errors.IndexError, argument: str, shift: int, what: str, advice: str
) -> _errors.IndexError:
    """Rewords `error` to name the model's argument, and adds `shift` to its last index."""
    position = (*error.position[:-1], *(index + shift for index in error.position[-1:]))
    message = (
        f"hf.patch: {argument}{list(position)} is {error.value}, outside the {error.bound} {what} "
        f"[0, {error.bound}). {advice}"
    ).rstrip()
    return _errors.IndexError(message, "hf.patch", argument, position, error.value, error.bound)


def _takes_row_numbers(table: Module) -> bool:
    """Another forward may shift or wrap its ids, or take something else, such as a mask."""
    kind = type(table)
    if not issubclass(kind, Embedding):
        return False
    if "forward" in vars(table) and "_hf_hook" not in vars(table):  # Accelerate only moves tensors.
        return False
    return kind.forward is Embedding.forward or (
        kind.__module__.startswith("transformers.")
        and kind.__name__.endswith(("ScaledWordEmbedding", "NormedEmbedding"))
    )


def _is_whole(table: Any) -> bool:
    """A rank must not raise alone for its part of a sharded table, or the others would hang."""
    return type(table.weight) in PLAIN_TYPES and table.weight.dim() == 2


def _may_be_deferred(ids: Tensor) -> bool:
    if is_compiling() or checks_are_deferred():
        return True
    return ids.is_cuda and torch.cuda.is_current_stream_capturing()
