"""token_logprobs against PyTorch in float64, and its place in torch."""

import ctypes
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import logitkit as lk
from strategies import FLOATS, ID_TYPES, restrided, seeded


def unfused(logits, ids, temperature=1.0, logit_scale=1.0, softcap=None):
    logits = logits * logit_scale
    if softcap is not None:
        logits = softcap * torch.tanh(logits / softcap)
    logs = (logits / temperature).log_softmax(-1)
    counted = ids != -100
    logprobs = logs.gather(-1, (ids * counted).unsqueeze(-1)).squeeze(-1)
    return logprobs * counted, -(logs.exp() * logs).sum(-1) * counted


OPTIONS = st.fixed_dictionaries(
    {
        "temperature": st.sampled_from([1.0, 0.7, 2.0]),
        "logit_scale": st.sampled_from([1.0, 0.25]),
        "softcap": st.sampled_from([None, 5.0]),
    }
)


@seeded(120)
@given(data=st.data(), options=OPTIONS, dtype=st.sampled_from(FLOATS), entropy=st.booleans())
def test_agrees_with_pytorch(device, data, options, dtype, entropy):
    torch.manual_seed(data.draw(st.integers(0, 2**32)))
    classes = data.draw(st.integers(1, 70) | st.sampled_from([1031, 33001]))
    shape = data.draw(st.lists(st.integers(1, 3), max_size=3))
    logits = (3 * torch.randn(*shape, classes, device=device)).to(dtype)
    logits = data.draw(restrided(logits)).requires_grad_()
    ids = torch.randint(min(classes, 127), shape, device=device)
    id_type = data.draw(st.sampled_from(ID_TYPES))
    if id_type.is_signed:
        ids[torch.rand(shape, device=device) < 0.2] = -100
    results = lk.token_logprobs(logits, ids.to(id_type), entropy=entropy, **options)
    results = results if entropy else (results,)
    wide = logits.detach().double().requires_grad_()
    expected = unfused(wide, ids, **options)[: len(results)]
    relative = 1e-11 if dtype == torch.float64 else 1e-5
    for result, value in zip(results, expected, strict=True):
        assert result.dtype == (dtype if dtype == torch.float64 else torch.float32)
        torch.testing.assert_close(result.double(), value, rtol=relative, atol=1e-12)
    upstream = [torch.randn_like(result) for result in results]
    torch.autograd.backward(results, upstream)
    torch.autograd.backward(expected, [x.double() for x in upstream])
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(logits.grad.double(), wide.grad, rtol=eps, atol=relative)


@seeded(10)
@given(options=OPTIONS)
def test_the_oracle_agrees_with_pytorch(oracle, options):
    logits = (3 * torch.randn(4, 9, dtype=torch.float64)).requires_grad_()
    ids, upstream = torch.tensor([0, 8, -100, 3]), torch.randn(2, 4, dtype=torch.float64)
    results = [torch.empty_like(x) for x in (*upstream, logits)]
    pointers = [x.data_ptr() for x in (logits, ids, *upstream)]
    factors = [options["temperature"], options["logit_scale"], options["softcap"] or 0.0]
    words = [4, 9, *pointers, -100, *np.array(factors).view(np.int64)]
    call = np.array(words + [x.data_ptr() for x in results], np.int64)
    oracle.oracle_token_logprobs(ctypes.c_void_p(call.ctypes.data))
    expected = unfused(logits, ids, **options)
    torch.autograd.backward(expected, list(upstream))
    torch.testing.assert_close(results, [*expected, logits.grad], rtol=1e-11, atol=1e-13)


def test_the_entropy_alone_has_a_gradient(device):
    logits = torch.tensor([1, 0, -math.inf], device=device, requires_grad=True)
    _, entropy = lk.token_logprobs(logits, 0, entropy=True)
    entropy.backward()
    assert entropy.item() == pytest.approx(0.582203, rel=1e-5)
    assert logits.grad.tolist() == pytest.approx([-0.196612, 0.196612, 0], rel=1e-5)


