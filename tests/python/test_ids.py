import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import logitkit as lk
from logitkit._torch import gradient_memory

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
seeds = st.integers(0, 2**31)
shapes = st.lists(st.sampled_from([1, 2, 3, 5, 17]), min_size=1, max_size=3)
floats = st.sampled_from(
    [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64]
)
positions = st.sampled_from([torch.int8, torch.int16, torch.int32, torch.int64, torch.uint32])

# Each operator as a function of a (4, 3) table and its ids, beside PyTorch's.
CALLS = {
    "embedding": (
        lambda x, i: lk.embedding(i, x, 1),
        lambda x, i: F.embedding(i, x, 1),
        [[3, 1, 3]],
    ),
    "index_select": (
        lambda x, i: lk.index_select(x, -1, i),
        lambda x, i: x.index_select(-1, i),
        [2, 2],
    ),
    "gather": (lambda x, i: lk.gather(x, 0, i), lambda x, i: x.gather(0, i), [[3, 0], [3, 1]]),
    "index": (lk.index, lambda x, i: x[i], [[-1, 3], [0, 2]]),
    "index by mask": (lk.index, lambda x, i: x[i], [True, False, True, True]),
    "masked_select": (lk.masked_select, torch.masked_select, [True, False, True]),
}
every_operator = pytest.mark.parametrize(("ours", "theirs", "ids"), CALLS.values(), ids=CALLS)


def scrambled(tensor):
    """The same values, with the axes in another order in memory, and perhaps with gaps."""
    order = torch.randperm(tensor.dim()).tolist()
    step = int(torch.randint(1, 3, ()))
    memory = torch.empty_permuted(
        (*tensor.shape, step), [*order, tensor.dim()], dtype=tensor.dtype, device=tensor.device
    )
    return memory[..., 0].copy_(tensor)


def assert_agrees(ours, theirs, shape, dtype, device):
    """Values must be equal, and gradients those of PyTorch in double precision, rounded."""
    table = scrambled(torch.randn(shape, dtype=dtype, device=device)).requires_grad_()
    exact = table.detach().to(torch.complex128 if dtype.is_complex else torch.float64)
    result, expected = ours(table), theirs(exact.requires_grad_())
    torch.testing.assert_close(result, expected.to(dtype), rtol=0, atol=0)
    torch.testing.assert_close(ours(table.detach()), result, rtol=0, atol=0)
    upstream = scrambled(torch.randn_like(result))
    result.backward(upstream)
    expected.backward(upstream.to(exact.dtype))
    torch.testing.assert_close(table.grad, exact.grad.to(dtype))


@seeded
@given(
    seeds, shapes, st.sampled_from([0, 1, 7, 32]), st.none() | st.integers(-9, 8), floats, positions
)
def test_embedding_agrees_with_torch(device, seed, shape, width, padding, dtype, id_type):
    torch.manual_seed(seed)
    ids = torch.randint(9, shape[:2], device=device)

    def theirs(table):
        if not table.is_complex():
            return F.embedding(ids, table, padding)
        return torch.complex(theirs(table.real), theirs(table.imag))

    own = scrambled(ids.to(id_type))
    assert_agrees(lambda x: lk.embedding(own, x, padding), theirs, (9, width), dtype, device)


@seeded
@given(seeds, shapes, st.integers(0, 2), st.integers(0, 20), floats, positions)
def test_index_select_agrees_with_torch(device, seed, shape, axis, count, dtype, id_type):
    torch.manual_seed(seed)
    dim = axis % len(shape) - len(shape) * (seed % 2)
    ids = torch.randint(shape[dim], (count,), device=device)
    own = scrambled(ids.to(id_type))
    assert_agrees(
        lambda x: lk.index_select(x, dim, own),
        lambda x: x.index_select(dim, ids),
        shape,
        dtype,
        device,
    )


@seeded
@given(seeds, shapes, st.integers(0, 2), st.integers(0, 20), st.booleans(), floats, positions)
def test_gather_agrees_with_torch(device, seed, shape, axis, count, expand, dtype, id_type):
    torch.manual_seed(seed)
    dim = axis % len(shape)
    sizes = [count if i == dim else max(size - seed % 2, 1) for i, size in enumerate(shape)]
    stored = [size if i == dim or not expand else 1 for i, size in enumerate(sizes)]
    ids = torch.randint(shape[dim], stored, device=device)
    own = scrambled(ids.to(id_type)).expand(sizes)
    assert_agrees(
        lambda x: lk.gather(x, dim, own),
        lambda x: x.gather(dim, ids.expand(sizes)),
        shape,
        dtype,
        device,
    )


