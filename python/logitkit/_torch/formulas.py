"""Each differentiable operator in torch's own operators, for the derivatives that no kernel has.

A formula has the name of its operator's binding. It takes the arguments and the saved results by
name, the first also by position, and returns the differentiable results. The kernel has checked
those arguments and gives the values (derivatives.py), so a formula checks nothing, and its results
may have any shape with the right elements. Under deferred checks it may still meet a bad id.

What must not be read is replaced before any arithmetic. A mask on the result alone would not do,
since backward would multiply its zeros by NaN.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# The exponential of this is 0 even in float64, so it stands in for -inf where 0 * -inf must be 0.
_LOWEST_LOGPROB = -1e4


class _Softmax(NamedTuple):
    """The softmax of `slope * capped` along the last axis.

    Logits enter by their gap to the maximum, whose gradient is then minus the sum of the others'.
    So a confident row stays as accurate as in the kernels.
    """

    capped: Tensor
    slope: float
    top: Tensor  # The maximum. This and `log_sum` keep the last axis, at size 1.
    half_gaps: Tensor  # (capped - top) / 2, which cannot overflow.
    log_sum: Tensor  # log(sum(exp(slope * (capped - top))))

    def logprobs(self) -> Tensor:
        return self.half_gaps * (2 * self.slope) - self.log_sum

    def logsumexp(self) -> Tensor:
        return (self.top * self.slope + self.log_sum).squeeze(-1)

    def cross_entropy(self, mass: Tensor) -> Tensor:
        """-sum(mass * logprobs), where 0 * -inf is 0."""
        half_gaps = torch.where((mass == 0) & self.half_gaps.isinf(), 0, self.half_gaps)
        return (mass * self.log_sum - mass * half_gaps * (2 * self.slope)).sum(-1)


def _softmax_of(capped: Tensor, slope: float) -> _Softmax:
    if capped.shape[-1] == 0:
        nothing = capped.sum(-1, keepdim=True)
        return _Softmax(capped, slope, nothing, capped, nothing)
    argmax = capped.argmax(-1, keepdim=True)
    is_top, top = _one_hot(argmax, capped), capped.gather(-1, argmax)
    half_gaps = torch.where(is_top, 0, capped / 2 - top / 2)
    others = torch.where(is_top, 0, (half_gaps * (2 * slope)).exp())
    return _Softmax(capped, slope, top, half_gaps, others.sum(-1, keepdim=True).log1p())


def _real(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor


def _with_an_axis(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() else tensor.unsqueeze(0)


def _with_an_entry(table: Tensor, dim: int) -> Tensor:
    """An empty axis gets a zero, for the bad ids that `in_range` sends to entry 0."""
    return table.sum(dim, keepdim=True) if table.shape[dim] == 0 else table


def _one_hot(ids: Tensor, rows: Tensor) -> Tensor:
    return ids == torch.arange(rows.shape[-1], device=rows.device)


def _unless_skipped(counted: Tensor | None, rows: Tensor) -> Tensor:
    return rows if counted is None else torch.where(counted.unsqueeze(-1) != 0, rows, 0)


def in_range(ids: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The ids as int64, with 0 for those outside [0, size), and which ones are inside."""
    ids = ids.long()
    is_inside = (ids >= 0) & (ids < size)
    return torch.where(is_inside, ids, 0), is_inside


def _rows(
    logits: Tensor,
    counted: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    is_bad: Tensor | None = None,
) -> _Softmax:
    """A row with a bad id, NaN or +inf, or with nothing but -inf, gets NaN for every derivative."""
    x = _unless_skipped(counted, _real(logits))
    is_sound = (x < math.inf).all(-1) & (x > -math.inf).any(-1)
    is_sound = is_sound if is_bad is None else is_sound & ~is_bad
    x = x * torch.where(is_sound, 1, math.nan).to(x.dtype).unsqueeze(-1)
    if softcap is None or softcap == math.inf:
        return _softmax_of(x, logit_scale / temperature)
    capped = softcap * torch.tanh(torch.where(x.isinf(), 0, x) * (logit_scale / softcap))
    return _softmax_of(torch.where(x.isinf(), x * logit_scale, capped), 1 / temperature)


def _entropy(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs.clamp(min=_LOWEST_LOGPROB)).sum(-1)


def _reduced(
    losses: Tensor,
    shares: Tensor,
    reduction: str,
    normalizer: Tensor | None,
    normalizer_number: float | None,
    **_: object,
) -> Tensor:
    """`shares` holds what each position adds to the mean's denominator."""
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    if normalizer_number is not None:
        normalizer = torch.ones((), dtype=losses.dtype, device=losses.device) * normalizer_number
    divisor = (shares.sum() if normalizer is None else normalizer.reshape(())).to(losses)
    return (losses / torch.where(divisor == 0, math.inf, divisor)).sum()


