"""Saves what each module of a torch model returns, in the format of docs/command-line.md."""

import dataclasses
import json
import os
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from logitkit import _arrays, _errors

if TYPE_CHECKING:
    import torch

# rust/logitkit-candle/src/record.rs writes the same metadata.
_VERSION_KEY, _ORDER_KEY = "logitkit.record.version", "logitkit.record.order"
_VERSION = "1"
_ROOT = "(model)"  # No attribute has this name, so no submodule does.
_COMPILED = "_orig_mod"  # The attribute under which torch.compile's wrapper holds a module.


@contextmanager
def record(model: "torch.nn.Module", path: str | os.PathLike[str]) -> Iterator[None]:
    """Saves the output of every module that runs inside the block, for `logitkit compare`.

    The file is safetensors, with the order in which the modules returned in its metadata. A tensor
    has its module's name, then `#2` from the second call on, then its place in a tuple or a dict,
    as in `attn#2[1]`. Element 0 of a tuple has no suffix, and `model` itself is called `(model)`.

    Outputs are copied to the CPU at once, and written when the block ends without an exception.
    Compiled code runs eagerly inside the block, because it would skip the hooks.

    Raises:
        TypeError: `model` is not a torch module.
        ValueError: `path` is not a file in an existing folder, or no module returned a tensor.
    """
    import torch
    from safetensors.torch import save_file

    op = "record"
    if not isinstance(model, torch.nn.Module):
        why = f"is a {type(model).__name__}, but must be a torch.nn.Module."
        raise _errors.refusal(_errors.TypeError, op, "model", model, why)
    file = Path(path).absolute()
    if file.is_dir() or not file.parent.is_dir():
        why = f"is {os.fspath(path)!r}, but must name a file in a folder that exists."
        raise _errors.refusal(_errors.ValueError, op, "path", path, why)

    outputs: dict[str, torch.Tensor] = {}
    calls = Counter[str]()

    def keep(name: str, _module: object, _inputs: object, output: object) -> None:
        calls[name] += 1
        call = name if calls[name] == 1 else f"{name}#{calls[name]}"
        for place, tensor in _tensors_in(output):
            outputs[call if place == "[0]" else call + place] = _stored(tensor)

    with ExitStack() as undo:
        if "torch._dynamo" in sys.modules:  # Otherwise nothing is compiled.
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        for name, module in model.named_modules():
            if _COMPILED not in module._modules:
                name = ".".join(part for part in name.split(".") if part != _COMPILED)
                undo.enter_context(module.register_forward_hook(partial(keep, name or _ROOT)))
        yield
    if not outputs:
        why = "returned no tensor inside the block. Call the model there."
        raise _errors.refusal(_errors.ValueError, op, "model", model, why)
    save_file(outputs, file, {_VERSION_KEY: _VERSION, _ORDER_KEY: json.dumps(list(outputs))})


def recorded_order(metadata: Mapping[str, str], names: Collection[str]) -> list[str] | None:
    """A file's `names` in the order of execution, or None if it is not a recording.

    A ValueError's message follows the file's name.
    """
    if _VERSION_KEY not in metadata:
        return None
    if metadata[_VERSION_KEY] != _VERSION:
        raise ValueError(
            f"is a recording of version {metadata[_VERSION_KEY]}, but this logitkit reads version "
            f"{_VERSION}. Upgrade logitkit."
        )
    try:
        order = json.loads(metadata[_ORDER_KEY])
    except (KeyError, ValueError, RecursionError):
        order = None
    if not isinstance(order, list) or not all(isinstance(name, str) for name in order):
        raise ValueError(f"is a recording, but its {_ORDER_KEY} is not a JSON list of names.")
    # A program that drops or adds tensors may have kept the metadata.
    held = set(names)
    return [name for name in dict.fromkeys([*order, *names]) if name in held]


def _tensors_in(value: object, place: str = "") -> Iterator[tuple[str, "torch.Tensor"]]:
    """Other objects, such as a cache of keys and values, are left out."""
    if _arrays.is_tensor(value):
        if not (value.is_meta or value.is_nested):
            yield place, value
    elif isinstance(value, (Mapping, tuple, list)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(item, f"{place}[{key}]")
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _tensors_in(getattr(value, field.name), f"{place}[{field.name}]")


def _stored(tensor: "torch.Tensor") -> "torch.Tensor":
    """A dense copy, which later in-place operators cannot change, in a dtype that compare reads."""
    import torch

    tensor = tensor.detach().to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    is_float8 = tensor.is_floating_point() and tensor.element_size() == 1
    dtype = torch.bfloat16 if is_float8 else tensor.dtype
    return tensor.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format).contiguous()
