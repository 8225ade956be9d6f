"""The fused head as the extension takes it, and the products that NumPy lends to it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from logitkit import _arrays, _options
from logitkit._arrays import ArrayLike, NumpyArray

# NumPy cannot add a product to an array, so it goes through a temporary of this many columns.
_ADDED_COLUMNS = 2048
# The defaults of workspace_bytes.
_CPU_BUDGET = 128 << 20
_GPU_BUDGET = 1 << 30


class Products(NamedTuple):
    """A framework's matrix products. C++ widens the half-precision operands that it declines."""

    multiply: Callable[[Any, Any, Any, bool], None]  # a, b, out, accumulate
    takes_tensors: bool
    half_to_half: bool
    half_to_float: bool


class Head(NamedTuple):
    input: Any
    linear_weight: Any
    linear_bias: Any
    logits_dtype: str | None
    workspace_bytes: int | None
    products: Products
    grads: tuple[Any, ...] = (None, None, None)  # Where those of the first three go.


def budget(op: str, workspace_bytes: Any) -> int | None:
    if workspace_bytes is None:
        return None
    return _options.integer(op, "workspace_bytes", workspace_bytes)


def fits_one_chunk(
    tokens: int, hidden: int, logits_row_bytes: int, workspace_bytes: int | None, on_cuda: bool
) -> bool:
    """Whether a half-precision head is sure to take all its tokens in one chunk.

    This follows most_rows in src/ops/linear_chunks.cpp, which rounds down to a multiple of 32
    tokens and leaves an eighth of the workspace to scratch. A wrong answer would only cost memory.
    """
    budget = workspace_bytes or (_GPU_BUDGET if on_cuda else _CPU_BUDGET)
    return (tokens + 32) * (logits_row_bytes + 6 * hidden + 256) <= budget // 8 * 7


def numpy_head(
    op: str,
    input: ArrayLike,
    linear_weight: ArrayLike,
    linear_bias: ArrayLike,
    logits_dtype: Any,
    workspace_bytes: Any,
) -> Head:
    return Head(
        _arrays.as_floats(op, "input", input),
        _arrays.as_floats(op, "linear_weight", linear_weight),
        None if linear_bias is None else _arrays.as_floats(op, "linear_bias", linear_bias),
        None
        if logits_dtype is None
        else _arrays.float_dtype(op, "logits_dtype", logits_dtype).name,
        budget(op, workspace_bytes),
        Products(_multiply, takes_tensors=False, half_to_half=False, half_to_float=False),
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
