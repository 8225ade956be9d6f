"""An operator is one native call, which allocates its results with or without torch's stable C."""

import ctypes
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import logitkit as lk
from logitkit import _native
from logitkit._torch import gradient_memory
from operator_calls import KINDS, OPERATORS, assert_same, parts, random_batch, results

HAS_STABLE_TENSORS = hasattr(
    ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libtorch_cpu.*")))),
    "torch_tensor_to_pyobject",
)
# The lists and maps of these calls are converted in Python, as is every argument of compare.
CONVERTED = {"sample_with_logprobs", "sampling_probs", "compare"}


@pytest.fixture
def older_torch():
    _native.allow_stable_tensors(False)
    yield
    _native.allow_stable_tensors(True)


def python_functions_of(call, *arguments):
    """The names of the Python functions that run during a call."""
    names = set()
    sys.setprofile(lambda frame, event, _: event == "call" and names.add(frame.f_code.co_name))
    try:
        call(*arguments)
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - CONVERTED))
def test_plain_arguments_are_neither_converted_nor_allocated_for_in_python(name, kind):
    batch = random_batch(3, 8).as_kind(kind)
    results(name, batch)  # The first call with gradients sets up their recording.
    functions = python_functions_of(results, name, batch)
    assert "entry" in functions
    assert "_dispatch_backward" not in functions
    # The fused head plans its gradients in Python.
    assert ("general" in functions) == (kind == "autograd" and OPERATORS[name].family == "head")
    assert "fresh" not in functions or not HAS_STABLE_TENSORS


@pytest.mark.parametrize("name", OPERATORS)
def test_without_the_stable_interface_the_results_are_the_same(name, request):
    batch = random_batch(3, 40).as_kind("autograd")
    expected = results(name, batch)
    request.getfixturevalue("older_torch")
    assert_same(name, results(name, batch), expected)
    allocates = name not in ("check_indices", "compare")
    assert (
        gradient_memory.fresh.__name__ in python_functions_of(results, name, batch)
    ) == allocates


def test_without_the_stable_interface_a_negated_view_is_still_seen(older_torch):
    negated = torch.complex(torch.ones(2), torch.tensor([1.0, 2.0])).conj().imag
    assert lk.argmax(negated) == 0


@pytest.mark.parametrize("is_older", [False, True])
@pytest.mark.parametrize("make", [np.asarray, torch.from_numpy])
def test_a_result_keeps_its_inputs_order_of_axes(make, is_older, request):
    if is_older:
        request.getfixturevalue("older_torch")
    input = np.zeros((2, 3, 4), np.float32).transpose(2, 0, 1)
    assert np.asarray(lk.softmax(make(input))).strides == input.strides


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_result_has_its_tables_own_kind_of_float8(dtype):
    rows = lk.embedding(torch.tensor([1]), torch.tensor([[1.0], [2.0]]).to(dtype))
    assert (rows.dtype, rows.float().item()) == (dtype, 2.0)


def test_a_call_may_be_made_from_within_a_calls_allocation(older_torch):
    counts = []

    class CountsNaN(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            counts.append(int(lk.count_nan(np.array([np.nan, 1.0]))))
            return function(*arguments, **(keywords or {}))

    logits = torch.zeros(1, 4)
    with CountsNaN():
        probabilities = lk.softmax(logits)
    assert probabilities.tolist() == [[0.25] * 4]
    assert set(counts) == {1}


class GivesNoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.clone()

    @staticmethod
    def backward(ctx, upstream):
        return None


@pytest.mark.parametrize("name", OPERATORS)
def test_an_undefined_upstream_gradient_gives_no_gradient(name):
    batch = random_batch(3, 8).as_kind("autograd")
    for part in parts(OPERATORS[name].call(batch)):
        if getattr(part, "requires_grad", False):
            GivesNoGradient.apply(part).sum().backward(retain_graph=True)
    assert [tensor.grad for tensor in batch] == [None] * len(batch)


def test_a_setting_that_cannot_be_read_is_a_type_error():
    with pytest.raises(TypeError, match="not valid Unicode"):
        lk.cross_entropy(torch.zeros(1, 2), torch.tensor([0]), reduction="\ud800")
