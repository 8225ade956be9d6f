"""Checks the arguments, with logitkit's messages. The package cannot depend on logitkit itself."""

import operator

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# The kernels compare labels as float32, which holds every integer up to this.
_MOST_CLASSES = 2**24
# They count positions in int32, with room for a last tile that is partly empty.
_MOST_POSITIONS = 2**30


def _error(
    kind: type[Exception],
    argument: str,
    value: object,
    why: str,
    position: tuple[int, ...] = (),
    bound: int | None = None,
) -> Exception:
    """A builtin exception that has the fields of a logitkit.Error."""
    op = "cross_entropy_loss"
    error = kind(f"{op}: {argument}{list(position) or ''} {why}")
    vars(error).update(op=op, argument=argument, position=position, value=value, bound=bound)
    return error


def check_tensors(input: Tensor, target: Tensor, device_type: str) -> None:
    _check_tensor("input", input, _FLOATS)
    _check_tensor("target", target, (torch.int32, torch.int64, *_FLOATS))
    if input.device.type != device_type:
        why = f"is on {input.device}, but must be on {device_type}."
        raise _error(ValueError, "input", str(input.device), why)
    if target.device != input.device:
        why = f"is on {target.device}, but this call runs on {input.device}."
        raise _error(
            ValueError, "target", str(target.device), f"{why} Put all tensors on one device."
        )
    shape = tuple(input.shape)
    if not (2 <= len(shape) <= 8 and 1 <= shape[1] <= _MOST_CLASSES):
        why = f"has shape {shape}, but needs 2 to 8 axes and 1 to {_MOST_CLASSES} classes."
        raise _error(ValueError, "input", str(shape), why)
    if input.numel() // shape[1] > _MOST_POSITIONS:
        why = f"has shape {shape}, with more than {_MOST_POSITIONS} positions."
        raise _error(ValueError, "input", str(shape), why)
    positions = shape[:1] + shape[2:]
    needed, given = shape if target.is_floating_point() else positions, tuple(target.shape)
    if given != needed:
        why = f"has shape {given}, but input {shape} with its classes on axis 1 needs {needed}"
        if given == positions:
            why += (
                f": target is {_name(target.dtype)}, so it was read as soft labels (probabilities)."
                f" For class ids or a mask, convert it to an integer type of shape {positions}"
            )
        raise _error(ValueError, "target", str(given), f"{why}.")


def _check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(value, Tensor):
        kind = type(value).__name__
        raise _error(TypeError, name, kind, f"is a {kind}, but must be a tensor.")
    if value.layout is not torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else str(value.layout)
        raise _error(TypeError, name, kind, f"is {kind}, but must be dense.")
    if value.dtype not in dtypes:
        *first, last = map(_name, dtypes)
        why = f"is {_name(value.dtype)}, but must be {', '.join(first)} or {last}."
        raise _error(TypeError, name, _name(value.dtype), why)
    if value.is_neg():
        raise _error(ValueError, name, None, "is a lazily negated view. Call resolve_neg on it.")
    if value.requires_grad and torch.is_grad_enabled():
        why = "requires a gradient, but Ascend has no backward kernel. Detach it or use no_grad."
        raise _error(ValueError, name, None, why)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def check_options(reduction: str, ignore_index: int) -> int:
    """Returns `ignore_index` as Python's int."""
    if reduction not in ("none", "mean", "sum"):
        shown = f'"{reduction}"' if isinstance(reduction, str) else repr(reduction)
        why = f'is {shown}, but must be "none", "mean" or "sum".'
        raise _error(ValueError, "reduction", reduction, why)
    try:
        index = operator.index(ignore_index)
    except TypeError:
        why = f"is {ignore_index!r}, but must be an integer."
        raise _error(TypeError, "ignore_index", ignore_index, why) from None
    if not -(2**63) <= index < 2**63:
        raise _error(ValueError, "ignore_index", index, f"is {index}, which does not fit in int64.")
    return index


def label_error(target: Tensor, classes: int, ignore_index: int) -> Exception:
    """Names the first bad label in row-major order. Only a call that has failed copies labels."""
    labels = target.cpu().long()
    is_bad = ((labels < 0) | (labels >= classes)) & (labels != ignore_index)
    position = tuple(is_bad.nonzero()[0].tolist())
    label = int(labels[position])
    if label < 0:
        advice = f"To skip such labels pass ignore_index={label} (it is {ignore_index})."
    elif 2**31 <= label < 2**32 and label - 2**32 in (-100, -1, ignore_index):
        advice = (
            f"This is {label - 2**32} cast to unsigned (uint32): keep negative ids in a signed"
            f" type. ignore_index is {ignore_index}."
        )
    else:
        advice = (
            f"Check that the labels come from the same vocabulary (ignore_index is {ignore_index})."
        )
    why = f"is {label}, outside the {classes} classes [0, {classes}). {advice}"
    return _error(IndexError, "target", label, why, position, classes)