def test_numpy_arrays_and_lists():
    logprobs, entropy = lk.token_logprobs(np.zeros((2, 4), np.float16), [3, -100], entropy=True)
    assert logprobs.dtype == entropy.dtype == np.float32
    np.testing.assert_allclose([logprobs, entropy], [[-math.log(4), 0], [math.log(4), 0]], 1e-6)


def test_errors_name_the_argument(device):
    logits = torch.zeros(2, 3, 4, device=device)
    with pytest.raises(lk.IndexError, match=r"ids\[1, 2\] is 4") as caught:
        lk.token_logprobs(logits, [[0, 0, 0], [0, 0, 4]])
    assert (caught.value.op, caught.value.argument) == ("token_logprobs", "ids")
    with pytest.raises(lk.ValueError, match="temperature is 0, but must be above 0"):
        lk.token_logprobs(logits[0, 0], 0, temperature=0)
    with pytest.raises(lk.TypeError, match="logits is int64"):
        lk.token_logprobs(logits[0, 0].long(), 0)


@pytest.mark.parametrize("entropy", [False, True])
def test_compiles_whole(device, entropy):
    logits = torch.randn(3, 40, device=device, requires_grad=True)
    ids = torch.tensor([1, -100, 39], device=device)

    def objective(x):
        results = lk.token_logprobs(x, ids, temperature=0.5, entropy=entropy)
        return (results[0] + 0.1 * results[1] if entropy else results).mul_(2).sum()

    compiled = torch.compile(objective, fullgraph=True, backend="aot_eager")
    (eager,) = torch.autograd.grad(objective(logits), logits)
    torch.testing.assert_close(torch.autograd.grad(compiled(logits), logits)[0], eager)


def lists_by_pytorch(logits, ids, support):
    logs = scoring = logits.log_softmax(-1)
    if support is not None:
        allowed = (support.unsqueeze(-1) == torch.arange(logits.shape[-1]).to(ids)).any(-2)
        scoring = logits.masked_fill(~allowed, -torch.inf).log_softmax(-1)
    return (
        scoring.gather(-1, ids.clamp(min=0)).masked_fill(ids < 0, 0),
        -(logs.exp() * logs).sum(-1),
        logits.mean(-1),
        (2 * logs).logsumexp(-1),
        ids == logits.argmax(-1, keepdim=True),
    )


@pytest.mark.parametrize("way", ["logits", "head", "compiled"])
@pytest.mark.parametrize("has_support", [False, True])
def test_lists_of_ids_and_their_statistics_are_pytorchs(device, way, has_support):
    hidden = torch.randn(2, 5, 8, device=device, dtype=torch.float64, requires_grad=True)
    head = torch.randn(40, 8, device=device, dtype=torch.float64, requires_grad=True)
    ids = torch.randint(40, (2, 5, 6), device=device)
    ids[..., 1], ids[0, :, 2] = (hidden @ head.T).argmax(-1), -100
    support = torch.cat([ids[..., :4], ids[..., :2] // 2], -1) if has_support else None
    options = {"temperature": 0.7, "softcap": 9.0, "support": support, "return_stats": True}

    def ours():
        if way == "logits":
            return lk.token_logprobs(hidden @ head.T, ids, **options)
        return lk.linear_token_logprobs(hidden, head, ids, **options)

    call = torch.compile(ours, fullgraph=True, backend="aot_eager") if way == "compiled" else ours
    logprobs, stats = call()
    results = logprobs, *stats
    expected = lists_by_pytorch(9 * torch.tanh(hidden @ head.T / 9) / 0.7, ids, support)
    torch.testing.assert_close(results, expected)
    upstreams = [torch.randn_like(result) for result in results[:4]]
    torch.testing.assert_close(
        torch.autograd.grad(results[:4], (hidden, head), upstreams),
        torch.autograd.grad(expected[:4], (hidden, head), upstreams),
    )


def test_the_statistics_already_hold_the_entropy():
    with pytest.raises(lk.ValueError, match="entropy is set together with return_stats"):
        lk.token_logprobs(torch.zeros(2), 0, entropy=True, return_stats=True)
