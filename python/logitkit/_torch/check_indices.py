"""check_indices for tensors."""

from torch import Tensor
from torch._library.effects import EffectType

from logitkit import _native
from logitkit._torch import operators, tensors


def check_indices(ids: Tensor, size: int, ignore_index: int | None) -> None:
    ids = tensors.checked("check_indices", "ids", ids)
    (_run if operators.can_call_directly(ids) else _operator)(ids, size, ignore_index)


def _run(ids: Tensor, size: int, ignore_index: int | None) -> None:
    _native.check_indices(ids, size, ignore_index)


_operator = operators.register("check_indices", _run, lambda *_: None)
# It returns nothing, so a compiler would otherwise remove it.
_operator.register_effect(EffectType.ORDERED)
