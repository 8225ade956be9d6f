"""argmax, topk, softmax and their kin beside PyTorch."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import logitkit as lk

NAN, INF = math.nan, math.inf
X = [[1, NAN, 2, 0.5], [NAN, 0, 5, 0.5]]

# Each takes the module, the input and the axis.
DIFFERENTIABLE = {
    "max": lambda module, x, dim: module.max(x, dim)[0],
    "min": lambda module, x, dim: module.min(x, dim, keepdim=True)[0],
    "topk": lambda module, x, dim: module.topk(x, 3, dim)[0],
    "softmax": lambda module, x, dim: module.softmax(x, dim),
    "log_softmax": lambda module, x, dim: module.log_softmax(x, dim),
    "logsumexp": lambda module, x, dim: module.logsumexp(x, dim),
    "logsumexp, kept": lambda module, x, dim: module.logsumexp(x, dim, keepdim=True),
}
each_differentiable = pytest.mark.parametrize("run", DIFFERENTIABLE.values(), ids=DIFFERENTIABLE)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_arrays_give_arrays_and_the_first_nan_wins(dtype):
    x = np.array(X, dtype)
    assert lk.argmax(x, -1).tolist() == lk.argmin(x, -1).tolist() == [1, 0]
    assert lk.count_nan(x, -1).tolist() == [1, 1]
    assert lk.count_nan(x).shape == ()
    values, indices = lk.max(x, -1)
    assert (values.dtype, indices.dtype) == (x.dtype, np.int64)
    assert np.isnan(values).all()
    assert lk.topk(x, 2).indices.tolist() == [[1, 2], [0, 2]]
    assert lk.softmax(x).dtype == lk.logsumexp(x).dtype == x.dtype


@pytest.mark.parametrize("keepdim", [False, True])
@pytest.mark.parametrize("dim", [None, 0, 1, -1])
def test_indices_match_pytorch(device, dim, keepdim):
    x = torch.randn(40, 5, 70, device=device, requires_grad=True).transpose(0, 2)[1:]
    for name in "argmax", "argmin":
        assert torch.equal(
            getattr(lk, name)(x, dim, keepdim), getattr(torch, name)(x, dim, keepdim)
        )


@each_differentiable
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_values_and_gradients_match_pytorch(device, run, dim):
    x = torch.randn(6, 70, 40, dtype=torch.float64, device=device, requires_grad=True)
    ours, theirs = run(lk, x, dim), run(torch, x, dim)
    torch.testing.assert_close(ours, theirs)
    upstream = torch.randn_like(theirs)
    for seed in upstream, upstream.flatten()[0].expand_as(upstream):
        actual, expected = (
            torch.autograd.grad(y, x, seed, retain_graph=True) for y in (ours, theirs)
        )
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "logsumexp"])
def test_infinities_and_nan_follow_pytorch(device, name):
    rows = [[0, -INF, 1], [-INF] * 3, [0, INF, 1], [NAN, INF, 0]]
    x = torch.tensor(rows, device=device, requires_grad=True)
    ours, theirs = getattr(lk, name)(x, -1), getattr(torch, name)(x, -1)
    torch.testing.assert_close(ours, theirs, equal_nan=True)
    actual, expected = (torch.autograd.grad(y.sum(), x) for y in (ours, theirs))
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_one_number_counts_as_a_row(device):
    x = torch.tensor(2.0, device=device, requires_grad=True)
    assert lk.argmax(x, 0).item() == lk.argmax(x).item() == 0
    y = lk.max(x, 0).values + lk.topk(x, 1).values + lk.logsumexp(x) + lk.softmax(x)
    y.backward()
    assert (y.item(), x.grad.item()) == (7, 3)


@each_differentiable
def test_results_may_change_in_place(device, run):
    x = torch.randn(4, 5, device=device, requires_grad=True)
    (actual,) = torch.autograd.grad(run(lk, x, 1).mul_(3).square().sum(), x)
    (expected,) = torch.autograd.grad((3 * run(torch, x, 1)).square().sum(), x)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_indices_may_change_in_place(device):
    x = torch.tensor([1.0, 3.0, 2.0], device=device, requires_grad=True)
    values, indices = lk.topk(x, 2)
    indices += 100
    values.sum().backward()
    assert x.grad.tolist() == [0, 1, 1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_graph_compiles(device, dynamic):
    def step(module, x):
        total = sum(run(module, x, 1).square().sum() for run in DIFFERENTIABLE.values())
        return total + module.argmax(x, 0).sum() + module.argmin(x)

    x = torch.randn(4, 6, device=device, requires_grad=True)
    compiled = torch.compile(step, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    ours, theirs = compiled(lk, x), step(torch, x)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(theirs, x))


def test_a_large_output_is_right(device):
    x = torch.randn(90, 50257, device=device)
    torch.testing.assert_close(lk.log_softmax(x), x.double().log_softmax(-1).float())


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: lk.argmax(x, 2), lk.ValueError, "argmax: dim is 2"),
        (lambda x: lk.max(x, 1.0), lk.TypeError, "max: dim is 1.0"),
        (lambda x: lk.min(x[:, :0], 1), lk.ValueError, "axis 1 is empty"),
        (lambda x: lk.topk(x, 5), lk.ValueError, "topk: k is 5"),
        (lambda x: lk.topk(x, 1 << 60), lk.ValueError, r"must be in \[0, 4\]"),
        (lambda x: lk.topk(x, -1), lk.ValueError, "k is -1"),
        (lambda x: lk.topk(x, 1.5), lk.TypeError, "k is 1.5"),
        (lambda x: lk.logsumexp(x, -3), lk.ValueError, "logsumexp: dim is -3"),
        (lambda x: lk.softmax(x > 0), lk.TypeError, "softmax: input is bool"),
    ],
)
@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_bad_arguments_are_named(make, call, error, words):
    with pytest.raises(error, match=words):
        call(make(X))
