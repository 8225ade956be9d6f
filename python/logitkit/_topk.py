"""The k largest values along an axis."""

import numpy as np

from logitkit import _arrays, _axis, _native, _options
from logitkit._axis import Array, ValuesAndIndices


def topk(input: Array, k: int, dim: int = -1) -> ValuesAndIndices:
    """The `k` largest values along `dim` and their indices, from the largest down. Gradients flow.

    NaN ranks above +inf, and equal values go by lowest index. A `k` above the axis's size is a
    ValueError.
    """
    k, dim = _options.integer("topk", "k", k), _axis.axis("topk", dim)
    if _arrays.is_tensor(input):
        import logitkit._torch.topk as with_torch

        return ValuesAndIndices(*with_torch.topk(input, k, dim))
    array = _arrays.as_floats("topk", "input", input)
    shape = _axis.topk_shape(array.shape, k, dim)
    values, indices = np.empty(shape, array.dtype), np.empty(shape, np.int64)
    _native.topk(array, k, values, indices, dim)
    return ValuesAndIndices(values, indices)
