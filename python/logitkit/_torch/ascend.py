"""Passes the loss of tensors on an Ascend NPU to the package `cann_bench`, which is in ascend/."""

import importlib
import re

import torch
from torch import Tensor

from logitkit import _arrays, _errors
from logitkit._torch import tensors

_OP = "cross_entropy_loss"
_ERRORS = {
    IndexError: _errors.IndexError,
    TypeError: _errors.TypeError,
    ValueError: _errors.ValueError,
}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def cross_entropy_loss(x: Tensor, target: object, reduction: str, ignore_index: int) -> object:
    try:
        package = importlib.import_module("cann_bench")
    except ImportError as cause:
        why = f"is on an NPU, which needs Triton-Ascend and logitkit's package cann_bench: {cause}."
        raise _errors.refusal(_errors.DeviceError, _OP, "x", str(x.device), why) from cause
    if not isinstance(target, Tensor):
        ids = tensors.as_tensor(_OP, "target", target, torch.empty(0, device="cpu"), _arrays.as_ids)
        target = ids.to(x.device, torch.float32 if ids.is_floating_point() else ids.dtype)
    try:
        return package.cross_entropy_loss(x, target, reduction, ignore_index, check=True)
    except (IndexError, TypeError, ValueError) as error:
        fields = vars(error)
        if fields.get("op") != _OP:
            raise
        # The package calls the logits `input`.
        message = re.sub(r"\binput(?= is | has | requires | \()", "x", str(error))
        argument = "x" if fields["argument"] == "input" else fields["argument"]
        raise _ERRORS[type(error)](message, **{**fields, "argument": argument}) from None
