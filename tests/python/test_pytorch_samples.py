"""PyTorch's own samples of its operators (OpInfo), with our functions in the place of torch's."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import logitkit as lk

NAMES = [
    *["cross_entropy", "linear_cross_entropy", "embedding", "gather", "index_select"],
    *["masked_select", "argmax", "argmin", "max", "min", "softmax", "log_softmax", "logsumexp"],
    "topk",
]
# Relative to the largest element of the float64 result.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 2**-7, torch.int64: 1e-6}


def our_name(info):
    return info.name.removeprefix("nn.functional.")


INFOS = [info for info in op_db if our_name(info) in NAMES]
CASES = [
    pytest.param(info, dtype, id=f"{our_name(info)}-{info.variant_test_name}-{dtype}")
    for info in INFOS
    for dtype in TOLERANCES
    if info.supports_dtype(dtype, "cpu")
]


def ours(info):
    if our_name(info) == "embedding":  # Its samples put the table first.
        return lambda weight, input, **keywords: lk.embedding(input, weight, **keywords)
    return getattr(lk, our_name(info))


def stable_topk(input, k, dim=-1, largest=True, sorted=True):
    """torch.topk leaves open which of equal values it picks. We pick the lowest index."""
    order = torch.atleast_1d(input).argsort(dim=dim, descending=largest, stable=True)
    expected = torch.topk(input, k, dim, largest).values
    indices = order.narrow(dim, 0, k).reshape(expected.shape)
    assert torch.equal(input.gather(dim, indices), expected)
    return input.gather(dim, indices), indices


def outcome(function, sample, widens=False):
    """The results, the arguments as the call leaves them, and the gradients."""

    def copy(tensor):
        if not tensor.is_floating_point():
            return tensor.clone()
        return tensor.to(torch.float64 if widens else tensor.dtype, copy=True).requires_grad_()

    arguments, keywords = tree_map_only(
        torch.Tensor, copy, ((sample.input, *sample.args), sample.kwargs)
    )
    if "weight" in keywords and not arguments[-1].is_floating_point():
        keywords["weight"].requires_grad_(False)  # With classes, torch refuses it too.
    if widens:
        keywords.pop("options", None)
    tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
    results = function(*arguments, **keywords)
    results = list(results) if isinstance(results, tuple) else [results]
    grads = []
    # torch cannot differentiate those two options together.
    if results[0].requires_grad and not {"sparse", "scale_grad_by_freq"} <= keywords.keys():
        upstream = (torch.arange(results[0].numel()) % 7 - 2.5).reshape(results[0].shape)
        leaves = [tensor for tensor in tensors if tensor.requires_grad]
        grads = torch.autograd.grad(results[0], leaves, upstream.to(results[0].dtype))
    return [tensor.detach() for tensor in (*results, *tensors, *grads)]


def largest(tensor):
    return tensor.abs().max().item() if tensor.numel() else 0


@pytest.mark.filterwarnings("ignore:linear_cross_entropy")  # torch's notes on its own fallbacks.
@pytest.mark.parametrize(("info", "dtype"), CASES)
def test_every_sample_is_right(info, dtype):
    theirs = stable_topk if info.name == "topk" else info.op
    samples = list(info.sample_inputs("cpu", dtype))
    assert samples
    for sample in samples:
        found = outcome(ours(info), sample), outcome(theirs, sample), outcome(theirs, sample, True)
        for actual, expected, exact in zip(*found, strict=True):
            facts = [(x.shape, x.dtype, x.layout) for x in (actual, expected)]
            assert facts[0] == facts[1], sample
            if not actual.is_floating_point():
                assert torch.equal(actual, expected), sample
                continue
            actual, expected, exact = (x.to_dense().double() for x in (actual, expected, exact))
            # A head rounds its logits, as torch's does. That error belongs to the meaning.
            rounding = largest(expected - exact) if "linear" in info.name else 0
            bound = TOLERANCES[dtype] * largest(exact) + rounding
            assert largest(actual - exact) <= bound, sample


def test_torch_has_samples_of_every_function():
    missing = set(NAMES) - {our_name(info) for info in INFOS}
    is_older = not hasattr(torch.nn.functional, "linear_cross_entropy")
    assert missing == ({"linear_cross_entropy"} if is_older else set())
