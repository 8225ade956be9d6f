from typing import Any

import torch
from torch import Tensor

from logitkit._ids import embedding


class Embedding(torch.nn.Embedding):
    """torch.nn.Embedding on `logitkit.embedding`: every id is checked, and may have any type."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def forward(self, input: Tensor) -> Tensor:
        rows: Tensor = embedding(
            input,
            self.weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )
        return rows
