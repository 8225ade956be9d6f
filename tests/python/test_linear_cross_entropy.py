"""The fused head against unfused PyTorch in float64, and its place in torch."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

import logitkit as lk
from logitkit import _head
from logitkit._torch import head as torch_head
from strategies import FLOATS, restrided, seeded
from test_token_logprobs import OPTIONS as LOGPROBS_OPTIONS
from test_token_logprobs import unfused as unfused_logprobs


def unfused(logits, target, weight, reduction, label_smoothing, logit_scale, softcap, z_loss):
    logits = logits * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    counted = target != -100
    losses = functional.cross_entropy(
        logits.reshape(target.numel(), -1),
        target.flatten(),
        weight,
        reduction="none",
        label_smoothing=label_smoothing,
    )
    losses = losses.view(target.shape) + z_loss * logits.logsumexp(-1) ** 2 * counted
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    return losses.sum() / (counted.sum() if weight is None else weight[target[counted]].sum())


@st.composite
def heads(draw, device):
    """Small multiples of a quarter, so that the logits are exact in every dtype."""
    torch.manual_seed(draw(st.integers(0, 2**32)))
    shape = draw(st.lists(st.integers(1, 6), max_size=3))
    classes, hidden = draw(st.sampled_from([1, 7, 50, 1100])), draw(st.sampled_from([1, 4, 21]))
    dtype = draw(st.sampled_from(FLOATS))

    def quarters(*size):
        values = (torch.randint(-3, 4, size, device=device) / 4).to(dtype)
        return draw(restrided(values)).requires_grad_(draw(st.integers(0, 3)) < 3)

    tensors = [quarters(*shape, hidden), quarters(classes, hidden)]
    tensors += [quarters(classes)] if draw(st.booleans()) else []
    target = torch.randint(classes, shape, device=device)
    target.view(-1)[1::3] = -100
    keywords = {
        "linear_bias": tensors[2] if len(tensors) > 2 else None,
        "workspace_bytes": draw(st.sampled_from([None, 100_000, 20_000])),
        "logits_dtype": torch.float32 if dtype.itemsize == 2 and draw(st.booleans()) else None,
    }
    return tensors, target, keywords


def check(tensors, results, reference):
    """`reference` takes the float64 logits."""
    dtype = tensors[0].dtype
    wide = [x.detach().double() for x in tensors]
    logits = functional.linear(*wide).requires_grad_()
    expected = reference(logits)[: len(results)]
    relative = 1e-10 if dtype == torch.float64 else 1e-5
    torch.testing.assert_close(results, expected, rtol=relative, atol=1e-12, check_dtype=False)
    if not any(x.requires_grad for x in tensors):
        return
    upstream = [torch.randn_like(result) for result in results]
    torch.autograd.backward(results, upstream)
    torch.autograd.backward(expected, [x.double() for x in upstream])
    # Each term may be rounded to the head's dtype, and so may a chunk's sum and the whole.
    floor = 1e-12 if dtype == torch.float64 else 2e-6
    errors = (3 * torch.finfo(dtype).eps + relative) * logits.grad.abs() + floor
    grads = torch.autograd.functional.vjp(functional.linear, tuple(wide), logits.grad)[1]
    sizes = tuple(x.abs() for x in wide)
    bounds = torch.autograd.functional.vjp(functional.linear, sizes, errors)[1]
    for x, grad, bound in zip(tensors, grads, bounds, strict=True):
        assert (x.grad is not None) == x.requires_grad
        assert x.grad is None or ((x.grad - grad).abs() <= bound).all()


LOSS_OPTIONS = st.fixed_dictionaries(
    {
        "reduction": st.sampled_from(["mean", "sum", "none"]),
        "label_smoothing": st.sampled_from([0.0, 0.1]),
        "logit_scale": st.sampled_from([1.0, 0.5]),
        "softcap": st.sampled_from([None, 4.0]),
        "z_loss": st.sampled_from([0.0, 1e-3]),
    }
)


@seeded(150)
@given(data=st.data(), options=LOSS_OPTIONS, weighted=st.booleans())
def test_the_loss_agrees_with_pytorch(device, data, options, weighted):
    tensors, target, keywords = data.draw(heads(device))
    weight = 0.5 + torch.rand(len(tensors[1]), device=device).double() if weighted else None
    loss = lk.linear_cross_entropy(
        *tensors[:2], target, weight=weight, out_dtype=torch.float64, **keywords, **options
    )
    check(tensors, [loss], lambda logits: [unfused(logits, target, weight, **options)])


@seeded(80)
@given(data=st.data(), options=LOGPROBS_OPTIONS, entropy=st.booleans())
def test_logprobs_agree_with_pytorch(device, data, options, entropy):
    tensors, ids, keywords = data.draw(heads(device))
    results = lk.linear_token_logprobs(*tensors[:2], ids, entropy=entropy, **keywords, **options)
    results = list(results) if entropy else [results]
    check(tensors, results, lambda logits: list(unfused_logprobs(logits, ids, **options)))


@pytest.fixture
def batch(device):
    input = torch.randn(2, 6, 8, device=device, requires_grad=True)
    weight = torch.randn(50, 8, device=device, requires_grad=True)
    target = torch.randint(50, (2, 6), device=device)
    target[0, :3] = -100
    return input, weight, target


def reference_grads(input, weight, target):
    loss = functional.cross_entropy(functional.linear(input, weight).transpose(1, 2), target)
    return torch.autograd.grad(loss, (input, weight))


def test_an_upstream_for_each_token(device):
    weight = torch.zeros(2, 1, device=device, requires_grad=True)
    input = torch.tensor([[1.0], [2.0]], device=device)
    losses = lk.linear_cross_entropy(input, weight, [0, 1], reduction="none")
    losses.backward(torch.tensor([0.0, 3.0], device=device))
    assert weight.grad.tolist() == [[3], [-3]]


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_gradients_are_summed_in_float32(device, native, monkeypatch):
    matmul = _head.Matmul(torch_head._multiply, True, native, native and device == "cuda")
    monkeypatch.setattr(torch_head, "matmul_for", lambda *_: matmul)
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, device=device, requires_grad=True)
    input = torch.ones(1000, 1, dtype=torch.bfloat16, device=device)
    lk.linear_cross_entropy(
        input, weight, [0] * 1000, reduction="sum", workspace_bytes=1
    ).backward()
    assert weight.grad.tolist() == [[-500], [500]]


@pytest.mark.parametrize("logits_dtype", [None, torch.float32])
@pytest.mark.parametrize("call", [lk.linear_cross_entropy, lk.linear_token_logprobs])
def test_a_single_chunk_writes_the_weights_gradient_without_a_float32_sum(
    device, monkeypatch, call, logits_dtype
):
    weight = torch.zeros(1000, 24, dtype=torch.bfloat16, device=device, requires_grad=True)
    written = []

    def multiply(a, b, out, accumulate):
        out.copy_(a.float() @ b.float() + (out if accumulate else 0))
        if out.shape == weight.shape:
            written.append(out.dtype)

    monkeypatch.setattr(torch_head, "matmul_for", lambda *_: _head.Matmul(multiply, *[True] * 3))
    sums_in_one_chunk = 0
    for tokens in range(1, 500, 16):
        written.clear()
        input = torch.ones(tokens, 24, dtype=torch.bfloat16, device=device)
        result = call(input, weight, [0] * tokens, logits_dtype=logits_dtype, workspace_bytes=2**20)
        result.sum().backward()
        assert written == [torch.bfloat16] or set(written) == {torch.float32}
        assert tokens > 100 or written == [torch.bfloat16]
        sums_in_one_chunk += written == [torch.float32]
    # The package's estimate of a chunk's size errs on the safe side, by at most 32 tokens.
    assert len(written) > 1 and sums_in_one_chunk <= 2


@pytest.mark.parametrize("dynamic", [None, False, True])
def test_a_half_precision_gradient_is_scaled_by_the_unrounded_upstream(device, dynamic):
    def objective(input, weight, target):
        loss = lk.linear_cross_entropy(
            input, weight, target, reduction="sum", out_dtype=torch.float32
        )
        return loss * 1.003  # In bfloat16 this factor is 1.

    if dynamic is not None:
        objective = torch.compile(objective, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, device=device, requires_grad=True)
    input = torch.ones(250, 1, dtype=torch.bfloat16, device=device)
    objective(input, weight, torch.zeros(250, dtype=torch.int64, device=device)).backward()
    assert weight.grad.tolist() == [[-125.5], [125.5]]


def test_an_ignored_tokens_nan_reaches_no_gradient(batch):
    input, weight, _ = batch
    expected = reference_grads(*batch)
    input.data[0, 0] = math.nan
    loss = lk.linear_cross_entropy(*batch)
    torch.testing.assert_close(torch.autograd.grad(loss, (input, weight)), expected)


@pytest.mark.parametrize(("frozen", "matmuls"), [(False, 3), (True, 2)])
def test_only_counted_tokens_and_wanted_gradients_are_multiplied(
    batch, monkeypatch, frozen, matmuls
):
    sizes = []

    def multiply(a, b, out, accumulate):
        sizes.append(out.numel() * len(b))
        torch_head._multiply(a, b, out, accumulate)

    monkeypatch.setattr(torch_head, "matmul_for", lambda *_: _head.Matmul(multiply, *[True] * 3))
    batch[1].requires_grad_(not frozen)
    lk.linear_cross_entropy(*batch).backward()
    assert sizes == [9 * 8 * 50] * matmuls
    with torch.no_grad():
        lk.linear_cross_entropy(*batch)
    assert len(sizes) == matmuls + 1


def test_a_failing_product_leaves_the_next_call_working(batch, monkeypatch):
    def multiply(*_):
        raise MemoryError

    with monkeypatch.context() as patched, pytest.raises(MemoryError):
        patched.setattr(torch_head, "matmul_for", lambda *_: _head.Matmul(multiply, *[True] * 3))
        lk.linear_cross_entropy(*batch)
    assert lk.linear_cross_entropy(*batch).isfinite()


def test_backward_runs_twice_after_a_change_in_place(batch):
    loss = lk.linear_cross_entropy(*batch)
    loss *= 3
    loss.backward(retain_graph=True)
    loss.backward()
    expected = [6 * grad for grad in reference_grads(*batch)]
    torch.testing.assert_close([batch[0].grad, batch[1].grad], expected)


def test_a_weight_may_begin_at_any_byte():
    input, weight = torch.randn(3, 8), torch.randn(50, 8)
    mapped = torch.frombuffer(bytearray(1 + weight.nbytes), dtype=torch.float32, offset=1)
    mapped.numpy()[:] = weight.flatten().numpy()
    assert mapped.data_ptr() % 4
    losses = [lk.linear_cross_entropy(input, w, [0, 1, 49]) for w in (mapped.view(50, 8), weight)]
    assert torch.equal(*losses)


def test_float16_waits_for_the_loss_scale(device):
    input = torch.ones(8192, 1, dtype=torch.float16, device=device)
    weight = torch.zeros(4096, 1, dtype=torch.float16, device=device, requires_grad=True)
    loss = lk.linear_cross_entropy(input, weight, [0] * 8192, out_dtype=torch.float32)
    (loss * 4096).backward()
    assert weight.grad[1:].unique().tolist() == [1]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autocast_casts_the_operands_in_backward_too(batch, device, reduction):
    input, weight, target = batch
    with torch.autocast(device, torch.bfloat16):
        loss = lk.linear_cross_entropy(input, weight, target, reduction=reduction)
    halves = [x.detach().bfloat16().requires_grad_() for x in (input, weight)]
    expected = lk.linear_cross_entropy(
        *halves, target, reduction=reduction, out_dtype=torch.float32
    )
    assert loss.dtype == torch.float32 and torch.equal(loss, expected)
    torch.autograd.backward([loss.sum(), expected.sum()])
    for x, half in zip((input, weight), halves, strict=True):
        assert x.grad.dtype == torch.float32 and torch.equal(x.grad.bfloat16(), half.grad)


def test_logits_dtype_keeps_the_logits_unrounded(device):
    input = torch.tensor([[16, 0.03125]], dtype=torch.bfloat16, device=device)
    weight = torch.tensor([[1, 1], [1, 0]], dtype=torch.bfloat16, device=device)
    wide = lk.linear_cross_entropy(input, weight, [0], logits_dtype=torch.float32)
    assert wide.item() == pytest.approx(math.log1p(math.exp(-0.03125)))
    assert lk.linear_token_logprobs(input, weight, [0]).item() == pytest.approx(-math.log(2))


def test_statistics_and_a_normalizer(batch, device):
    input, weight, target = batch
    logits = functional.linear(input, weight).detach()
    target[1, :4] = logits[1, :4].argmax(-1)
    normalizer = torch.tensor(18, device=device)
    loss, stats = lk.linear_cross_entropy(*batch, return_stats=True, normalizer=normalizer)
    torch.testing.assert_close(2 * loss, lk.cross_entropy(logits, target, dim=-1))
    assert stats.counted == 9 and stats.correct == (logits.argmax(-1) == target).sum()
    torch.testing.assert_close(stats.entropy, unfused_logprobs(logits, target)[1].sum())
    assert not stats.entropy.requires_grad


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_graph_compiles_and_still_checks_ids(batch, dynamic):
    def objective(input, weight, target):
        mean, stats = lk.linear_cross_entropy(input, weight, target, return_stats=True)
        each = lk.linear_cross_entropy(input, weight, target, reduction="none")
        logprobs, entropy = lk.linear_token_logprobs(input, weight, target, entropy=True)
        return mean * stats.counted + (each * entropy + logprobs).sum()

    compiled = torch.compile(objective, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    expected = torch.autograd.grad(objective(*batch), batch[:2])
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(compiled(*batch), batch[:2]), expected)
    batch[2][1, 4] = 50
    with pytest.raises(IndexError, match=r"target\[1, 4\] is 50"):
        compiled(*batch)


def test_a_deferred_bad_label_is_reported_once(batch):
    batch[2][1, 4] = 50
    with lk.deferred_checks():
        losses = lk.linear_cross_entropy(*batch, reduction="none")
    assert losses.isnan().nonzero().tolist() == [[1, 4]]
    with pytest.raises(lk.IndexError, match=r"linear_cross_entropy: target\[1, 4\]"):
        lk.check()
    losses.sum().backward()
    lk.check()


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16, ml_dtypes.bfloat16])
def test_numpy_arrays(dtype):
    random = np.random.default_rng(0)
    input, weight, bias = (
        (random.integers(-3, 4, shape) / 4).astype(dtype) for shape in [(5, 6), (2500, 6), 2500]
    )
    logits = input.astype(np.float64) @ weight.astype(np.float64).T + bias.astype(np.float64)
    target = [0, 2499, -100, 7, 7]
    loss, stats = lk.linear_cross_entropy(
        input, weight, target, linear_bias=bias, return_stats=True
    )
    assert loss.dtype == dtype and stats.counted == 4
    expected = lk.cross_entropy(logits, target)
    assert float(loss) == pytest.approx(expected, rel=4 * float(ml_dtypes.finfo(dtype).eps))
    logprobs = lk.linear_token_logprobs(input, weight, target, linear_bias=bias)
    np.testing.assert_allclose(logprobs, lk.token_logprobs(logits, target), 1e-5)


@pytest.mark.skipif(
    not hasattr(torch.nn, "LinearCrossEntropyLoss"), reason="this torch has no such module"
)
def test_the_module_loads_torchs_and_matches_it(device):
    options = {"bias": True, "label_smoothing": 0.1, "device": device}
    theirs = torch.nn.LinearCrossEntropyLoss(8, 50, weight=torch.rand(50).to(device), **options)
    ours = lk.nn.LinearCrossEntropyLoss(8, 50, weight=torch.ones(50, device=device), **options)
    ours.load_state_dict(theirs.state_dict())
    input, target = torch.randn(5, 8, device=device), torch.tensor([0, 49, 3, 3, 7], device=device)
    losses = ours(input, target), theirs(input, target)
    torch.testing.assert_close(*losses)
    torch.autograd.backward(losses)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (ours, theirs)))
