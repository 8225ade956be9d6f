"""What the operators with a fused head share: their parameters, and the matmul that C++ calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from logitkit import _fakes, _options
from logitkit._arrays import NumpyArray
from logitkit._definition import Gradients
from logitkit._kinds import FLAG, FLOAT_DTYPE, FLOATS, INTEGER, Kind, optional

if TYPE_CHECKING:
    from torch import Tensor


class Names(NamedTuple):
    """What an operator calls the tensors of a head."""

    input: str
    weight: str
    bias: str


TENSORS: Names = Names("input", "linear_weight", "linear_bias")
STUDENT: Names = Names("student_hidden", "student_weight", "student_bias")
TEACHER: Names = Names("teacher_hidden", "teacher_weight", "teacher_bias")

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


def parameters(names: Names) -> dict[str, Kind]:
    """The first parameters of an operator. _torch/head.py sets the last two."""
    return {
        names.input: FLOATS,
        names.weight: FLOATS,
        names.bias: optional(FLOATS),
        "logits_dtype": FLOAT_DTYPE,
        "workspace_bytes": optional(INTEGER),
        # The dtype to cast the tensors to. The operator does so itself, so that no copy is saved.
        "autocast": FLOAT_DTYPE,
        # Whether the weight's gradient is written in half precision at once, with no float32 sum.
        # It is an argument so that a compiled graph and its kernel agree on that dtype.
        "half_weight_grad": FLAG,
    }


def early_flags(names: Names) -> dict[str, Kind]:
    """The flags for the gradients that a loss's forward call computes. _torch/head.py sets them."""
    return {f"{name}_grad_is_early": FLAG for name in names}


def gradients(names: Names, more_results: Sequence[str] = ()) -> Gradients:
    def fake(**arguments: "Tensor") -> object:
        return fake_grads(names, "_needs_grad", arguments)

    return Gradients(names, more_results=more_results, fake=fake)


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
    names: Names, suffix: str, arguments: "Mapping[str, Tensor]"
) -> tuple["Tensor | None", ...]:
    """The gradient of each tensor whose flag "<name><suffix>" is set, before it is rounded."""
    input = arguments[names.input]
    real = _fakes.real_dtype(input)
    dtypes = real, arguments[names.weight].dtype if arguments["half_weight_grad"] else real, real
    return tuple(
        _fakes.empty(input, arguments[name].shape, dtype) if arguments[name + suffix] else None
        for name, dtype in zip(names, dtypes, strict=True)
    )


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
