"""Selection by ids and masks for tensors: the registered operators and their autograd.

All five take (table, ids, option), where the option is padding_idx, dim or None. The fake
implementations only give shapes: wrong arguments are refused when the operator runs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from logitkit import _native
from logitkit._arrays import ArrayLike, NumpyArray
from logitkit._torch import gradient_memory, operators, tensors


def select(
    op: str,
    table_name: str,
    table: Tensor,
    ids_name: str,
    ids: ArrayLike,
    option: int | None,
    convert: Callable[[str, str, ArrayLike], NumpyArray],
) -> Any:
    # embedding reads a table at any alignment, which spares copying a mapped checkpoint's.
    table = (tensors.dense if op == "embedding" else tensors.checked)(op, table_name, table)
    ids = tensors.as_tensor(op, ids_name, ids, table, convert)
    if op == "index" and ids.is_cpu and not table.is_cpu:
        ids = ids.to(table.device)  # As torch's own indexing does.
    return _OPERATORS[op](table, ids, option)


def _empty(table: Tensor, shape: Sequence[int]) -> Tensor:
    return tensors.empty(table, shape, table.dtype)


def _selected() -> Any:
    return torch.library.get_ctx().new_dynamic_size()


def _index_select_shape(table: Tensor, ids: Tensor, dim: int) -> Sequence[int]:
    shape = list(table.shape)
    if -len(shape) <= dim < len(shape):
        shape[dim] = ids.numel()
    return shape


def _index_shape(table: Tensor, key: Tensor, _: None) -> Sequence[int]:
    if key.dtype == torch.bool:
        return (_selected(), *table.shape[key.dim() :])
    return (*key.shape, *table.shape[1:])


def _define(op: str, shape: Callable[[Tensor, Tensor, Any], Sequence[int]]) -> Any:
    run, run_backward = getattr(_native, op), getattr(_native, f"{op}_backward")

    def forward(table: Tensor, ids: Tensor, option: int | None) -> Tensor:
        result: Tensor = run(table, ids, option, _empty)
        return result

    def backward(
        upstream: Tensor, ids: Tensor, option: int | None, size: list[int], order: list[int]
    ) -> Tensor:
        grad = gradient_memory.empty(upstream, size, order)
        run_backward(grad, ids, option, upstream)
        return grad

    def fake(table: Tensor, ids: Tensor, option: int | None) -> Tensor:
        return table.new_empty(shape(table, ids, option))

    backward_op = operators.define_backward(f"{op}_backward", backward, _fake_grad, op)

    def differentiate(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return backward_op(upstream, *ctx.saved_tensors, *ctx.settings), None, None

    autograd = operators.Autograd(_save, differentiate)
    never_copied = [0] if op == "embedding" else []  # Its table, as in `select`.
    return operators.define(op, forward, fake, autograd, never_copied=never_copied)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # The table itself is not kept: it may be freed, or changed in place, before backward.
    table, ids, option = inputs
    ctx.save_for_backward(ids)
    ctx.settings = option, list(table.shape), _axis_order(table)


def _axis_order(table: Tensor) -> list[int]:
    """The axes from the longest stride to the shortest, unless the table is expanded."""
    axes = list(range(table.dim()))
    if table.is_contiguous() or 0 in table.stride():
        return axes
    return sorted(axes, key=lambda axis: -table.stride()[axis])


def _fake_grad(
    upstream: Tensor, ids: Tensor, option: int | None, size: list[int], order: list[int]
) -> Tensor:
    return torch.empty_permuted(size, order, dtype=upstream.dtype, device=upstream.device)


_OPERATORS = {
    "embedding": _define("embedding", lambda table, ids, _: (*ids.shape, *table.shape[1:])),
    "index_select": _define("index_select", _index_select_shape),
    "gather": _define("gather", lambda table, ids, _: ids.shape),
    "index": _define("index", _index_shape),
    "masked_select": _define("masked_select", lambda *_: (_selected(),)),
}
