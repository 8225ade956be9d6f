import math

import ml_dtypes
import numpy as np
import pytest
import torch

import logitkit as lk

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def test_one_nan_fails():
    found = lk.compare([1, 2.00001, math.nan, 4], [1, 2, 3, 4])
    assert not found
    assert (found.passed, found.nan_count, found.worst_index) == (False, 1, (2,))
    assert math.isnan(found.max_abs)


@pytest.mark.parametrize("actual_dtype", FLOATS)
@pytest.mark.parametrize("golden_dtype", FLOATS)
def test_the_verdict_is_that_of_assert_close(device, actual_dtype, golden_dtype):
    golden = (3 * torch.randn(5, 67, device=device)).to(golden_dtype)
    verdicts = set()
    for noise in (0, 1e-8, 1e-6, 1e-4, 1e-3, 1e-1):
        actual = (golden.double() * (1 + noise)).to(actual_dtype)
        try:
            torch.testing.assert_close(actual, golden, check_dtype=False)
            passed = True
        except AssertionError:
            passed = False
        assert lk.compare(actual, golden).passed == passed
        verdicts.add(passed)
    assert verdicts == {True, False}


def test_figures_follow_their_definitions(device):
    golden = torch.randn(3, 4, 500, dtype=torch.float64)
    actual = golden.to(device, torch.bfloat16).requires_grad_()
    difference = (actual.detach().cpu().double() - golden).abs()
    relative = difference / (golden.abs() + 1e-7)
    found = lk.compare(actual, golden.numpy(), rule="cann")
    assert found.passed
    assert found.mere == pytest.approx(relative.mean().item(), rel=1e-12)
    assert found.mare == relative.max().item()
    assert found.max_abs == difference.max().item() == difference[found.worst_index].item()


def test_arrays_of_any_order_and_dtype_compare_by_value():
    values = np.arange(12).reshape(3, 4)
    for other in (values.astype(">f4"), np.asfortranarray(values), values.astype(np.uint32)):
        assert lk.compare(other, values.astype(ml_dtypes.bfloat16)).max_abs == 0
    assert lk.compare(values, torch.from_numpy(values) + 1).mismatch_count == 12


def test_a_lazily_negated_tensor_keeps_its_sign():
    assert lk.compare(torch.tensor([1 + 2j]).conj().imag, [-2.0])


@pytest.mark.parametrize(
    ("golden", "options", "error", "words"),
    [
        ([[1.0]], {}, lk.ValueError, r"golden has shape \(1, 1\)"),
        (["a"], {}, lk.TypeError, "golden has the dtype"),
        ([1.0], {"rule": "near"}, lk.ValueError, "rule is 'near'"),
        ([1.0], {"atol": "1"}, lk.TypeError, "atol is '1'"),
        ([1.0], {"rtol": -1}, lk.ValueError, "rtol is -1"),
    ],
)
def test_wrong_arguments_are_named(golden, options, error, words):
    with pytest.raises(error, match=words):
        lk.compare([1.0], golden, **options)
