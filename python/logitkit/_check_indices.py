"""Checks ids before something else uses them."""

from logitkit._arrays import ArrayLike
from logitkit._kinds import IDS, INTEGER, optional
from logitkit._operator import NoResult, Operator


def check_indices(ids: ArrayLike, size: int, *, ignore_index: int | None = None) -> None:
    """Raises IndexError for the first id outside [0, size) that is not `ignore_index`."""
    _CHECK_INDICES.entry()(ids, size=size, ignore_index=ignore_index)


_CHECK_INDICES = Operator[NoResult](
    "check_indices",
    {"ids": IDS, "size": INTEGER, "ignore_index": optional(INTEGER)},
    results=[],
    fake=lambda **_: None,
)
