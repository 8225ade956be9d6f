"""Refuses masked arrays and tensors, whose hidden values the kernels would read like any other."""

import sys

import numpy as np

from logitkit import _errors

_NUMBERS = {int, float, bool}
# NumPy's own limit. It also ends the search of a list that holds itself.
_MOST_AXES = 64


def refuse(op: str, name: str, value: object, position: tuple[int, ...] = ()) -> None:
    """Raises TypeError if `value`, or an entry of its nested lists, hides a value behind a mask.

    A NumPy masked array in which nothing is masked passes. `position` is that of `value` within
    the argument.
    """
    found = _first_masked(value, position)
    if found is None:
        return
    position, holder = found
    if isinstance(holder, np.ndarray):
        why = "is masked, but logitkit does not read the mask of a NumPy masked array"
        remedy = "array.filled(value)"
    else:
        why = "is a MaskedTensor, whose mask logitkit does not read"
        remedy = "tensor.to_tensor(value)"
    element = f"{name}{list(position)}" if position else name
    raise _errors.TypeError(
        f"{op}: {element} {why}. Pass {remedy}, with -inf for logits, ignore_index for labels, or "
        "-1 for the sampler's lists of ids.",
        op,
        name,
        position,
        "masked",
    )


def _first_masked(
    value: object, position: tuple[int, ...]
) -> tuple[tuple[int, ...], object] | None:
    """The position of the first masked value, and the array or tensor that holds it."""
    if isinstance(value, (list, tuple)):
        # Long lists of plain numbers are common, and this passes them without a loop in Python.
        if len(position) == _MOST_AXES or set(map(type, value)) <= _NUMBERS:
            return None
        for i, entry in enumerate(value):
            found = _first_masked(entry, (*position, i))
            if found is not None:
                return found
    elif _is_instance(value, "numpy.ma", "MaskedArray"):
        # The mask of a structured array is structured too. Such an array is refused for its dtype.
        mask = value.mask  # type: ignore[attr-defined]
        if mask.dtype == bool and mask.any():
            within = np.unravel_index(mask.argmax(), mask.shape)
            return (*position, *map(int, within)), value
    elif _is_instance(value, "torch.masked", "MaskedTensor"):
        return position, value
    return None


def _is_instance(value: object, module_name: str, class_name: str) -> bool:
    """isinstance without an import: a class has no instances until its module is loaded."""
    if type(value).__name__ in ("ndarray", "Tensor", "int", "float"):
        return False
    return isinstance(value, getattr(sys.modules.get(module_name), class_name, ()))
