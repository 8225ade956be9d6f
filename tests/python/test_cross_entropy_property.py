"""Random calls against PyTorch in float64, and the C++ tests' oracle against the same."""

import ctypes
import math
from dataclasses import dataclass

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import logitkit as lk
from strategies import FLOATS, ID_TYPES, restrided, seeded

SMALLEST_NORMAL = torch.finfo(torch.float32).tiny


@dataclass
class Call:
    logits: torch.Tensor
    target: torch.Tensor
    weight: torch.Tensor | None
    upstream: torch.Tensor
    options: dict


@st.composite
def calls(draw, device="cpu", flat=False):
    torch.manual_seed(draw(st.integers(0, 2**32)))
    classes = draw(st.integers(1, 70) | st.sampled_from([2, 127, 1031, 4099, 33001]))
    most = 3 if classes > 2000 else 9
    positions = draw(st.lists(st.integers(1, most), min_size=int(flat), max_size=1 if flat else 3))
    dim = 1 if flat else draw(st.integers(0, len(positions)))
    shape = (*positions[:dim], classes, *positions[dim:])
    dtype = torch.float64 if flat else draw(st.sampled_from(FLOATS))
    spread = draw(st.sampled_from([0.1, 1, 3]))
    logits = (spread * torch.randn(shape) + draw(st.sampled_from([0, 0, -40, 900]))).to(dtype)
    options = {
        "dim": dim - len(shape) * draw(st.booleans()),
        "reduction": "none" if flat else draw(st.sampled_from(["none", "mean", "sum"])),
        "label_smoothing": draw(st.sampled_from([0.0, 0.0, 0.1, 1.0])),
        "logit_scale": draw(st.sampled_from([1.0, 1.0, 0.3, 1.25])),
        "softcap": draw(st.sampled_from([None, None, 2.0, 30.0])),
        "z_loss": draw(st.sampled_from([0.0, 0.0, 1e-4])),
    }
    if options["reduction"] == "mean":
        options["normalizer"] = draw(st.sampled_from([None, None, 5]))
    if draw(st.integers(0, 3)) == 0:
        target = torch.rand(shape).div(classes).to(dtype)
    else:
        id_type = draw(st.sampled_from(ID_TYPES if classes < 128 and not flat else [torch.int64]))
        options["ignore_index"] = -100 if id_type.is_signed else classes
        target = torch.randint(classes, positions)
        ignored = torch.rand(positions) < 0.3
        ignored.view(-1)[0] = False
        target = target.masked_fill(ignored, options["ignore_index"]).to(id_type)
    weight = (torch.rand(classes) + 0.1).to(device, dtype) if draw(st.booleans()) else None
    upstream = torch.randn(positions if options["reduction"] == "none" else ()).to(device, dtype)
    logits, target = logits.to(device), target.to(device)
    if not flat:
        logits, target = draw(restrided(logits)), draw(restrided(target))
    return Call(logits, target, weight, upstream, options)


def pytorch_results(call):
    """The loss, its gradients, and the size of the terms that the logits' gradient subtracts."""
    options = call.options
    soft = call.target.is_floating_point()
    leaf = call.logits.detach().cpu().double().requires_grad_()
    target = call.target.detach().cpu()
    target = target.double().requires_grad_() if soft else target.long()
    weight = None if call.weight is None else call.weight.cpu().double()

    logits = leaf * options["logit_scale"]
    if cap := options["softcap"]:
        logits = cap * torch.tanh(logits / cap)
    rows = logits.movedim(options["dim"], -1)
    shape = rows.shape[:-1]
    rows = rows.reshape(-1, rows.shape[-1])
    labels = target.movedim(options["dim"], -1).reshape(rows.shape) if soft else target.reshape(-1)
    ignore_index = options.get("ignore_index", -100)
    counted = torch.ones(len(rows), dtype=torch.bool) if soft else labels != ignore_index
    losses = functional.cross_entropy(
        rows,
        labels,
        weight,
        ignore_index=ignore_index,
        reduction="none",
        label_smoothing=options["label_smoothing"],
    )
    loss = (losses + options["z_loss"] * rows.logsumexp(1) ** 2 * counted).reshape(shape)
    if options["reduction"] != "none":
        loss = loss.sum()
    if options["reduction"] == "mean":
        total = counted.sum() if soft or weight is None else weight[labels[counted]].sum()
        loss = loss / (options["normalizer"] or total)

    upstream = call.upstream.cpu().double()
    wanted = [losses, leaf, *([target] if soft else [])]
    scale, *grads = torch.autograd.grad(loss, wanted, upstream)
    rows = rows.detach()
    given = labels.detach() if soft else functional.one_hot(labels * counted, rows.shape[1])
    smoothing = options["label_smoothing"]
    mass = ((1 - smoothing) * given.double() + smoothing / rows.shape[1]) * (
        1 if weight is None else weight
    )
    pull = mass.sum(1) + 2 * options["z_loss"] * rows.logsumexp(1).abs()
    terms = (rows.softmax(1) * pull[:, None] + mass) * (scale * counted).abs()[:, None]
    terms = terms.reshape(*shape, -1).movedim(-1, options["dim"]) * options["logit_scale"]
    return loss.detach(), grads, terms


