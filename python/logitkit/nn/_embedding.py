from typing import Any

import torch
from torch import Tensor

from logitkit import _errors
from logitkit._ids import embedding


class Embedding(torch.nn.Embedding):
    """torch.nn.Embedding on `logitkit.embedding`: every id is checked, and may have any type.

    `max_norm`, `scale_grad_by_freq` and `sparse` are refused. `norm_type` only serves `max_norm`.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._refuse_missing_options()

    def forward(self, input: Tensor) -> Tensor:
        self._refuse_missing_options()  # They are attributes, which may have been set since.
        rows: Tensor = embedding(input, self.weight, self.padding_idx)
        return rows

    def _refuse_missing_options(self) -> None:
        if self.max_norm is None and not self.scale_grad_by_freq and not self.sparse:
            return
        flag = "scale_grad_by_freq" if self.scale_grad_by_freq else "sparse"
        name = flag if self.max_norm is None else "max_norm"
        value = getattr(self, name)
        why = f"is {value}, which logitkit does not support. Use torch.nn.Embedding for it."
        raise _errors.refusal(_errors.ValueError, "Embedding", name, value, why)
