"""Trial calls, which tell `patch` whether the loss can be fused, and with what scale and cap.

They run on a twin of the model, because a call can change a model: BigBird gives up its sparse
attention on a short sequence, and RWKV rescales its weights. The scale and the cap are only for the
report: each real call notes its own.
"""

import copy
import logging
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PretrainedConfig

from logitkit.hf import _head, _type_tests
from logitkit.hf._call import Call, running
from logitkit.hf._lazy import LazyLogits, real
from logitkit.hf._patch import without_lazy_logits

_TOKENS = 2


class Finding(NamedTuple):
    reason: str | None  # Why the loss cannot be fused.
    scale: float = 1.0
    cap: float | None = None


def probe(model: Any, training: bool) -> Finding:
    """For a model whose head has no obstacle."""
    if (function := _type_tests.find(model)) is not None:
        return Finding(f"{function} tests for tensors, so it may need the logits to be a tensor")
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # The copy's warnings would not be true of `model`.
    try:
        with torch.no_grad():
            finding, ours = _trial(model, training, is_lazy=True)
            if finding.reason is not None:
                return finding
            # Lazy logits cannot notice a test of their type, so the two results are compared.
            _, theirs = _trial(model, training, is_lazy=False)
            if len(ours) != len(theirs) or not all(map(_is_close, ours, theirs)):
                return Finding("the model's code needs its logits to be a tensor")
    except Exception as error:
        return Finding(f"the model failed on a probe of {_TOKENS} tokens: {error!r}")
    finally:
        logging.disable(disabled)
    return finding


def _trial(model: Any, training: bool, is_lazy: bool) -> tuple[Finding, list[Tensor]]:
    """Runs a copy whose loss function returns 0. Also returns the logits it got, then the loss."""
    twin = _twin(model, {})
    call, seen, findings = Call(twin), [], []

    def record(logits: Any, *_: Any, **__: Any) -> Tensor:
        if isinstance(logits, LazyLogits) and logits.can_fuse():
            logits.head_call.call.fused = True
            findings.append(Finding(None, *logits.scale_and_cap()))
            seen.append(copy.copy(logits).compute())  # The original can still be fused.
        elif isinstance(logits, LazyLogits) or not is_lazy:
            seen.append(real(logits))
        return torch.zeros((), device=logits.device)

    # The backbone never sees the logits. In training mode it may draw from Python's generator.
    backbone = set(twin.base_model.modules()) - {twin}
    for module in twin.modules():
        module.training = training and module not in backbone
    twin.loss_function = record
    head = twin.get_output_embeddings()
    if is_lazy:
        call.is_lazy, call.head = True, head
        _head.hook(head)
    # Both trials then have the same logits, even where a GPU's sums are not repeatable.
    head.register_forward_pre_hook(lambda _, args: torch.ones_like(args[0]), prepend=True)
    ids = torch.ones((1, _TOKENS), dtype=torch.int64, device=model.device)
    running.calls.append(call)
    try:
        with torch.random.fork_rng([ids.device] if ids.is_cuda else []), _WriteToCopies(model):
            output = twin(input_ids=ids, labels=ids, return_dict=True, use_cache=False)
    finally:
        running.calls.pop()
    output = without_lazy_logits(call, output)
    # Lazy logits refer to their call, so it stays alive if the twin or its output holds any.
    reason, weak_call = call.reason, weakref.ref(call)
    del call
    if reason is None and weak_call() is not None:
        reason = "the model stores its logits, or returns them within another object"
    return findings[0] if reason is None else Finding(reason), [*seen, _loss_in(output)]


def _loss_in(output: Any) -> Any:
    if isinstance(output, (list, tuple)):
        return output[0]
    return output["loss"] if isinstance(output, dict) else getattr(output, "loss", output)


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    return torch.allclose(ours, theirs, rtol=1e-3, atol=0, equal_nan=True)


def _twin(value: Any, copies: dict[int, Any]) -> Any:
    """A copy that shares only the tensors' memory. Its modules have no hooks."""
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Module):
        twin = copies[id(value)] = object.__new__(type(value))
        blank = vars(Module())
        for name, attribute in vars(value).items():
            if name in blank and "hook" in name:
                vars(twin)[name] = blank[name]
            elif name not in ("forward", "_compiled_call_impl"):  # These would run the original.
                vars(twin)[name] = _twin(attribute, copies)
        return twin
    if isinstance(value, PretrainedConfig):
        config = copies[id(value)] = copy.deepcopy(value)
        config._attn_implementation = "eager"  # Flash attention needs a GPU and half precision.
        return config
    if type(value) is Parameter:
        return Parameter(value.data, value.requires_grad)
    if type(value) is Tensor:
        return value.data
    if type(value) in (list, tuple):
        return type(value)(_twin(item, copies) for item in value)
    if type(value) is dict:
        return {name: _twin(item, copies) for name, item in value.items()}
    return copy.copy(value) if isinstance(value, (list, set, dict)) else value


class _WriteToCopies(TorchDispatchMode):
    """A dispatch mode that redirects each write to the model's tensors into a copy."""

    def __init__(self, model: Module) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.memory = {_memory(tensor) for tensor in (*model.parameters(), *model.buffers())}

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        for place, argument in enumerate(func._schema.arguments):  # type: ignore[attr-defined]
            if argument.alias_info is not None and argument.alias_info.is_write:
                if place < len(args):
                    args[place] = self._spared(args[place])
                elif argument.name in kwargs:
                    kwargs[argument.name] = self._spared(kwargs[argument.name])
        return func(*args, **kwargs)

    def _spared(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self._spared(item) for item in value]
        is_the_models = isinstance(value, Tensor) and _memory(value) in self.memory
        return value.clone() if is_the_models else value


def _memory(tensor: Tensor) -> int:
    """The same number for a tensor and all its views."""
    return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)