def head_logits(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    counted: Tensor | None,
    /,
    autocast: torch.dtype | None,
    logits_dtype: torch.dtype | None,
    **_: object,
) -> Tensor:
    def cast(tensor: Tensor) -> Tensor:
        tensor = tensor if tensor.dtype == torch.float64 else tensor.to(autocast or tensor.dtype)
        return _real(tensor) if logits_dtype == torch.float32 else tensor

    with torch.autocast(hidden.device.type, enabled=False):
        hidden = cast(_unless_skipped(counted, hidden))
        return functional.linear(hidden, cast(weight), None if bias is None else cast(bias))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    dim: int | None,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    softcap: float | None,
    z_loss: float,
    **others: Any,
) -> Tensor:
    axis = min(1, input.dim() - 1) if dim is None else dim
    logits = _real(input).movedim(axis, -1)
    classes = logits.shape[-1]
    weight = torch.ones(classes, device=logits.device) if weight is None else weight
    weight = weight.to(logits.dtype)
    if target.is_floating_point():
        mass = target.movedim(axis, -1).to(logits.dtype)
        counted = torch.ones(logits.shape[:-1], dtype=torch.bool, device=logits.device)
        shares, is_bad = counted, None
    else:
        counted = target.long() != ignore_index
        is_bad = counted & ~in_range(target, classes)[1]
        is_target = _one_hot(target.long().unsqueeze(-1), logits) & counted.unsqueeze(-1)
        mass, shares = is_target.to(logits.dtype), torch.where(is_target, weight, 0)
    rows = _rows(logits, counted, logit_scale, softcap, is_bad=is_bad)
    mass = (mass * (1 - label_smoothing) + label_smoothing / max(classes, 1)) * weight
    losses = rows.cross_entropy(mass)
    if z_loss != 0:
        losses = losses + z_loss * rows.logsumexp().square()
    return _reduced(torch.where(counted, losses, 0), shares, **others)


def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, **others: Any
) -> Tensor:
    counted = others["target"].long() != others["ignore_index"]
    logits = head_logits(input, linear_weight, linear_bias, counted, **others)
    return cross_entropy(logits, dim=-1, **others)


def vocab_parallel_cross_entropy(shard: Tensor, ranks: Any, **others: Any) -> Tensor:
    return cross_entropy(ranks.whole(shard), **others)


def vocab_parallel_linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, ranks: Any, **others: Any
) -> Tensor:
    counted = others["target"].long() != others["ignore_index"]
    shard = head_logits(ranks.shared(input), linear_weight, linear_bias, counted, **others)
    return cross_entropy(ranks.whole(shard), dim=-1, **others)


def _id_lists(ids: Tensor, rows: Tensor) -> Tensor:
    return ids.long() if ids.dim() == rows.dim() else ids.long().unsqueeze(-1)


def token_logprobs(
    logits: Tensor,
    ids: Tensor,
    support: Tensor | None,
    temperature: float,
    logit_scale: float,
    softcap: float | None,
    ignore_index: int,
    entropy: bool,
    return_stats: bool,
    **_: object,
) -> tuple[Tensor, ...]:
    classes = logits.shape[-1]
    ids = _id_lists(ids, logits)
    is_scored = ids != ignore_index
    counted = is_scored.any(-1)
    listed = ids if support is None else torch.cat([ids, support.long()], -1)
    is_bad = ((listed != ignore_index) & ~in_range(listed, classes)[1]).any(-1)
    rows = _rows(logits, counted, logit_scale, softcap, temperature, is_bad)
    scoring = logprobs = rows.logprobs()
    if support is not None:
        members, is_inside = in_range(support, classes)
        is_member = is_inside & (members != ignore_index)
        copies = torch.zeros_like(logits, dtype=torch.int32).scatter_add(
            -1, members, is_member.int()
        )
        scoring = _softmax_of(
            torch.where(copies > 0, rows.capped, -math.inf), rows.slope
        ).logprobs()
    summaries = []
    if entropy or return_stats:
        summaries.append(_entropy(logprobs))
    if return_stats:
        summaries += [rows.capped.mean(-1) * rows.slope, (2 * logprobs).logsumexp(-1)]
    return (
        torch.where(is_scored, scoring.gather(-1, in_range(ids, classes)[0]), 0),
        *[torch.where(counted, summary, 0) for summary in summaries],
    )


def linear_token_logprobs(
    input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, **others: Any
) -> tuple[Tensor, ...]:
    counted = (_id_lists(others["ids"], input) != others["ignore_index"]).any(-1)
    logits = head_logits(input, linear_weight, linear_bias, counted, **others)
    return token_logprobs(logits, **others)


