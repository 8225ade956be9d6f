"""What the operators with a fused head share: their parameters, and the matmul that C++ calls."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from logitkit import _fakes, _options
from logitkit._arrays import NumpyArray
from logitkit._definition import Gradients
from logitkit._kinds import FLAG, FLOAT_DTYPE, FLOATS, INTEGER, optional

if TYPE_CHECKING:
    from torch import Tensor

TENSORS = ("input", "linear_weight", "linear_bias")
# _torch/head.py sets "autocast" and "half_weight_grad".
PARAMETERS = {
    "input": FLOATS,
    "linear_weight": FLOATS,
    "linear_bias": optional(FLOATS),
    "logits_dtype": FLOAT_DTYPE,
    "workspace_bytes": optional(INTEGER),
    # The dtype to cast the tensors to. The operator does so itself, so that no copy is saved.
    "autocast": FLOAT_DTYPE,
    # Whether the weight's gradient is written in half precision at once, with no float32 sum. It
    # is an argument so that a compiled graph and its kernel agree on that dtype.
    "half_weight_grad": FLAG,
}

# NumPy cannot add a product to an array, so it goes through a temporary of this many columns.
_ADDED_COLUMNS = 2048
# The defaults of workspace_bytes.
_BUDGETS = {"cpu": 128 << 20, "mps": 256 << 20, "cuda": 1 << 30}


class Matmul(NamedTuple):
    """A framework's matmul. If it does not take half-precision operands, C++ widens them first."""

    multiply: Callable[..., None]  # Takes a, b, out and accumulate.
    takes_tensors: bool
    half_to_half: bool
    half_to_float: bool


def budget(op: str, workspace_bytes: object) -> int | None:
    if workspace_bytes is None:
        return None
    return _options.integer(op, "workspace_bytes", workspace_bytes)


def fits_one_chunk(
    tokens: int, hidden: int, logits_row_bytes: int, workspace_bytes: int | None, device: str
) -> bool:
    """Whether a half-precision head is sure to take all its tokens in one chunk.

    This follows most_rows in src/ops/linear_chunks.cpp, which rounds down to a multiple of 32
    tokens and leaves an eighth of the workspace to scratch. A wrong answer would only cost memory.
    """
    budget = workspace_bytes or _BUDGETS[device]
    return (tokens + 32) * (logits_row_bytes + 6 * hidden + 256) <= budget // 8 * 7


def fake_grads(
    wanted: Sequence[object],
    input: "Tensor",
    linear_weight: "Tensor",
    linear_bias: "Tensor | None",
    half_weight_grad: bool,
    **_: object,
) -> tuple["Tensor | None", ...]:
    """The gradients of TENSORS, before they are rounded to those tensors' dtypes."""
    real = _fakes.real_dtype(input)
    dtypes = real, linear_weight.dtype if half_weight_grad else real, real
    return tuple(
        _fakes.empty(input, tensor.shape, dtype) if is_wanted and tensor is not None else None
        for tensor, is_wanted, dtype in zip(
            (input, linear_weight, linear_bias), wanted, dtypes, strict=True
        )
    )


def _fake_backward(**arguments: object) -> object:
    wanted = [arguments[f"{name}_needs_grad"] for name in TENSORS]
    return fake_grads(wanted, **arguments)  # type: ignore[arg-type]


GRADIENTS = Gradients(TENSORS, fake=_fake_backward)


# NaN and overflow are results here, as they are in the kernels.
@np.errstate(all="ignore")
def _multiply(a: NumpyArray, b: NumpyArray, out: NumpyArray, accumulate: bool) -> None:
    if not accumulate:
        np.matmul(a, b, out=out)
        return
    for first in range(0, out.shape[1], _ADDED_COLUMNS):
        columns = slice(first, first + _ADDED_COLUMNS)
        out[:, columns] += a @ b[:, columns]


NUMPY_MATMUL = Matmul(_multiply, takes_tensors=False, half_to_half=False, half_to_float=False)
