"""The rarer forms of PyTorch's signatures, beyond its own samples: arrays, edges, errors."""

import math
import re

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import logitkit as lk
from operator_calls import parts

INF, NAN = math.inf, math.nan
IDS = torch.tensor([[3, 0], [3, 1], [2, 3]])
each_kind = pytest.mark.parametrize("make", [np.array, torch.tensor])
needs_torchs_head = pytest.mark.skipif(
    not hasattr(torch.nn, "LinearCrossEntropyOptions"), reason="this torch has no fused head"
)

# Each takes floats and integers of shape (3, 4, 2).
FORMS = {
    "argmax": lambda x, n: (lk.argmax(n), lk.argmax(n, 1), lk.argmin(n, -1, True)),
    "max": lambda x, n: (*lk.max(n, 1), *lk.min(n, 0, True), lk.max(n), lk.min(x)),
    "pairs": lambda x, n: (lk.max(x, x[0]), lk.min(n, other=n[:, :1])),
    "topk": lambda x, n: (*lk.topk(n, 2, 1), *lk.topk(n, 3, -2, False), *lk.topk(x, 2, 0, False)),
    "softmax": lambda x, n: (lk.softmax(n, 1, x.dtype), lk.log_softmax(n, dtype=x.dtype)),
    "logsumexp": lambda x, n: (lk.logsumexp(x, (2, 0), True), lk.logsumexp(x, [1])),
    "probabilities": lambda x, n: lk.linear_cross_entropy(x[:, :2], x[0, :2], x[:, 2:] ** 2),
    "more axes": lambda x, n: lk.linear_cross_entropy(
        x[0, :2], x, abs(n[:2, :, 0]) % 3, linear_bias=x[..., 0], reduction="none"
    ),
    "embedding": lambda x, n: lk.embedding([2, 0, 2], x[0] + 0, None, 0.5, 1, True),
    "gather": lambda x, n: lk.gather(x, 0, abs(n) % 3, sparse_grad=True),
}


@pytest.fixture
def operands():
    return torch.randn(3, 4, 2, dtype=torch.float64), torch.randint(-4, 4, (3, 4, 2))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_arrays_give_what_tensors_give(form, operands):
    found = parts(form(*[tensor.numpy() for tensor in operands]))
    assert {type(array) for array in found} == {np.ndarray}
    assert_close([torch.tensor(array) for array in found], parts(form(*operands)))


def test_every_form_compiles_whole(operands):
    def every_form(x, n):
        return [form(x, n) for form in FORMS.values()]

    compiled = torch.compile(every_form, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*operands), every_form(*operands))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_works_under_vmap(form, operands):
    batches = [torch.stack([tensor, tensor.flip(0)]) for tensor in operands]
    found = parts(torch.func.vmap(form)(*batches))
    assert_close([each[1] for each in found], parts(form(*[batch[1] for batch in batches])))


def test_an_exported_max_norm_takes_a_table_of_any_size():
    class Lookup(torch.nn.Module):
        def forward(self, table):
            return lk.embedding(IDS, table + 0, max_norm=0.5)

    shapes = {"table": {0: torch.export.Dim("rows")}}
    program = torch.export.export(Lookup(), (torch.randn(4, 3),), dynamic_shapes=shapes)
    table = torch.randn(9, 3)
    assert_close(program.module()(table), functional.embedding(IDS, table + 0, max_norm=0.5))


@each_kind
@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "int32", "int64", "uint64"])
def test_integers_are_compared_exactly_and_ties_go_by_lowest_index(make, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = make(np.array([high - 1, high, low + 1, low, high, low], dtype))
    assert (lk.argmax(x).item(), lk.argmin(x, 0).item()) == (1, 3)
    assert (lk.max(x).item(), lk.min(x, 0).values.item()) == (high, low)
    assert lk.topk(x, 3).indices.tolist() == [1, 4, 0]
    values, indices = lk.topk(x, 3, largest=False)
    assert (values.tolist(), indices.tolist()) == ([low, low, low + 1], [3, 5, 2])
    assert values.dtype == x.dtype


@each_kind
def test_bools_count_as_integers(make):
    x = make([False, True, True])
    assert (lk.argmax(x).item(), lk.max(x).item()) == (1, True)
    assert lk.logsumexp(x).item() == pytest.approx(math.log(1 + 2 * math.e))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, torch.bfloat16])