def assert_within(actual, exact, terms, relative, ulps, floor):
    finfo = torch.finfo(actual.dtype)
    ulp = finfo.eps * exact.abs().clamp_min(finfo.tiny).log2().floor().exp2()
    excess = (actual.cpu().double() - exact).abs() - (ulps * ulp + relative * terms.abs() + floor)
    overflows = exact.to(actual.dtype).isinf() & actual.cpu().isinf()
    assert ((excess <= 0) | overflows).all(), f"off by {excess.max()} more than allowed"


@seeded(300)
@given(data=st.data())
def test_losses_and_gradients_agree_with_pytorch_in_float64(device, data):
    call = data.draw(calls(device))
    exact_loss, exact_grads, terms = pytorch_results(call)
    wide = call.logits.dtype == torch.float64
    relative = 1e-11 if wide else 1e-4 if call.options["softcap"] else 1e-5

    before = call.logits.clone()
    leaves = [tensor.requires_grad_() for tensor in (call.logits, call.target)[: len(exact_grads)]]
    loss = lk.cross_entropy(call.logits, call.target, call.weight, **call.options)
    grads = torch.autograd.grad(loss, leaves, call.upstream)
    fused_loss, fused_grad = lk.cross_entropy_with_grad(
        call.logits, call.target, call.weight, upstream=call.upstream, **call.options
    )

    assert loss.dtype == call.logits.dtype
    assert torch.equal(call.logits, before)
    assert torch.equal(fused_loss, loss)
    assert_within(loss.detach(), exact_loss, exact_loss, relative, 0.5, 1e-12)
    for grad in grads[0], fused_grad:
        assert_within(grad, exact_grads[0], terms, relative, 1, SMALLEST_NORMAL)
    if len(grads) > 1:
        assert_within(grads[1], exact_grads[1], exact_grads[1], relative, 1, 1e-12)


class OracleCall(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("positions", "classes")),
        *((name, ctypes.c_void_p) for name in ("logits", "ids", "soft", "weights", "upstream")),
        ("ignore_index", ctypes.c_int64),
        *((name, ctypes.c_double) for name in ("smoothing", "logit_scale", "softcap", "z_loss")),
        *((name, ctypes.c_void_p) for name in ("losses", "grad", "grad_terms", "target_grad")),
    )


@seeded(60)
@given(call=calls(flat=True))
def test_the_oracle_of_the_cpp_tests_agrees_with_pytorch(oracle, call):
    exact_loss, exact_grads, terms = pytorch_results(call)
    soft = call.target.is_floating_point()
    options = call.options
    losses = torch.full_like(exact_loss, math.nan)
    grad, grad_terms, target_grad = (torch.full_like(call.logits, math.nan) for _ in range(3))
    inputs = call.logits, None if soft else call.target, call.target, call.weight, call.upstream
    arguments = OracleCall(
        *call.logits.shape,
        *(None if tensor is None else tensor.data_ptr() for tensor in inputs),
        options.get("ignore_index", -100),
        options["label_smoothing"],
        options["logit_scale"],
        options["softcap"] or 0,
        options["z_loss"],
        *(tensor.data_ptr() for tensor in (losses, grad, grad_terms, target_grad)),
    )
    oracle.oracle_cross_entropy(ctypes.byref(arguments))
    np.testing.assert_allclose(losses, exact_loss, rtol=1e-11, atol=1e-12)
    assert_within(grad, exact_grads[0], terms, 1e-11, 1, 0)
    assert (grad_terms <= terms * (1 + 1e-9)).all()
    if soft:
        np.testing.assert_allclose(target_grad, exact_grads[1], rtol=1e-11, atol=1e-12)