@seeded
@given(seeds, shapes, st.integers(0, 3), st.booleans(), floats)
def test_index_agrees_with_torch(device, seed, shape, rank, by_mask, dtype):
    torch.manual_seed(seed)
    key = (
        torch.rand(shape[:rank]) < 0.6
        if by_mask
        else torch.randint(-shape[0], shape[0], (2,) * rank)
    )
    key = scrambled(key.to(device))
    assert_agrees(lambda x: lk.index(x, key), lambda x: x[key], shape, dtype, device)


@seeded
@given(seeds, shapes, st.sampled_from([0, 0.5, 1]), floats)
def test_masked_select_agrees_with_torch(device, seed, shape, share, dtype):
    torch.manual_seed(seed)
    table, own = ([size if torch.rand(()) < 0.7 else 1 for size in shape] for _ in range(2))
    mask = scrambled(torch.rand(own[seed % 2 :], device=device) < share)
    assert_agrees(
        lambda x: lk.masked_select(x, mask), lambda x: x.masked_select(mask), table, dtype, device
    )


@every_operator
@pytest.mark.parametrize(
    "dtype",
    [
        bool,
        np.uint8,
        np.int64,
        np.float16,
        np.complex128,
        ml_dtypes.bfloat16,
        ml_dtypes.float8_e4m3fn,
    ],
)
def test_arrays_of_any_dtype_give_arrays(ours, theirs, ids, dtype):
    values = np.arange(12).reshape(4, 3)[::-1]
    result = ours(values.astype(dtype)[::-1], ids)
    expected = theirs(torch.arange(12).view(4, 3), torch.tensor(ids)).numpy().astype(dtype)
    assert type(result) is np.ndarray
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert result.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.float8_e5m2, torch.complex128])
def test_tensors_of_any_dtype_are_moved(device, dtype):
    table = torch.arange(8.0, device=device).view(4, 2).to(dtype)
    assert lk.embedding([3, 0], table).tolist() == [table[3].tolist(), table[0].tolist()]


def test_a_lazy_conjugate_is_resolved(device):
    table = torch.tensor([1 + 2j, 3 + 4j], device=device)
    assert lk.index(table.conj(), [1]).tolist() == [3 - 4j]


def test_a_result_too_large_for_the_cache_is_whole(device):
    table = torch.randn(9001, 523, device=device, requires_grad=True)
    ids = torch.randint(9001, (8500,), device=device)
    result = lk.embedding(ids, table)
    assert torch.equal(result, table[ids])
    upstream = torch.randint(-9, 9, result.shape, device=device).float()
    result.backward(upstream)
    assert torch.equal(table.grad, torch.zeros_like(table).index_add_(0, ids, upstream))


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_keys_may_be_ints_and_lists(make):
    table = make([[0, 1], [2, 3], [4, 5], [6, 7]])
    assert lk.index(table, -1).tolist() == [6, 7]
    assert lk.index(table, [-1]).tolist() == [[6, 7]]
    assert lk.index(table, []).shape == (0, 2)
    assert lk.index(table, True).shape == (1, 4, 2)
    assert lk.masked_select(table[:0, 0], []).shape == (0,)
    with pytest.raises(lk.IndexError, match=r"index: key is -5, outside the range \[-4, 4\)"):
        lk.index(table, -5)


@pytest.mark.parametrize("key", [(0, 1), slice(2), None, ..., 1.0, "a"])
def test_other_keys_are_refused(key):
    with pytest.raises(lk.TypeError, match="index: key"):
        lk.index(np.zeros((2, 2)), key)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_an_error_carries_its_facts(device, requires_grad):
    table = torch.zeros(4, 2, device=device, requires_grad=requires_grad)
    with pytest.raises(IndexError, match="tokens added without resizing") as caught:
        lk.embedding([[0, 1], [5, 9]], table)
    error = caught.value
    assert (error.op, error.argument) == ("embedding", "input")
    assert (error.position, error.value, error.bound) == ((1, 0), 5, 4)
    with pytest.raises(lk.TypeError, match="input is float32, but ids"):
        lk.embedding(torch.zeros(1, device=device), table)
    with pytest.raises(lk.TypeError, match="could be a mask or positions"):
        lk.index(table, np.array([1, 0, 1, 1], np.uint8))
    with pytest.raises(lk.TypeError, match=r"dim is 0\.5"):
        lk.gather(table, 0.5, [[0]])
    assert lk.embedding([3], table).shape == (1, 2)


def test_a_deferred_error_is_raised_once(device):
    table = torch.ones(2, 2, device=device, requires_grad=True)
    with lk.deferred_checks():
        rows = lk.embedding([0, 2], table)
        with pytest.raises(lk.IndexError, match=r"input\[1\] is 2"):
            lk.check()
        rows.sum().backward()
    lk.check()
    assert rows.isnan().tolist() == [[False, False], [True, True]]
    assert table.grad.tolist() == [[1, 1], [0, 0]]