def divergence(
    student: Tensor,
    teacher: Tensor,
    mask: Tensor | None,
    beta: float,
    temperature: float,
    vocab_size: int | None,
    **others: Any,
) -> Tensor:
    def rows(name: str, logits: Tensor) -> _Softmax:
        scale, cap = others.get(f"{name}_logit_scale", 1.0), others.get(f"{name}_softcap")
        return _rows(logits[..., :vocab_size], mask, scale, cap, temperature)

    q = rows("student", student)
    log_q, log_p = q.logprobs(), rows("teacher", teacher.detach()).logprobs().to(q.capped.dtype)
    if beta == 0:
        losses = q.cross_entropy(log_p.exp()) - _entropy(log_p)
    elif beta == 1:
        losses = (log_q.exp() * torch.where(log_q.isinf(), 0, log_q - log_p)).sum(-1)
    else:
        log_p, log_q = log_p.clamp(min=_LOWEST_LOGPROB), log_q.clamp(min=_LOWEST_LOGPROB)
        # The second derivative of torch.logaddexp overflows where its arguments are far apart.
        log_m = torch.stack([log_p + math.log(beta), log_q + math.log1p(-beta)]).logsumexp(0)
        terms = beta * log_p.exp() * (log_p - log_m) + (1 - beta) * log_q.exp() * (log_q - log_m)
        losses = terms.sum(-1)
    counted = torch.ones_like(losses, dtype=torch.bool) if mask is None else mask != 0
    return _reduced(torch.where(counted, losses, 0), counted, **others)


def linear_divergence(student_hidden: Tensor, **others: Any) -> Tensor:
    student, teacher = (
        head_logits(
            hidden, others[f"{name}_weight"], others[f"{name}_bias"], others["mask"], **others
        )
        for name, hidden in [("student", student_hidden), ("teacher", others["teacher_hidden"])]
    )
    return divergence(student, teacher, **others)


def softmax(input: Tensor, dim: int, **_: object) -> Tensor:
    return log_softmax(input, dim).exp()


def log_softmax(input: Tensor, dim: int, **_: object) -> Tensor:
    return _rows(_with_an_axis(input).movedim(dim, -1)).logprobs().movedim(-1, dim)


def logsumexp(input: Tensor, dim: int, **_: object) -> Tensor:
    x = _with_an_axis(_real(input))
    if x.shape[dim] == 0:
        return x.sum(dim)
    # torch's gradient subtracts the rounded result, which loses digits if the logits are large.
    shift = x.detach().amax(dim, keepdim=True).nan_to_num(0, 0, 0)
    return (x - shift).logsumexp(dim, keepdim=True) + shift


def topk(input: Tensor, indices: Tensor, dim: int, **_: object) -> Tensor:
    return input.gather(dim, indices.unsqueeze(dim) if indices.dim() < input.dim() else indices)


def embedding(weight: Tensor, input: Tensor, padding_idx: int | None, **_: object) -> Tensor:
    if weight.is_complex():  # torch.embedding does not differentiate such a table.
        parts = [embedding(part, input, padding_idx) for part in (weight.real, weight.imag)]
        return torch.complex(*parts)
    ids, is_inside = in_range(input, weight.shape[0])
    table = _with_an_entry(_real(weight), 0)
    return _unless_skipped(is_inside, functional.embedding(ids, table, padding_idx))


def index_select(input: Tensor, index: Tensor, dim: int, **_: object) -> Tensor:
    table = _with_an_axis(_real(input)).movedim(dim, -1)
    ids, is_inside = in_range(index.flatten(), table.shape[-1])
    selected = _with_an_entry(table, -1).index_select(-1, ids)
    return torch.where(is_inside, selected, 0).movedim(-1, dim)


def gather(input: Tensor, index: Tensor, dim: int, **_: object) -> Tensor:
    table = _with_an_axis(_real(input))
    if index.numel() == 0:  # It may then have any shape.
        return table.flatten()[:0]
    ids, is_inside = in_range(_with_an_axis(index), table.shape[dim])
    return torch.where(is_inside, _with_an_entry(table, dim).gather(dim, ids), 0)


def index(input: Tensor, key: Tensor, **_: object) -> Tensor:
    if key.dtype == torch.bool:
        return input[key]
    ids = key.long()
    return index_select(input, torch.where(ids < 0, ids + input.shape[0], ids), 0)


def masked_select(input: Tensor, mask: Tensor, **_: object) -> Tensor:
    # vmap has no rule for the backward of torch.masked_select.
    elements, selected = torch.broadcast_tensors(_real(input), mask != 0)
    return index(elements.flatten(), selected.flatten())
