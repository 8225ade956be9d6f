"""The ranks of one call, and how they make sure that all go on or all raise."""

import copy
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from logitkit import _errors, _options
from logitkit._torch import head
from logitkit.distributed._collectives import Share, Sum


class Ranks:
    """A process group, whose all-gather the extension calls.

    Each rank checks its own arguments and labels first. The ranks then all-gather an error flag,
    before their first other exchange or as soon as one fails, so that all raise and none hangs.
    """

    def __init__(self, op: str, group: "dist.ProcessGroup | None", like: object) -> None:
        if not dist.is_initialized() or dist.get_rank(group) < 0:
            why = "does not hold this process. Call torch.distributed.init_process_group first."
            raise _errors.refusal(_errors.ValueError, op, "group", None, why)
        self.op, self.group, self.count = op, group, dist.get_world_size(group)
        self._device = like.device if isinstance(like, Tensor) else torch.device("cpu")
        # Reading the flags waits for the GPU, which deferred checks and graph capture rule out.
        self._agreed = self._device.type == "cuda" and (
            head.checks_are_deferred() or torch.cuda.is_current_stream_capturing()
        )

    def describe(
        self, vocab_start: object, vocab_size: object, classes: int, target: Tensor, shared: object
    ) -> None:
        """`shared` is whatever else must be the same on every rank."""
        self.vocab_start = _options.integer(self.op, "vocab_start", vocab_start)
        self.vocab_size = _options.integer(self.op, "vocab_size", vocab_size)
        while torch._C._functorch.is_functorch_wrapped_tensor(target):
            target = torch._C._functorch.get_unwrapped(target)  # Under vmap, the whole batch.
        self._classes, self._target = classes, target
        self._shared = zlib.crc32(repr((self.vocab_size, tuple(target.shape), shared)).encode())

    @contextmanager
    def together(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._agree(error)
            raise
        self._agree(None)

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        self._agree(None)
        # The group's threads may hold their tensors after the workspace behind `own` is reused.
        out.copy_(self._gathered(own.clone()))

    def sum(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor.detach(), group=self.group)

    def whole(self, shard: Tensor) -> Tensor:
        """The logits of all ranks, for a formula."""
        after = self.vocab_size - self.vocab_start - self._classes
        whole: Tensor = Sum.apply(
            torch.nn.functional.pad(shard, (self.vocab_start, after)), self.sum
        )
        return whole

    def shared(self, hidden: Tensor) -> Tensor:
        """The hidden states, whose derivatives in a formula are summed over the ranks."""
        shared: Tensor = Share.apply(hidden, self.sum)
        return shared

    def _gathered(self, own: Tensor) -> Tensor:
        parts = own.new_empty((self.count, *own.shape))
        dist.all_gather(list(parts.unbind()), own, group=self.group)
        return parts

    def _agree(self, error: Exception | None) -> None:
        if self._agreed:
            return
        self._agreed = True
        with torch._C._DisableFuncTorch():
            self._exchange_flags(error)

    def _exchange_flags(self, error: Exception | None) -> None:
        own = [1, 0, 0, 0, 0]
        if error is None:
            labels = self._target.flatten().long()
            checksum = (labels * torch.arange(1, len(labels) + 1, device=labels.device)).sum()
            own = [0, self.vocab_start, self._classes, self._shared, int(checksum)]
        table = self._gathered(torch.tensor(own, device=self._device))
        failed, starts, classes, shared, checksums = table.T.tolist()
        if any(failed):
            self._share(error, failed.index(1))
            return
        self._require_equal(
            shared, "options", "must be the same on every rank, like vocab_size, shapes, dtypes "
            "and which tensors require a gradient"
        )  # fmt: skip
        self._require_equal(checksums, "target", "must be the same on every rank")
        slices = sorted((start, start + size) for start, size in zip(starts, classes, strict=True))
        if [start for start, _ in slices] + [self.vocab_size] != [0] + [end for _, end in slices]:
            found = ", ".join(f"[{start}, {end})" for start, end in slices)
            why = f"gives the ranks {found}, which must cover [0, {self.vocab_size}) exactly once."
            raise _errors.refusal(_errors.ValueError, self.op, "vocab_start", self.vocab_start, why)

    def _share(self, error: Exception | None, first: int) -> None:
        """Raises the error of rank `first` on the ranks that have none of their own."""
        known = error is None or isinstance(error, _errors.Error)
        errors: list[Exception | None] = [None] * self.count
        own = copy.copy(error) if known else RuntimeError(f"{self.op}: {error!r}")
        dist.all_gather_object(errors, own, group=self.group)
        if error is None and (found := errors[first]) is not None:
            found.args = (f"{found} (Found on rank {first}.)",)
            raise found

    def _require_equal(self, values: list[int], argument: str, rule: str) -> None:
        for rank, value in enumerate(values):
            if value != values[0]:
                why = f"{rule}, but ranks 0 and {rank} differ."
                raise _errors.refusal(_errors.ValueError, self.op, argument, None, why)
