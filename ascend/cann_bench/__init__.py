"""CANN Bench's CrossEntropyLoss operator for Ascend NPUs, in Triton-Ascend."""

import contextlib
import math
import os

import torch
import triton
from torch import Tensor

from cann_bench import _checks
from cann_bench._launches import launches, problem_of
from cann_bench._plan import best_plan

__all__ = ["cross_entropy_loss"]

# With this setting Triton runs kernels on CPU tensors. They are then planned for a 910B2's cores.
_IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_INTERPRETED_CORES = 48


def cross_entropy_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    ignore_index: int = -100,
    *,
    check: bool = False,
) -> Tensor:
    """The cross-entropy of logits, as torch.nn.functional.cross_entropy, but without gradients.

    Args:
        input: Logits of shape (N, C, d1, ...) in float32, float16 or bfloat16, with any strides.
            The loss has their dtype, or float32 under autocast.
        target: An int32 or int64 label for each position, or probabilities in the shape of `input`.
        reduction: "mean", "sum" or "none".
        ignore_index: Positions with this label add nothing to the loss or its denominator.
        check: Whether to wait for the device, and raise for a label outside [0, C). Otherwise such
            a label makes its loss NaN.

    Raises:
        IndexError: `check` is set, and a label is outside [0, C) and is not `ignore_index`.
        TypeError: An argument has the wrong type or dtype.
        ValueError: A shape, an option or a device is wrong, or a tensor requires a gradient.
    """
    _checks.check_tensors(input, target, "cpu" if _IS_INTERPRETED else "npu")
    ignore_index = _checks.check_options(reduction, ignore_index)
    shape = (input.shape[0], *input.shape[2:]) if reduction == "none" else ()
    dtype = torch.float32 if torch.is_autocast_enabled(input.device.type) else input.dtype
    out = torch.empty(shape, dtype=dtype, device=input.device)
    # Triton launches on the current device.
    with (
        contextlib.nullcontext()
        if _IS_INTERPRETED
        else torch.get_device_module("npu").device(input.device)
    ):
        problem = problem_of(input, target, reduction, _cores(input))
        steps, partials = launches(problem, best_plan(problem), input, target, out, ignore_index)
        for kernel, programs, arguments in steps:
            kernel[(programs,)](**arguments)
    if check and any(map(math.isnan, partials.tolist()[1])):
        raise _checks.label_error(target, input.shape[1], ignore_index)
    return out


def _cores(input: Tensor) -> int:
    if _IS_INTERPRETED:
        return _INTERPRETED_CORES
    properties = triton.runtime.driver.active.utils.get_device_properties(input.device.index)
    return int(properties["num_vectorcore"])
