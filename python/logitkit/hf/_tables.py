"""The hooks that check ids before an embedding table looks them up."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Embedding, Module
from torch.overrides import TorchFunctionMode

from logitkit import _errors
from logitkit._check_indices import check_indices
from logitkit._torch.head import checks_are_deferred
from logitkit._torch.tensors import PLAIN_TYPES
from logitkit.hf._call import Labels, is_transformed, running
from logitkit.hf._compile import inlined_only

_RESIZE = (
    "If tokens were added to the tokenizer, call model.resize_token_embeddings(len(tokenizer))."
)
_ADVICE_ON_TOKENS = f"{_RESIZE} Only labels may hold -100."
_ADVICE_ON_LABELS = f"{_RESIZE} Only -100 marks a label to skip."
_ADVICE_ON_POSITIONS = "A sequence can be no longer than the model's table of positions."


def hook(model: Any, op: str) -> None:
    inputs = _input_tables(model)
    # An encoder and a decoder each have a table of their own, with the same weight.
    weights = [table.weight for table in inputs]
    for name, table in model.named_modules():
        base = table.base_layer if _merges_rows(table) else table
        if isinstance(base, Embedding):
            holds_tokens = any(base.weight is weight for weight in weights)
            in_decoder = model.config.is_encoder_decoder and "decoder" in name.split(".")
            table.register_forward_pre_hook(BeforeTable(op, name, holds_tokens, in_decoder))
            table.register_forward_hook(after_table, prepend=True, always_call=True)


def checks_input_ids(model: Any) -> bool:
    tables = _input_tables(model)
    return bool(tables) and all(
        type(_stored_weight(table)) in PLAIN_TYPES
        and any(isinstance(one, BeforeTable) for one in table._forward_pre_hooks.values())
        for table in tables
    )


class BeforeTable:
    """A pre-hook. `name` is that of the table within the model."""

    def __init__(self, op: str, name: str, holds_tokens: bool, in_decoder: bool) -> None:
        self.op, self.name, self.holds_tokens, self.in_decoder = op, name, holds_tokens, in_decoder

    @inlined_only
    def __call__(self, table: Embedding, _: tuple[Any, ...]) -> None:
        if not is_transformed():
            torch._C._push_on_torch_function_stack(_Lookups(self, table))

    def reworded(self, error: _errors.IndexError) -> _errors.IndexError:
        last = self.name.rpartition(".")[2]
        argument, what, advice = "ids", f"rows of {self.name}", ""
        if self.holds_tokens:
            argument, what, advice = "input_ids", "rows of the embedding", _ADVICE_ON_TOKENS
            if self.in_decoder:
                argument = "decoder_input_ids"
                # By default the model makes these from the labels, before its loss sees them.
                if running.calls and (found := find_label(running.calls[-1].labels, error)):
                    return reworded(error, self.op, *found, what, _ADVICE_ON_LABELS)
        elif "pos" in last or last == "wpe":
            argument, advice = "position_ids", _ADVICE_ON_POSITIONS
        elif "token_type" in last:
            argument = "token_type_ids"
        return reworded(error, self.op, argument, error.position, what, advice)


@inlined_only
def after_table(table: Module, _: tuple[Any, ...], __: object) -> None:
    leave(table)


def leave(table: Module | None = None) -> None:
    """Stops checking the lookups of `table`, or by default of whichever table is running."""
    if count := torch._C._len_torch_function_stack():
        mode = torch._C._get_function_stack_at(count - 1)
        if isinstance(mode, _Lookups) and (table is None or mode.table is table):
            torch._C._pop_torch_function_stack()


class _Lookups(TorchFunctionMode):
    """Checks the ids that reach the table's weight, after any shift by a hook or its forward."""

    def __init__(self, hook: BeforeTable, table: Embedding) -> None:
        super().__init__()
        self.hook, self.table = hook, table

    @inlined_only
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.embedding and self._can_check(args[1], args[0]):
            return self._look_up(args[0], len(args[1]), lambda ids: func(ids, *args[1:], **kwargs))
        if func is Tensor.__getitem__ and self._can_check(args[0], args[1]):
            ids, rows = args[1], len(args[0])  # Whisper indexes its weight, so -1 is the last row.
            ids = torch.where((ids < 0) & (ids >= -rows), ids + rows, ids)
            return self._look_up(ids, rows, lambda ids: args[0][ids])
        return func(*args, **kwargs)

    def _can_check(self, weight: Tensor, ids: object) -> bool:
        # A rank must not raise alone for its part of a sharded table, or the others would hang.
        return (
            (weight is _stored_weight(self.table) or _merges_rows(self.table))
            and type(weight) in PLAIN_TYPES
            and weight.dim() == 2
            and type(ids) is Tensor
            and ids.dtype in (torch.int32, torch.int64)
            and is_served(ids)
        )

    def _look_up(self, ids: Tensor, rows: int, look_up: Callable[[Tensor], Tensor]) -> Tensor:
        try:
            check_indices(ids, rows)
        except _errors.IndexError as error:
            raise self.hook.reworded(error) from None
        if not _may_be_deferred(ids):
            return look_up(ids)
        # torch's lookup must not see a bad id: on a GPU it asserts, which ends the process's use
        # of the device. Its row is NaN, as that of `logitkit.embedding` is.
        safe = ids.clamp(0, rows - 1)
        found = look_up(safe)
        return found.masked_fill((safe != ids).to(found.device).unsqueeze(-1), math.nan)


def reworded(
    error: _errors.IndexError,
    op: str,
    argument: str,
    position: Sequence[int],
    what: str,
    advice: str,
) -> _errors.IndexError:
    """Rewords `error` to name the model's argument."""
    message = (
        f"{op}: {argument}{list(position)} is {error.value}, outside the {error.bound} {what} "
        f"[0, {error.bound}). {advice}"
    ).rstrip()
    return _errors.IndexError(message, op, argument, tuple(position), error.value, error.bound)


def find_label(labels: Labels, error: _errors.IndexError) -> tuple[str, list[int]] | None:
    """Finds the bad id among the caller's labels, since the model shifts and flattens them."""
    for name, given in labels.items():
        if isinstance(given, Tensor) and len(found := given.eq(cast(int, error.value)).nonzero()):
            return name, found[0].tolist()
    return None


def is_served(tensor: Tensor) -> bool:
    return tensor.device.type in ("cpu", "cuda", "mps")


def _stored_weight(table: Module) -> object:
    """None where the weight is computed for each call, as under a parametrization."""
    return table._parameters.get("weight", table.__dict__.get("weight"))


def _merges_rows(module: Module) -> bool:
    """PEFT's layer for trainable tokens looks ids up in a changed copy of its table's weight."""
    return type(module).__name__ == "TrainableTokensLayer"


def _input_tables(model: Any) -> list[Embedding]:
    """More than one where an adapter wraps the table, and keeps a copy to train."""
    try:
        inputs = model.get_input_embeddings()
    except NotImplementedError:
        return []
    modules = inputs.modules() if isinstance(inputs, Module) else ()
    return [module for module in modules if isinstance(module, Embedding)]


def _may_be_deferred(ids: Tensor) -> bool:
    if is_compiling() or checks_are_deferred():
        return True
    return ids.is_cuda and torch.cuda.is_current_stream_capturing()