def test_the_smallest_end_with_infinity_and_then_nan(dtype):
    is_tensor = isinstance(dtype, torch.dtype)
    most = float((torch if is_tensor else ml_dtypes).finfo(dtype).max)
    x = (torch.tensor if is_tensor else np.array)([NAN, INF, 0, most, -INF, INF, -0.0], dtype=dtype)
    for k in range(8):
        assert lk.topk(x, k, largest=False).indices.tolist() == [4, 2, 6, 3, 1, 5, 0][:k]


def test_elements_that_tie_for_the_whole_maximum_share_its_gradient():
    x = torch.tensor([[2.0, 1.0], [0.0, 2.0]], requires_grad=True)
    lk.max(x).backward()
    assert x.grad.tolist() == [[0.5, 0], [0, 0.5]]


def test_one_integer_beside_floats_still_names_an_axis():
    assert lk.max(torch.eye(2), torch.tensor(1)).indices.tolist() == [0, 1]
    assert lk.max(torch.eye(2), other=torch.tensor(1)).tolist() == [[1, 1], [1, 1]]


def test_one_integer_with_keepdim_names_an_axis_of_integers():
    assert_close(tuple(lk.min(IDS, torch.tensor(1), True)), tuple(IDS.min(1, True)))


@each_kind
def test_numbers_and_lists_as_the_other_of_a_pair_keep_the_dtype(make):
    floats, integers = make(np.float32([1, -1])), make([0, 2**53])
    for other in 0, 0.0, [0, 0], [0.0, 0.0]:
        assert_close(lk.max(floats, other=other), make(np.float32([1, 0])))
    assert lk.max(integers, other=[2**53 + 1, 0]).tolist() == [2**53 + 1, 2**53]


@pytest.mark.filterwarnings("ignore:size_average")
@pytest.mark.parametrize("size_average", [None, True, False])
@pytest.mark.parametrize("reduce", [None, True, False])
def test_the_loss_takes_torchs_arguments_by_position(size_average, reduce):
    arguments = torch.randn(3, 4), IDS[:, 0], torch.rand(4), size_average, 2, reduce, "sum", 0.1
    assert_close(lk.cross_entropy(*arguments), functional.cross_entropy(*arguments))


@pytest.mark.parametrize(
    "options",
    [{"max_norm": 1.0, "norm_type": INF}, {"scale_grad_by_freq": True}, {"sparse": True}],
    ids=lambda options: next(iter(options)),
)
def test_the_embedding_module_takes_torchs_options_and_checks_ids_first(options, device):
    theirs = torch.nn.Embedding(5, 3, 1, device=device, **options)
    ours = lk.nn.Embedding.from_pretrained(theirs.weight.detach().clone(), False, 1, **options)
    ids = IDS.to(device)
    with pytest.raises(lk.IndexError, match=r"embedding: input\[0, 0\] is 5"):
        ours(ids + 2)
    with lk.deferred_checks():
        assert ours(ids + 2).isnan().all(-1).equal(ids == 3)
    with pytest.raises(lk.IndexError):
        lk.check()
    assert torch.equal(ours.weight, theirs.weight)
    found = [module(ids.to(dtype)) for module, dtype in [(ours, torch.int8), (theirs, torch.int64)]]
    assert_close(*found)
    sum(found).square().sum().backward()
    assert_close((ours.weight, ours.weight.grad), (theirs.weight, theirs.weight.grad))


def test_gather_may_give_a_sparse_gradient():
    x = torch.randn(3, 4, requires_grad=True)
    ours, theirs = (module.gather(x, 1, IDS, sparse_grad=True).sum() for module in (lk, torch))
    assert_close(torch.autograd.grad(ours, x), torch.autograd.grad(theirs, x))


@needs_torchs_head
def test_the_head_module_takes_torchs_arguments_and_state():
    keywords = {"out_features": (2,), "bias": True, "ignore_index": None, "label_smoothing": 0.1}
    theirs = torch.nn.LinearCrossEntropyLoss(5, 4, **keywords)
    ours = lk.nn.LinearCrossEntropyLoss(
        5, 4, options=torch.nn.LinearCrossEntropyOptions(), **keywords
    )
    ours.load_state_dict(theirs.state_dict())
    hidden = torch.randn(3, 5)
    for target in IDS, torch.rand(3, 4, 2):
        assert_close(ours(hidden, target), theirs(hidden, target))
        with torch.autocast("cpu"):
            assert_close(ours(hidden, target), theirs(hidden, target), atol=0.01, rtol=0.01)


