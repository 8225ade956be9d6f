import torch
from torch import Tensor

from logitkit._linear_cross_entropy import TokenStats, linear_cross_entropy


class LinearCrossEntropyLoss(torch.nn.Module):
    """A head and its loss, on `logitkit.linear_cross_entropy`, whose keywords it takes.

    As in torch.nn.LinearCrossEntropyLoss the head is `linear`, and the two load each other's
    state. To tie it, assign the embedding's weight to `linear.weight`.
    """

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        logits_dtype: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
        workspace_bytes: int | None = None,
    ) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(in_features, num_classes, bias, device, dtype)
        self.register_buffer("weight", weight)
        self.reduction = reduction
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.z_loss = z_loss
        self.logits_dtype = logits_dtype
        self.out_dtype = out_dtype
        self.workspace_bytes = workspace_bytes

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        normalizer: Tensor | float | None = None,
        return_stats: bool = False,
    ) -> Tensor | tuple[Tensor, TokenStats]:
        """`normalizer` changes from step to step, so it is given with the batch."""
        return linear_cross_entropy(
            input,
            self.linear.weight,
            target,
            linear_bias=self.linear.bias,
            weight=self.weight,
            logits_dtype=self.logits_dtype,
            return_stats=return_stats,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            z_loss=self.z_loss,
            normalizer=normalizer,
            out_dtype=self.out_dtype,
            workspace_bytes=self.workspace_bytes,
        )