def test_a_bfloat16_gradient_is_exact_and_repeatable(device):
    def gradient(ids, upstream, threads):
        lk.set_num_threads(threads)
        table = torch.zeros(50, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
        return torch.autograd.grad(lk.embedding(ids, table), table, upstream)[0]

    ones = torch.ones(1000, 64, dtype=torch.bfloat16, device=device)
    assert (gradient([7] * 1000, ones, 1)[7] == 1000).all()
    ids, upstream = torch.randint(50, (1000,), device=device), torch.randn_like(ones)
    assert torch.equal(gradient(ids, upstream, 1), gradient(ids, upstream, 3))


@every_operator
def test_results_and_tables_may_change_before_backward(device, ours, theirs, ids):
    ids = torch.tensor(ids, device=device)
    leaf = torch.randn(3, 4, device=device).t().requires_grad_()
    table = leaf.clone()
    result = ours(table, ids)
    result *= 2
    table.zero_()
    (grad,) = torch.autograd.grad(result.sum(), leaf)
    assert torch.equal(grad, *torch.autograd.grad(2 * theirs(leaf, ids).sum(), leaf))
    assert torch.autograd.grad(ours(leaf, ids).sum(), leaf)[0].stride() == leaf.stride()


@every_operator
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiles_to_one_graph(device, ours, theirs, ids, dynamic):
    torch.compiler.reset()
    ids = torch.tensor(ids, device=device)
    table = torch.randn(3, 4, device=device).t().requires_grad_()
    compiled = torch.compile(
        lambda x, i: ours(x, i).square(), fullgraph=True, backend="aot_eager", dynamic=dynamic
    )
    result, expected = compiled(table, ids), theirs(table, ids).square()
    torch.testing.assert_close(result, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), table) for y in (result, expected)))


def test_a_compiled_module_still_names_a_bad_id(device):
    module = lk.nn.Embedding(4, 2, padding_idx=0, device=device)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    with pytest.raises(lk.IndexError, match=r"input\[1\] is 4"):
        compiled(torch.tensor([0, 4], device=device))


def test_the_module_stands_in_for_torchs(device):
    theirs = torch.nn.Embedding(5, 3, padding_idx=-1, device=device)
    ours = pickle.loads(pickle.dumps(lk.nn.Embedding(5, 3, -1, device=device)))
    assert isinstance(ours, torch.nn.Embedding)
    ours.load_state_dict(theirs.state_dict())
    ids = torch.tensor([4, 0, 0], device=device)
    assert torch.equal(ours(ids.to(torch.int16)), theirs(ids))
    for module in ours, theirs:
        module(ids).sum().backward()
    assert torch.equal(ours.weight.grad, theirs.weight.grad)
    assert type(lk.nn.Embedding.from_pretrained(theirs.weight)) is lk.nn.Embedding


@pytest.mark.model
@torch.no_grad()
def test_distilgpt2_gives_the_same_logits_and_names_an_added_token(device, distilgpt2):
    model, tokenizer = copy.deepcopy(distilgpt2)
    model.to(device)

    def logits(text):
        return model(**tokenizer(text, return_tensors="pt").to(device)).logits

    expected = logits("An id past the table")
    for name in "wte", "wpe":
        weight = getattr(model.transformer, name).weight
        setattr(model.transformer, name, lk.nn.Embedding.from_pretrained(weight))
    assert torch.equal(logits("An id past the table"), expected)

    tokenizer.add_tokens(["<tool>"])
    with pytest.raises(lk.IndexError, match=r"input\[0, 2\] is 50257, outside the 50257 rows"):
        logits("Call the<tool>")
    with pytest.raises(lk.IndexError, match=r"input\[0, 1024\] is 1024, outside the 1024 rows"):
        model(torch.zeros(1, 1025, dtype=torch.int32, device=device))


@pytest.mark.skipif(not gradient_memory.CAN_REUSE, reason="this torch cannot move memory")
def test_a_large_gradients_memory_is_reused_only_when_nothing_holds_it():
    table = torch.zeros(1024, 8200).t().requires_grad_()

    def gradient(row):
        table.grad = None
        lk.embedding([row], table).sum().backward()
        return table.grad

    first = gradient(0)
    address, kept = first.data_ptr(), first[:2]
    assert first.stride() == table.stride()
    del first
    second = gradient(1)
    assert second.data_ptr() != address
    assert kept[:, 0].tolist() == [1, 0]
    del kept
    third = gradient(2)
    assert third.data_ptr() == address
    assert third.sum() == third[2].sum() == second[1].sum() == 1024
