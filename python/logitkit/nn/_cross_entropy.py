import torch
from torch import Tensor

from logitkit._cross_entropy import cross_entropy


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """torch.nn.CrossEntropyLoss on `logitkit.cross_entropy`, with its further keywords."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        dim: int | None = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        out_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.dim = dim
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.z_loss = z_loss
        self.out_dtype = out_dtype

    def forward(
        self, input: Tensor, target: Tensor, *, normalizer: Tensor | float | None = None
    ) -> Tensor:
        """`normalizer` changes from step to step, so it is given with the batch."""
        return cross_entropy(
            input,
            target,
            self.weight,
            dim=self.dim,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            z_loss=self.z_loss,
            normalizer=normalizer,
            out_dtype=self.out_dtype,
        )
