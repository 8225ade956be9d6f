"""CANN Bench's 20 public cases of CrossEntropyLoss, and its rule for precision."""

from typing import NamedTuple

import torch
from torch import Tensor, bfloat16, float16, float32

THRESHOLDS = {float32: 2**-13, float16: 2**-10, bfloat16: 2**-7}


class Case(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    values: tuple[float, float]
    reduction: str = "mean"
    ignore_index: int = -100

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{'x'.join(map(str, self.shape))} {dtype} {self.reduction}"

    def tensors(self, device: str = "cpu") -> tuple[Tensor, Tensor]:
        """Uniform logits and int64 labels. On "meta" they have shapes and strides alone."""
        generator = torch.Generator().manual_seed(0)
        logits = torch.empty(self.shape, device=device).uniform_(*self.values, generator=generator)
        labels = torch.empty(self.shape[:1] + self.shape[2:], dtype=torch.int64, device=device)
        return logits.to(self.dtype), labels.random_(self.shape[1], generator=generator)


CASES = [
    Case((1024, 2048), float16, (-1, 1)),
    Case((2048, 4096), float32, (-2, 2)),
    Case((4096, 8192), bfloat16, (-3, 3)),
    Case((8192, 16384), float16, (-10, 10), "sum"),
    Case((4096, 16384), float32, (-100, 100), "none"),
    Case((1023, 2047), bfloat16, (-0.1, 0.1), ignore_index=-1),
    Case((1009, 1021), float16, (-1, 2), ignore_index=0),
    Case((1537, 769), float32, (-5, 10), ignore_index=100),
    Case((363, 373, 367), bfloat16, (-50, 100)),
    Case((2049, 513), float16, (-400, 400)),
    Case((3, 4001, 7, 13), float32, (-88, 88)),
    Case((1000003, 2), bfloat16, (-1000, 1000)),
    Case((11, 67, 13, 17, 67), float16, (-10, 10)),
    Case((3, 1013, 7, 11, 13), float32, (0, 0)),
    Case((512, 2049), bfloat16, (-0.5, 0.5)),
    Case((255, 8193), float16, (-1, 3), "sum", 50),
    Case((4097, 511), float32, (-1000, 1000), "none", -1),
    Case((2, 2049, 511), bfloat16, (-0.2, 0.2)),
    Case((4, 2049, 255), float16, (-3, 6), ignore_index=10),
    Case((2, 101, 3, 17, 1024), float32, (-20, 40)),
]


def golden_loss(logits: Tensor, target: Tensor, reduction: str, ignore_index: int) -> Tensor:
    """In float64. torch's own float64 loss has no log1p, and loses a loss below 1e-12."""
    peak, peak_class = logits.max(1, keepdim=True)
    gaps = peak.double() - logits
    log_sum = gaps.neg().exp_().scatter_(1, peak_class, 0).sum(1, keepdim=True).log1p()
    if target.is_floating_point():
        losses = (gaps + log_sum).mul(target).where(target != 0, 0).sum(1)
        count = losses.numel()
    else:
        counts = target != ignore_index
        label = target.long().where(counts, 0)[:, None]
        losses = (gaps.gather(1, label) + log_sum)[:, 0].where(counts, 0)
        count = int(counts.sum())
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]


def relative_errors(loss: Tensor, golden: Tensor) -> tuple[float, float]:
    """MERE and MARE. A loss that is too large for its dtype must be infinite."""
    errors = (loss.double() - golden).abs() / (golden.abs() + 1e-7)
    errors = errors.where(~(loss.isinf() & (loss == golden.to(loss.dtype))), 0)
    return float(errors.mean()), float(errors.max())


def meets_thresholds(loss: Tensor, golden: Tensor) -> bool:
    mere, mare = relative_errors(loss, golden)
    return mere < THRESHOLDS[loss.dtype] and mare < 10 * THRESHOLDS[loss.dtype]
