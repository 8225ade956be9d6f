"""One float16 tensor of more than 2^31 elements, as an array and as a tensor. It takes 9 GB."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import logitkit as lk

pytestmark = pytest.mark.large

ROWS, WIDTH = (1 << 15) + 3, 1 << 16
# All rows are equal but the last three, which lie past 2^31 elements. So an offset that wraps finds
# other values, and the first row with those three tells every result.
TELLING = [0, -3, -2, -1]
LARGEST_AT = ROWS * WIDTH - 5
CLASSES = np.arange(ROWS) * 7 % WIDTH


@pytest.fixture(scope="module")
def array():
    rows = np.random.default_rng(0).standard_normal((4, WIDTH)).astype(np.float16)
    huge = np.empty((ROWS, WIDTH), np.float16)
    huge[:-3], huge[-3:] = rows[0], rows[1:]
    huge.flat[LARGEST_AT] = 12
    return huge


@pytest.fixture(params=[np.asarray, torch.from_numpy], ids=["array", "tensor"])
def huge(request, array):
    return request.param(array)


@pytest.fixture
def telling(array):
    return torch.from_numpy(array[TELLING]).double()


def assert_rows(actual, expected):
    actual = torch.as_tensor(actual)[TELLING]
    rtol, atol = (1e-3, 6e-8) if actual.dtype is torch.float16 else (1e-5, 0)
    torch.testing.assert_close(actual.double(), expected.double(), rtol=rtol, atol=atol)


def test_the_loss_and_its_gradient_reach_the_last_rows(huge, telling):
    classes = torch.from_numpy(CLASSES[TELLING])
    expected = F.cross_entropy(telling.requires_grad_(), classes, reduction="none")
    assert_rows(lk.token_logprobs(huge, CLASSES), -expected)
    loss, grad = lk.cross_entropy_with_grad(huge, CLASSES, reduction="none")
    assert_rows(loss, expected)
    assert_rows(grad, torch.autograd.grad(expected.sum(), telling)[0])


def test_autograd_reaches_the_last_rows(array, telling):
    huge = torch.from_numpy(array).requires_grad_()
    loss = lk.cross_entropy(huge, CLASSES, reduction="sum", out_dtype=torch.float32)
    classes = torch.from_numpy(CLASSES[TELLING])
    expected = F.cross_entropy(telling.requires_grad_(), classes, reduction="sum")
    assert_rows(torch.autograd.grad(loss, huge)[0], torch.autograd.grad(expected, telling)[0])

    grad = torch.autograd.grad(lk.embedding([ROWS - 1, 0, ROWS - 1], huge).sum(), huge)[0]
    assert_rows(grad, torch.tensor([[1], [0], [0], [2]]).expand(4, WIDTH))


def test_row_operators_reach_the_last_rows(huge, telling):
    assert_rows(lk.argmax(huge, -1), telling.argmax(-1))
    assert_rows(lk.sample(huge, temperature=0), telling.argmax(-1))
    assert_rows(lk.topk(huge, 3).values, telling.topk(3).values)
    assert_rows(lk.log_softmax(huge), telling.log_softmax(-1))


def test_lookups_reach_the_last_rows(huge, telling):
    rows = np.arange(ROWS)
    assert_rows(lk.embedding(rows, huge), telling)
    assert_rows(lk.index(huge, TELLING), telling)
    assert_rows(lk.index_select(huge, 1, [5, WIDTH - 1]), telling[:, [5, -1]])
    assert_rows(lk.gather(huge, 1, CLASSES[:, None])[:, 0], telling[range(4), CLASSES[TELLING]])


def test_a_mask_selects_more_than_two_to_the_31_elements(huge, telling):
    selected = lk.masked_select(huge, np.arange(WIDTH) > 0)
    assert selected.shape[0] == ROWS * (WIDTH - 1) > 1 << 31
    assert_rows(selected.reshape(ROWS, WIDTH - 1), telling[:, 1:])


def test_one_axis_may_be_that_long(huge, telling):
    flat = huge.reshape(-1)
    assert lk.argmax(flat) == lk.topk(flat, 2).indices[0] == LARGEST_AT
    assert lk.index(flat, LARGEST_AT) == lk.gather(flat, 0, [LARGEST_AT]) == 12
    sums = telling.exp().sum(-1)
    expected = math.log((ROWS - 3) * sums[0] + sums[1:].sum()) - 12
    loss = lk.token_logprobs(flat, LARGEST_AT)
    assert float(loss) == pytest.approx(-expected, rel=1e-5)
    with pytest.raises(lk.IndexError) as caught:
        lk.cross_entropy(flat, ROWS * WIDTH)
    assert (caught.value.value, caught.value.bound) == (ROWS * WIDTH, ROWS * WIDTH)


def test_a_difference_and_a_bad_id_are_placed_past_two_to_the_31(huge, array):
    found = lk.compare(huge, np.broadcast_to(array[0], array.shape))
    assert (found.count, found.worst_index) == (ROWS * WIDTH, divmod(LARGEST_AT, WIDTH))
    ids = np.zeros(ROWS * WIDTH, np.int8)
    ids[LARGEST_AT] = 9
    with pytest.raises(lk.IndexError) as caught:
        lk.check_indices(torch.from_numpy(ids) if torch.is_tensor(huge) else ids, 9)
    assert caught.value.position == (LARGEST_AT,)
