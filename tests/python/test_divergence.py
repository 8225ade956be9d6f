"""divergence and linear_divergence against PyTorch in float64."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import logitkit as lk

BETAS = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])


def definition(student, teacher, beta, temperature=1.0):
    q, p = ((x.double() / temperature).log_softmax(-1) for x in (student, teacher.detach()))

    def kl(first, second):
        return functional.kl_div(second, first, reduction="none", log_target=True).sum(-1)

    if beta in (0, 1):
        return kl(q, p) if beta else kl(p, q)
    mixture = torch.logaddexp(p + math.log(beta), q + math.log1p(-beta))
    return beta * kl(p, mixture) + (1 - beta) * kl(q, mixture)


def with_grads(loss, *inputs):
    upstream = torch.arange(1.5, loss.numel() + 1, device=loss.device).view(loss.shape)
    return [x.double() for x in (loss, *torch.autograd.grad(loss, inputs, upstream.to(loss)))]


@BETAS
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_logits_give_the_definition_and_only_the_student_a_gradient(device, beta, reduction):
    student, teacher = (3 * torch.randn(2, 5, n, device=device) for n in (1500, 1536))
    student.requires_grad_(), teacher.requires_grad_()
    mask = torch.rand(2, 5, device=device) < 0.7
    loss = lk.divergence(
        student, teacher, beta=beta, temperature=2, mask=mask, reduction=reduction, vocab_size=1400
    )
    each = definition(student[..., :1400], teacher[..., :1400], beta, 2) * mask
    expected = {"none": each, "sum": each.sum(), "mean": each.sum() / mask.sum()}[reduction]
    assert torch.autograd.grad(loss.sum(), teacher, retain_graph=True, allow_unused=True) == (None,)
    torch.testing.assert_close(
        with_grads(loss, student), with_grads(expected, student), rtol=2e-5, atol=2e-6
    )
    assert not lk.divergence(student.detach(), teacher[..., :1500]).requires_grad


def test_arrays_lists_and_half_precision():
    loss = lk.divergence(np.float32([1, 2, 3]), [3, 2, 1], beta=0.5)
    assert loss.dtype == np.float32 and loss == pytest.approx(0.247588, rel=1e-5)
    student = torch.tensor([[1.0, 2, 3]], dtype=torch.bfloat16, requires_grad=True)
    loss = lk.divergence(student, torch.tensor([[3.0, 2, 1]]), mask=[True], normalizer=2)
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(1.150421 / 2, rel=1e-5)
    assert torch.autograd.grad(loss, student)[0].dtype == torch.bfloat16


def test_errors_say_what_to_change():
    logits = torch.zeros(2, 151936)
    with pytest.raises(lk.ValueError, match=r"152064 classes.*vocab_size") as raised:
        lk.divergence(logits, torch.zeros(2, 152064))
    assert (raised.value.op, raised.value.argument) == ("divergence", "teacher")
    with pytest.raises(lk.TypeError, match="mask != 0"):
        lk.divergence(logits, logits, mask=torch.ones(2, dtype=torch.int64))
    with pytest.raises(lk.ValueError, match=r"teacher_weight has shape \(3, 5\).*transpose"):
        lk.linear_divergence(torch.ones(2, 4), torch.ones(5, 4), torch.ones(2, 3), torch.ones(3, 5))


def heads(device):
    student = [torch.randn(shape, device=device) for shape in [(2, 9, 8), (70, 8), (70,)]]
    teacher = [torch.randn(shape, device=device) for shape in [(2, 9, 12), (70, 12), (70,)]]
    return [x.requires_grad_() for x in student], [x.requires_grad_() for x in teacher]


def fused(student, teacher, **options):
    biases = {"student_bias": student[2], "teacher_bias": teacher[2]}
    return lk.linear_divergence(*student[:2], *teacher[:2], **biases, **options)


@BETAS
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_two_heads_give_the_divergence_of_their_logits(device, beta, reduction):
    student, teacher = heads(device)
    mask = torch.rand(2, 9, device=device) < 0.7
    loss, entropy = fused(
        student,
        teacher,
        student_logit_scale=0.5,
        student_softcap=3.0,
        teacher_logit_scale=0.8,
        teacher_softcap=6.0,
        beta=beta,
        temperature=0.7,
        mask=mask,
        reduction=reduction,
        workspace_bytes=8000,
        entropy=True,
    )
    logits = [
        cap * torch.tanh(scale / cap * functional.linear(*[x.double() for x in head]))
        for head, scale, cap in [(student, 0.5, 3), (teacher, 0.8, 6)]
    ]
    each = definition(*logits, beta, 0.7) * mask
    expected = each if reduction == "none" else each.sum() / mask.sum()
    torch.testing.assert_close(
        with_grads(loss, *student), with_grads(expected, *student), rtol=2e-5, atol=1e-4
    )
    expected_entropy = torch.distributions.Categorical(logits=logits[0] / 0.7).entropy() * mask
    torch.testing.assert_close(entropy, expected_entropy.detach().float())
    assert not entropy.requires_grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_both_heads(device, dtype):
    student, teacher = heads(device)
    with torch.autocast(device, dtype):
        loss = fused(student, teacher, logits_dtype=torch.float32)
    logits = [functional.linear(*[x.to(dtype).double() for x in h]) for h in (student, teacher)]
    expected = definition(*logits, 0).mean()
    assert loss.dtype == torch.float32 and loss.item() == pytest.approx(expected.item(), rel=2e-5)
    torch.testing.assert_close(
        with_grads(loss, *student), with_grads(expected, *student), rtol=2e-2, atol=4e-3
    )


def test_both_compile_into_one_graph(device):
    student, teacher = heads(device)

    def step(student, teacher):
        logits = [functional.linear(*head) for head in (student, teacher)]
        return lk.divergence(*logits, beta=0.5) + fused(student, teacher, beta=1.0)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(
        with_grads(compiled(student, teacher), *student),
        with_grads(step(student, teacher), *student),
    )