@needs_torchs_head
def test_torchs_options_keep_half_precision_logits_from_being_rounded():
    hidden, weight = torch.ones(1, 2).bfloat16(), torch.tensor([[256, 0], [256, 1]]).bfloat16()
    for acc_dtype, gap in (None, 1), (torch.float32, 1), (torch.bfloat16, 0):
        options = torch.nn.LinearCrossEntropyOptions(acc_dtype=acc_dtype)
        loss = lk.linear_cross_entropy(hidden, weight, [0], options=options)
        assert_close(loss, torch.tensor(math.log1p(math.exp(gap))).bfloat16())


def head(x, target, **keywords):
    return lk.linear_cross_entropy(x[0], x, target, **keywords)


@each_kind
@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, n: lk.argmax(n, 3), lk.ValueError, "argmax: dim is 3"),
        (lambda x, n: lk.argmin(n, True), lk.TypeError, "argmin: dim is True"),
        (lambda x, n: lk.max(n[:0], 0), lk.ValueError, "max: input has shape (0, 4, 2)"),
        (lambda x, n: lk.min(x[:0]), lk.ValueError, "min: input has shape (0, 4, 2)"),
        (lambda x, n: lk.max(x * 1j), lk.TypeError, "max: input"),
        (lambda x, n: lk.max(x, x[:2]), lk.ValueError, "max: other has shape (2, 4, 2)"),
        (lambda x, n: lk.max(x, x * 1j), lk.TypeError, "max: other has the dtype"),
        (lambda x, n: lk.max(x, 0, other=x), lk.TypeError, "max: other is given together"),
        (lambda x, n: lk.topk(n, 3), lk.ValueError, "topk: k is 3"),
        (lambda x, n: lk.topk(n, -1, 0, False), lk.ValueError, "topk: k is -1"),
        (lambda x, n: lk.topk(x * 1j, 1, 0, False), lk.TypeError, "topk: input"),
        (lambda x, n: lk.softmax(n), lk.TypeError, "softmax: input"),
        (lambda x, n: lk.softmax(x, 0, n.dtype), lk.TypeError, "softmax: dtype is"),
        (lambda x, n: lk.logsumexp(x, (0, -3)), lk.ValueError, "logsumexp: dim[1] is -3"),
        (lambda x, n: lk.logsumexp(n, (3,)), lk.ValueError, "logsumexp: dim[0] is 3"),
        (lambda x, n: lk.embedding([0], n[0], max_norm=1), lk.TypeError, "max_norm needs floats"),
        (lambda x, n: lk.embedding([0], x[0], max_norm="1"), lk.TypeError, "max_norm is '1'"),
        (lambda x, n: lk.embedding([0], [[1.0]], max_norm=1), lk.TypeError, "changes it in place"),
        (lambda x, n: lk.linear_cross_entropy(x, x[0, 0], x), lk.ValueError, "class: shape (V, H)"),
        (lambda x, n: lk.gather(x, 0, n * 0 + 3, sparse_grad=True), lk.IndexError, "gather: index"),
        (lambda x, n: head(x, [[3] * 4] * 4), lk.IndexError, "linear_cross_entropy: target[0, 0]"),
        (lambda x, n: head(x, [0] * 4), lk.ValueError, "target has shape (4,), but must have"),
        (lambda x, n: head(x, x), lk.ValueError, "must have shape (4, 3, 4): a probability"),
        (lambda x, n: head(x, n, linear_bias=x[0]), lk.ValueError, "linear_bias has shape (4, 2)"),
        (lambda x, n: head(x, n, return_stats=True), lk.ValueError, "return_stats is set"),
        (lambda x, n: head(x, n, options={}), lk.TypeError, "options is a dict"),
        (
            lambda x, n: lk.linear_cross_entropy(x[0], n[0], x[0, :, :1] + x[0, :, 0]),
            lk.TypeError,
            "linear_cross_entropy: linear_weight",
        ),
    ],
)
def test_bad_input_is_named(make, call, error, words, operands):
    with pytest.raises(error, match=re.escape(words)) as raised:
        call(*[make(tensor.tolist()) for tensor in operands])
    assert raised.value.__context__ is None or raised.value.__suppress_context__
