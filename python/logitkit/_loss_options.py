"""The keywords that every form of cross-entropy takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from logitkit import _errors
from logitkit._options import integer, number


class LossOptions(NamedTuple):
    """In the order in which the extension and the torch operators take them."""

    op: str
    dim: int | None
    ignore_index: int
    reduction: str
    label_smoothing: float
    logit_scale: float
    softcap: float | None
    z_loss: float

    @property
    def input_name(self) -> str:
        return "x" if self.op == "cross_entropy_loss" else "input"

    def loss_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return positions_of(shape, self.dim) if self.reduction == "none" else ()


def positions_of(shape: Sequence[int], dim: int | None) -> tuple[int, ...]:
    """`shape` without the class axis. C++ refuses an axis that is out of range."""
    axis = (1 if dim is None else dim) % max(len(shape), 1)
    sizes = tuple(shape)
    return sizes[:axis] + sizes[axis + 1 :]


def loss_options(
    op: str,
    dim: Any,
    ignore_index: Any,
    reduction: Any,
    label_smoothing: Any = 0.0,
    logit_scale: Any = 1.0,
    softcap: Any = None,
    z_loss: Any = 0.0,
) -> LossOptions:
    if not isinstance(reduction, str):
        why = f'is {reduction!r}, but must be "none", "mean" or "sum".'
        raise _errors.refusal(_errors.ValueError, op, "reduction", reduction, why)
    # Every call comes here, so numbers of the usual types pass at once.
    if (
        type(label_smoothing) is type(logit_scale) is type(z_loss) is float
        and type(ignore_index) is int
        and -(1 << 63) <= ignore_index < 1 << 63
        and dim is softcap is None
    ):
        return LossOptions(
            op, None, ignore_index, reduction, label_smoothing, logit_scale, None, z_loss
        )
    return LossOptions(
        op,
        None if dim is None else integer(op, "dim", dim, bits=32),
        integer(op, "ignore_index", ignore_index),
        reduction,
        number(op, "label_smoothing", label_smoothing),
        number(op, "logit_scale", logit_scale),
        None if softcap is None else number(op, "softcap", softcap),
        number(op, "z_loss", z_loss),
    )
