import math

import torch
from torch import Tensor

from logitkit._linear_cross_entropy import TokenStats, linear_cross_entropy


class LinearCrossEntropyLoss(torch.nn.Module):
    """A head and its loss, on `logitkit.linear_cross_entropy`, whose keywords it takes.

    As in torch.nn.LinearCrossEntropyLoss the head is `linear`, and the two load each other's
    state. To tie it, assign the embedding's weight to `linear.weight`.
    """

    weight: Tensor | None
    # For a module that was pickled without them.
    out_features: tuple[int, ...] = ()
    options: "torch.nn.LinearCrossEntropyOptions | None" = None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        logits_dtype: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
        workspace_bytes: int | None = None,
        options: "torch.nn.LinearCrossEntropyOptions | None" = None,
    ) -> None:
        super().__init__()
        rows = num_classes * math.prod(out_features)
        self.linear = torch.nn.Linear(in_features, rows, bias, device, dtype)
        self.out_features = tuple(out_features)
        self.options = options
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
        weight: Tensor = self.linear.weight
        bias: Tensor | None = self.linear.bias
        if self.out_features:
            weight = weight.unflatten(0, (-1, *self.out_features))
            bias = None if bias is None else bias.unflatten(0, (-1, *self.out_features))
        return linear_cross_entropy(
            input,
            weight,
            target,
            linear_bias=bias,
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
            options=self.options,
        )
