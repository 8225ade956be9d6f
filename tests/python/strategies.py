"""Hypothesis strategies and settings that the property tests share."""

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
ID_TYPES = [
    *(torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
]


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@st.composite
def restrided(draw, tensor):
    """The same values with the axes permuted in memory, and with steps and padding."""
    order = draw(st.permutations(range(tensor.ndim)))
    spaced = draw(st.booleans())
    strides, extent = [0] * tensor.ndim, draw(st.sampled_from([1, 1, 2])) if spaced else 1
    for axis in order:
        strides[axis] = extent
        extent = extent * max(tensor.shape[axis], 1) + (draw(st.integers(0, 3)) if spaced else 0)
    offset = draw(st.integers(0, 3))
    return tensor.new_empty(offset + extent).as_strided(tensor.shape, strides, offset).copy_(tensor)
