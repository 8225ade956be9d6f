"""Checks ids before something else uses them."""

from logitkit import _arrays, _native, _options
from logitkit._arrays import ArrayLike


def check_indices(ids: ArrayLike, size: int, *, ignore_index: int | None = None) -> None:
    """Raises IndexError for the first id outside [0, size) that is not `ignore_index`."""
    op = "check_indices"
    size = _options.integer(op, "size", size)
    if ignore_index is not None:
        ignore_index = _options.integer(op, "ignore_index", ignore_index)
    if _arrays.is_tensor(ids):
        import logitkit._torch.check_indices as with_torch

        with_torch.check_indices(ids, size, ignore_index)
    else:
        _native.check_indices(_arrays.as_ids(op, "ids", ids), size, ignore_index)
