"""The hooks that make a head return lazy logits."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import Module

from logitkit._torch.tensors import PLAIN_TYPES
from logitkit.hf import _sharded
from logitkit.hf._call import Call, running
from logitkit.hf._compile import inlined_only, may_break_graph, subgraph_depth
from logitkit.hf._formula import Formula
from logitkit.hf._obstacles import weight_obstacle
from logitkit.hf._tail import Tail


def hook(layer: Any) -> None:
    """Our hooks come last, so that they see the weights and the layout that the others arrange."""
    for hooks, ours, register in (
        (layer._forward_pre_hooks, before_head, layer.register_forward_pre_hook),
        (layer._forward_hooks, after_head, layer.register_forward_hook),
    ):
        if not hooks or list(hooks.values())[-1] is not ours:
            for key in [key for key, one in hooks.items() if one is ours]:
                del hooks[key]
            register(ours)


@inlined_only
def before_head(layer: Any, args: tuple[Any, ...]) -> Any:
    """Notes the operands. For lazy logits, the head then runs on at most one token."""
    call = _call_of(layer)
    if call is None or not call.fuses or call.reason:
        return None
    if not is_dynamo_compiling() or call.is_traced:
        return _note_operands(call, layer, args)
    if may_break_graph():
        return _note_operands_uncompiled(call, layer, args)
    call.give_up("fullgraph=True covers only a part of the call. Patch, then torch.compile(model)")
    return None


@inlined_only
def after_head(layer: Any, _: tuple[Any, ...], logits: Any) -> Any:
    call = _call_of(layer)
    if call is None:
        return None
    if is_dynamo_compiling() and call.pending and not call.is_traced:
        return _begin_tail_uncompiled(call, layer, logits)
    return _begin_tail(call, layer, logits)


def _note_operands(call: Call, layer: Any, args: tuple[Any, ...]) -> Any:
    hidden: Any = args[0] if len(args) == 1 else None
    if _sharded.is_dtensor(layer.weight):
        hidden = hidden.to_local() if _sharded.is_dtensor(hidden) else hidden
        if call.loss.return_stats:
            call.give_up("statistics and scores are not fused under tensor parallelism")
    if type(hidden) not in PLAIN_TYPES or hidden.dim() < 2:
        call.give_up("the head's input is not a plain tensor of hidden states")
    elif not call.is_in_own_scope():
        call.give_up("the model checkpoints its head, or turns gradients on or off for it")
    elif _is_in_another_mode(call):
        call.give_up("the model calls its head under a TorchFunctionMode or a default device")
    call.give_up(weight_obstacle(layer))
    if call.reason:
        return None
    device = hidden.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    # A copy, since the model may change its hidden states in place after the head.
    call.pending.append(Formula(hidden.clone(), layer.weight, layer.bias, hidden.dtype, autocast))
    if is_dynamo_compiling():
        return None
    tokens = int(_sharded.is_dtensor(layer.weight))  # In torch 2.10 an empty DTensor has no views.
    return args[0][(slice(tokens),) * (hidden.dim() - 1)]


def _begin_tail(call: Call, layer: Any, logits: Any) -> Any:
    if not isinstance(logits, Tensor) or _is_in_another_mode(call):
        return None
    if not call.has_tail:
        is_lazy = len(call.pending) > 0 and not is_dynamo_compiling()
        call.has_tail, call.tail = True, Tail(call, is_lazy)
        torch._C._push_on_torch_function_stack(call.tail)
    call.tail.classes.append(logits.shape[-1])
    if not call.pending:
        return None
    formula = call.pending.pop()._replace(dtype=logits.dtype)
    if layer.weight is not formula.weight and _sharded.is_fsdp(layer):
        layer.unshard()  # In place of backward's all-gather: the loss is yet to read the weight.
        call.unsharded.append(layer)
    return call.tail.logits.begin(formula, logits)


_note_operands_uncompiled = torch.compiler.disable(_note_operands)
_begin_tail_uncompiled = torch.compiler.disable(_begin_tail)


def _call_of(layer: Module) -> Call | None:
    if running.calls and running.calls[-1].watches:
        call = running.calls[-1]
        if not is_dynamo_compiling() or subgraph_depth() == call.subgraph_depth:
            for head in call.heads:
                if head is layer:
                    return call
    return None


def _is_in_another_mode(call: Call) -> bool:
    """Whether the model has entered a mode. Leaving it would pop ours from the stack instead."""
    return torch._C._len_torch_function_stack() != call.mode_count + int(call.has_tail)
