"""The hooks around a patched model, which decide whether a call is fused and say why not.

They hold no module, so a copy or a pickle of the model runs on its own weights.
"""

import inspect
import traceback
import uuid
import warnings
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

from logitkit.hf import _head, _obstacles, _tables
from logitkit.hf._call import Call, is_transformed, running
from logitkit.hf._compile import WholeCall, inlined_only
from logitkit.hf._loss import Loss

TRL_HEAD = "TRL computes its own head, and never calls the model's. Use lk.trl.patch()"

_warned: set[tuple[str, str]] = set()


class Patch:
    def __init__(self, model: Module, loss: Loss, logits: str) -> None:
        self.loss, self.logits = loss, logits
        self.is_undone = False  # For the hooks on a wrapper, which `unpatch` may not be given.
        self.key = uuid.uuid4().hex
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        self.labels_at = names.index("labels") if "labels" in names else None
        # Of the latest call with labels, for the report.
        self.reason, self.scale, self.cap = "", 1.0, 0.0

    def hook(self, outermost: Module, model: Any) -> None:
        """`outermost` is `model`, or a wrapper that holds it."""
        # Older releases of PEFT call the model's forward directly, past its hooks.
        is_adapted = outermost is not model and hasattr(outermost, "get_output_embeddings")
        for module in (model, outermost) if is_adapted else (model,):
            module.register_forward_pre_hook(self.before_model, with_kwargs=True)
            # It comes first, so that no other hook is given lazy logits.
            module.register_forward_hook(self.after_model, prepend=True, always_call=True)
            vars(module)["__call__"] = WholeCall(module)
        for layer in _obstacles.layers(model.get_output_embeddings()):
            _head.hook(layer)
        _tables.hook(model, self.loss.op)

    @contextmanager
    def taking(self, loss: Loss) -> Iterator[None]:
        """Within this context each call computes `loss`. Afterwards the report is as before."""
        before = dict(vars(self))
        self.loss, self.logits, self.key = loss, "never", loss.op
        try:
            yield
        finally:
            vars(self).update(before)

    @inlined_only
    def before_model(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self.is_undone:
            return
        if not torch.compiler.is_compiling():
            WholeCall.follow(model)
        if any(call.model is model for call in running.calls) and not _calls_itself(model):
            end_interrupted_calls(model)
        labels = kwargs.get("labels")
        if self.labels_at is not None and self.labels_at < len(args):
            labels = args[self.labels_at]
        call = Call(
            model, self.loss, {"shift_labels": kwargs.get("shift_labels"), "labels": labels}
        )
        running.calls.append(call)
        if labels is None:
            return
        if len(running.calls) > 1:
            outer = running.calls[-2]
            if outer.loss is self.loss and outer.watches and not outer.has_tail:
                # This call takes over from a wrapper's, which has the labels as the user gave them.
                outer.watches, call.labels = False, outer.labels
        self.loss.stats = None
        call.watches = True
        call.fuses = self.logits == "never" or (self.logits == "eval" and model.training)
        if is_transformed():
            call.give_up("the call is traced for export, or differentiated by torch.func")
            return
        head = model.get_output_embeddings()
        call.heads = _obstacles.layers(head)
        for layer in call.heads:
            _head.hook(layer)  # It is a new one if the vocabulary has been resized.
        if kwargs.get("fused_lm_head"):
            call.give_up(TRL_HEAD)
        elif kwargs.get("return_dict") is False:
            call.give_up("the call asks for a tuple, which cannot leave the logits out")
        elif call.fuses:
            call.give_up(_obstacles.obstacle(model, head))

    @inlined_only
    def after_model(self, model: Module, _: tuple[Any, ...], output: Any) -> None:
        if not running.calls or running.calls[-1].model is not model:
            return  # An earlier pre-hook has raised.
        call = running.calls[-1]
        logits = _end(call)
        if output is None or not call.watches:
            return  # The model has raised, or there is no loss of ours.
        if call.fuses:
            _settle_logits(call, logits, output)
        for layer in () if call.grad_enabled else call.unsharded:
            layer.reshard()  # With gradients, backward does it.
        self._report(call)

    def _report(self, call: Call) -> None:
        if call.is_fused:
            self.scale, self.cap = call.scale, call.cap
        self.reason = call.reason if call.fuses else self.unfused_by_choice()
        if call.fuses and call.reason:
            self.warn(call.reason)
        if not call.has_loss and (self.loss.label_smoothing or self.loss.z_loss):
            why = call.reason or "the model did not give torch's cross_entropy its class labels"
            _warn_once(self.key, f"hf.patch: label_smoothing and z_loss had no effect: {why}.")

    def unfused_by_choice(self) -> str:
        return f'logits is "{self.logits}"'

    def warn(self, reason: str) -> None:
        _warn_once(self.key, f"{self.loss.op}: the loss is not fused, because {reason}.")


def end_interrupted_calls(model: Module) -> None:
    """Ends the calls of `model` that a KeyboardInterrupt has cut short: it skips every hook."""
    while any(call.model is model for call in running.calls):
        _tables.leave()
        _end(running.calls[-1])


def _calls_itself(model: Module) -> bool:
    """Whether an earlier call of `model` is still running, and so was not interrupted."""
    if torch.compiler.is_dynamo_compiling():
        return running.calls[-1].is_traced
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    calls = [frame for frame in frames if frame.f_code is Module._call_impl.__code__]
    return sum(frame.f_locals["self"] is model for frame in calls) > 1


def _end(call: Call) -> Any:
    """Returns the call's LazyTensors or TracedTensors, if it has any."""
    running.calls.pop()
    if not call.has_tail:
        return None
    tail, call.tail = call.tail, None  # A cycle would keep the model alive.
    tail.leave()
    return tail.logits


def _settle_logits(call: Call, logits: Any, output: Any) -> None:
    """Leaves the logits out of `output` if nothing else holds them, and otherwise makes them real.

    The output is changed in place, so that it keeps its class and whatever the model has set on it.
    """
    if not call.has_tail:
        call.give_up("the model does not call its head, or only within a checkpoint")
        return
    if call.is_traced:
        logits.verify()
    if not call.is_fused:
        call.give_up("the model does not pass its logits to torch's cross_entropy")
    if call.reason:
        logits.make_real()
        return
    if isinstance(output, dict) and logits.formula_of(output.get("logits")) is not None:
        _drop_logits(output)
    if logits.are_referenced():
        call.give_up("the model stores its logits, or returns them within another object")
        logits.make_real()


def _drop_logits(output: dict[str, Any]) -> None:
    if isinstance(output, OrderedDict):
        OrderedDict.__delitem__(output, "logits")  # A ModelOutput forbids its own.
    else:
        del output["logits"]
    if hasattr(output, "logits"):
        output.logits = None


# The compiler cannot trace a warning, so it runs this function while it compiles. That needs
# constant arguments, so a patch is known by its key.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_once(key: str, message: str) -> None:
    if (key, message) not in _warned:
        _warned.add((key, message))
        warnings.warn(message, stacklevel=4)
