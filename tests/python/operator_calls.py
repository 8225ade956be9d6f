"""One good and one failing call of every operator, for the tests that try them all."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

import logitkit as lk

HIDDEN_SIZE = 8
# "autograd" stands for tensors that require a gradient.
KINDS = ["array", "tensor", "autograd"]


class Batch(NamedTuple):
    logits: Any  # (rows, width)
    hidden: Any  # (rows, HIDDEN_SIZE)
    head: Any  # (width, HIDDEN_SIZE)
    classes: Any  # (rows), below width
    rows: Any  # (rows), below rows
    columns: Any  # (rows, width / 2), below width
    mask: Any  # (rows, width)
    teacher: Any  # (rows, width), which never requires a gradient

    def as_kind(self, kind):
        """The memory of this batch of arrays, as arguments of that kind."""
        if kind == "array":
            return self
        tensors = [torch.from_numpy(array) for array in self]
        for tensor in tensors[:-1]:
            tensor.requires_grad_(kind == "autograd" and tensor.is_floating_point())
        return Batch(*tensors)


def random_batch(rows, width, seed=0):
    random = np.random.default_rng(seed)
    logits = random.standard_normal((rows, width), np.float32)
    return Batch(
        logits,
        random.standard_normal((rows, HIDDEN_SIZE), np.float32),
        random.standard_normal((width, HIDDEN_SIZE), np.float32),
        random.integers(width, size=rows),
        random.integers(rows, size=rows),
        random.integers(width, size=(rows, width // 2), dtype=np.int32),
        logits > 0,
        random.standard_normal((rows, width), np.float32),
    )


def spoiled(batch):
    """A copy of a batch of arrays with a NaN, with a bad id in each list, and a mask too narrow."""
    copy = Batch(*(array.copy() for array in batch))
    copy.logits[-1, -1] = np.nan
    copy.classes[-1] = copy.rows[-1] = copy.columns[-1, -1] = batch.logits.size
    return copy._replace(mask=copy.mask[:, 1:])


class Operator(NamedTuple):
    family: str
    call: Callable[[Batch], Any]
    # For an operator that a spoiled batch does not upset.
    wrong_call: Callable[[Batch], Any] | None = None

    def fail(self, spoiled_batch):
        """The error of a call that must fail."""
        try:
            (self.wrong_call or self.call)(spoiled_batch)
        except lk.Error as error:
            return type(error), str(error)
        raise AssertionError("the call did not fail")


def _along_rows(function, *arguments):
    return Operator(
        "rows",
        lambda b: function(b.logits, *arguments, dim=-1),
        lambda b: function(b.logits, *arguments, dim=2),
    )


OPERATORS = {
    "cross_entropy": Operator("loss", lambda b: lk.cross_entropy(b.logits, b.classes)),
    "cross_entropy_loss": Operator(
        "loss", lambda b: lk.cross_entropy_loss(b.logits, b.classes, "none")
    ),
    "cross_entropy_with_grad": Operator(
        "loss", lambda b: lk.cross_entropy_with_grad(b.logits, b.classes, label_smoothing=0.1)
    ),
    "token_logprobs": Operator(
        "loss", lambda b: lk.token_logprobs(b.logits, b.classes, entropy=True)
    ),
    "linear_cross_entropy": Operator(
        "head", lambda b: lk.linear_cross_entropy(b.hidden, b.head, b.classes, return_stats=True)
    ),
    "linear_token_logprobs": Operator(
        "head", lambda b: lk.linear_token_logprobs(b.hidden, b.head, b.classes)
    ),
    "token_logprobs of lists": Operator(
        "loss",
        lambda b: lk.token_logprobs(
            b.logits, b.columns[:, -3:], support=b.columns[:, -16:], return_stats=True
        ),
    ),
    "linear_token_logprobs of lists": Operator(
        "head", lambda b: lk.linear_token_logprobs(b.hidden, b.head, b.columns[:, -3:])
    ),
    "divergence": Operator(
        "loss",
        lambda b: lk.divergence(b.logits, b.teacher, beta=0.5),
        lambda b: lk.divergence(b.logits, b.teacher, mask=b.mask),
    ),
    "linear_divergence": Operator(
        "head",
        lambda b: lk.linear_divergence(
            b.hidden, b.head, b.hidden[:, 1:], b.head[:, 1:], entropy=True
        ),
        lambda b: lk.linear_divergence(b.hidden, b.head, b.hidden, b.head[1:]),
    ),
    "embedding": Operator("ids", lambda b: lk.embedding(b.rows, b.logits)),
    "index_select": Operator("ids", lambda b: lk.index_select(b.logits, 1, b.columns[-1])),
    "gather": Operator("ids", lambda b: lk.gather(b.logits, 1, b.columns)),
    "index": Operator("ids", lambda b: lk.index(b.logits, b.rows)),
    "masked_select": Operator("ids", lambda b: lk.masked_select(b.logits, b.mask)),
    "check_indices": Operator("ids", lambda b: lk.check_indices(b.columns, b.logits.shape[1])),
    "argmax": _along_rows(lk.argmax),
    "argmin": _along_rows(lk.argmin),
    "max": _along_rows(lk.max),
    "min": _along_rows(lk.min),
    "count_nan": _along_rows(lk.count_nan),
    "topk": _along_rows(lk.topk, 5),
    "softmax": _along_rows(lk.softmax),
    "log_softmax": _along_rows(lk.log_softmax),
    "logsumexp": _along_rows(lk.logsumexp),
    "sample": Operator("sampling", lambda b: lk.sample(b.logits, seed=1, step=2, top_p=0.9)),
    "sample_with_logprobs": Operator(
        "sampling",
        lambda b: lk.sample_with_logprobs(
            b.logits, top_logprobs=2, seed=1, step=2, logit_bias={3: 1.0}, top_k=4
        ),
    ),
    "sampling_probs": Operator(
        "sampling", lambda b: lk.sampling_probs(b.logits, output_ids=[1, 2], presence_penalty=1.0)
    ),
    "verify_draft": Operator(
        "sampling",
        lambda b: lk.verify_draft(b.logits, b.classes[1:], seed=1, step=2, no_repeat_ngram_size=2),
    ),
    "Sampler": Operator("sampling", lambda b: lk.Sampler(seed=1, min_p=0.1).sample(b.logits)),
    "compare": Operator(
        "compare", lambda b: lk.compare(b.logits, b.mask), lambda b: lk.compare(b.logits, b.rows)
    ),
}
FAMILIES = list(dict.fromkeys(operator.family for operator in OPERATORS.values()))


def parts(result):
    """The arrays, tensors and numbers that a result consists of."""
    if isinstance(result, lk.Comparison):
        result = dataclasses.astuple(result)
    if isinstance(result, tuple):
        return [part for item in result for part in parts(item)]
    return [] if result is None else [result]


def gradients(result, batch, retain_graph=False):
    """Those of the batch's tensors, with the result's own values upstream; none if none flow."""
    outputs = [part for part in parts(result) if getattr(part, "requires_grad", False)]
    if not outputs:
        return []
    inputs = [tensor for tensor in batch if tensor.requires_grad]
    upstream = [output.detach() for output in outputs]
    return parts(torch.autograd.grad(outputs, inputs, upstream, retain_graph, allow_unused=True))


def results(name, batch):
    """Every part of an operator's result, and the gradients."""
    result = OPERATORS[name].call(batch)
    return parts(result) + gradients(result, batch)


def as_arrays(values):
    return [np.asarray(v.detach() if isinstance(v, torch.Tensor) else v) for v in values]


def assert_same(name, actual, expected):
    """To the bit, except for the head: its matmuls repeat only as well as their library does."""
    for ours, theirs in zip(as_arrays(actual), as_arrays(expected), strict=True):
        if OPERATORS[name].family == "head":
            assert np.abs(ours - theirs).max() <= 1e-5 * np.abs(theirs).max(), name
        else:
            assert ours.tobytes() == theirs.tobytes(), name
