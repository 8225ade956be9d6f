"""The hooks around a patched model, which decide whether a call is fused and say why not.

They hold no module, so a copy or a pickle of the model runs on its own weights.
"""

import inspect
import uuid
import warnings
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.nn import Module

from logitkit.hf import _head, _tables
from logitkit.hf._call import Call, is_transformed, running
from logitkit.hf._lazy import LazyLogits, real
from logitkit.hf._loss import Loss

OWN_LOSS = "the model keeps its own loss_function"
TRL_HEAD = "TRL computes its own head, and never calls the model's"
NO_LOSS_CALL = "the model does not hand its head's output to its loss_function"

_warned: set[tuple[str, str]] = set()


class Patch:
    def __init__(self, model: Module, loss: Loss, obstacles: dict[bool, str | None]) -> None:
        self.loss = loss
        # For each value of `training` at which a call is to be fused: why it cannot be, or None.
        self.obstacles = obstacles
        self.key = uuid.uuid4().hex
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        self.labels_at = names.index("labels") if "labels" in names else None

    def hook(self, module: Module) -> None:
        module.register_forward_pre_hook(self.before_model, with_kwargs=True)
        # It comes first, so that no other hook is given lazy logits.
        module.register_forward_hook(self.after_model, prepend=True, always_call=True)

    def before_model(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        while any(call.model is model for call in running.calls):
            running.calls.pop()  # No hook ends a call that KeyboardInterrupt cuts short.
        call = Call(model)
        running.calls.append(call)
        if not is_compiling() and hasattr(model, "get_input_embeddings"):
            _tables.check_last(model.get_input_embeddings())
        labels = kwargs.get("labels")
        if self.labels_at is not None and self.labels_at < len(args):
            labels = args[self.labels_at]
        if labels is None:
            return
        self.loss.stats = None
        if model.training in self.obstacles:
            call.reason = self.obstacles[model.training] or self._obstacle(model, kwargs)
            if call.reason is None:
                head = model.get_output_embeddings()
                _head.hook(head)  # It is a new one if the vocabulary has been resized.
                call.is_lazy, call.head = True, head

    def _obstacle(self, model: Any, kwargs: dict[str, Any]) -> str | None:
        """Why this call cannot be fused, given its arguments and any change since the patch."""
        if kwargs.get("fused_lm_head"):
            return TRL_HEAD
        if getattr(model, "loss_function", self.loss) is not self.loss:
            return OWN_LOSS
        if is_transformed():
            return "the call is traced for export, or differentiated by torch.func or forward mode"
        if kwargs.get("return_dict") is False:
            return "the call asks for a tuple, which cannot leave the logits out"
        return _head.obstacle(model.get_output_embeddings())

    def after_model(self, model: Module, _: tuple[Any, ...], output: Any) -> Any:
        if not running.calls or running.calls[-1].model is not model:
            return None  # An earlier pre-hook has raised.
        call = running.calls.pop()
        if output is None:
            return None  # The model has raised.
        if call.is_lazy:
            # If a hooked wrapper made this call, its own hook has nothing left to do.
            if running.calls and running.calls[-1].head is call.head:
                running.calls[-1].is_lazy = False
            output = without_lazy_logits(call, output)
        call.has_ended = True
        if call.reason is not None:
            self.warn(call.reason)
        return output

    def warn(self, reason: str) -> None:
        _warn_once(self.key, reason)


# The compiler cannot trace a warning, so it runs this function while it compiles. That needs
# constant arguments, so a patch is known by its key.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_once(key: str, reason: str) -> None:
    if (key, reason) not in _warned:
        _warned.add((key, reason))
        warnings.warn(f"hf.patch: the loss is not fused, because {reason}.", stacklevel=4)


def without_lazy_logits(call: Call, output: Any) -> Any:
    """Leaves the logits out if only the loss has used them, and otherwise makes them real."""
    if call.reason is None and not call.fused:
        call.reason = NO_LOSS_CALL
    if not isinstance(output, dict):
        return real(output)
    drops = call.reason is None and isinstance(output.get("logits"), LazyLogits)
    fields = {name: real(value) for name, value in output.items() if name != "logits" or not drops}
    result = type(output)(**fields)
    if not is_compiling():  # The compiler of torch 2.11 cannot list an output's attributes.
        for name in getattr(output, "__dict__", {}).keys() - output.keys():
            setattr(result, name, real(getattr(output, name)))
    return result
