"""The Python interface to cross-entropy: kinds of array, keywords and errors."""

import math
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import logitkit as lk

SINES = np.sin(np.arange(12, dtype=np.float32)).reshape(3, 4)
LABELS = [2, -100, 1]
LOSS = 1.1282307


def test_a_numpy_array_gives_an_array_and_a_tensor_a_tensor(device):
    from_numpy = lk.cross_entropy(SINES, LABELS)
    assert isinstance(from_numpy, np.ndarray)
    assert (from_numpy.dtype, from_numpy.shape) == (np.float32, ())
    assert from_numpy == pytest.approx(LOSS)
    logits = torch.tensor(SINES, device=device)
    for target in LABELS, np.array(LABELS, np.int16), torch.tensor(LABELS, device=device):
        loss = lk.cross_entropy(logits, target)
        assert (loss.device.type, loss.dtype) == (device, torch.float32)
        assert loss.item() == pytest.approx(LOSS)


@pytest.mark.parametrize(
    "restore",
    [
        np.asfortranarray,
        lambda x: x.astype(">f4"),
        lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
        lambda x: np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape),
        lambda x: np.broadcast_to(x, x.shape),
        lambda x: x.tolist(),
    ],
    ids=["fortran", "big-endian", "reversed", "unaligned", "read-only", "list"],
)
def test_arrays_stored_in_other_ways_give_the_same_loss(restore):
    assert lk.cross_entropy(restore(SINES), LABELS) == pytest.approx(LOSS)


def test_numpy_bfloat16_is_read_and_returned():
    loss, grad = lk.cross_entropy_with_grad(np.array([8, 0], ml_dtypes.bfloat16), 0)
    assert loss.dtype == grad.dtype == ml_dtypes.bfloat16
    assert loss == ml_dtypes.bfloat16(3.35406e-4)
    assert grad.tolist() == np.array([-3.3535e-4, 3.3535e-4], ml_dtypes.bfloat16).tolist()


def test_lists_serve_as_weights_and_as_an_empty_batch():
    logits = np.array([[1, 2, 3], [1, 0, -1]], np.float32)
    for kind in np.asarray, torch.tensor:
        loss = lk.cross_entropy(kind(logits), [2, -100], [1, 2, 3], label_smoothing=0.1)
        assert float(loss) == pytest.approx(0.438464, rel=1e-5)
        assert math.isnan(lk.cross_entropy(kind(logits[:0]), []))
        assert float(lk.cross_entropy(kind(logits[0]), [2])) == pytest.approx(0.407606, rel=1e-5)


def test_out_dtype_keeps_the_float_result():
    half = SINES.astype(np.float16)
    wide = lk.cross_entropy(half, LABELS, out_dtype=np.float32)
    assert wide == lk.cross_entropy(half.astype(np.float32), LABELS)
    assert lk.cross_entropy(torch.tensor(half), LABELS, out_dtype=torch.float32).item() == wide
    assert lk.cross_entropy(half, LABELS) == wide.astype(np.float16)


def test_a_gradient_has_its_inputs_layout(device):
    assert lk.cross_entropy_with_grad(np.asfortranarray(SINES), LABELS)[1].flags.f_contiguous
    logits = torch.randn(2, 5, 3, 3, device=device).contiguous(memory_format=torch.channels_last)
    target = torch.zeros(2, 3, 3, dtype=torch.uint8, device=device)
    assert lk.cross_entropy_with_grad(logits, target)[1].stride() == logits.stride()
    loss = lk.cross_entropy(logits.requires_grad_(), target)
    assert torch.autograd.grad(loss, logits)[0].stride() == logits.stride()


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_out_may_be_the_logits_and_a_failure_leaves_them(kind):
    logits = kind(SINES)
    expected = lk.cross_entropy_with_grad(logits, LABELS)[1]
    with pytest.raises(IndexError):
        lk.cross_entropy_with_grad(logits, [2, 0, 4], out=logits)
    with pytest.raises(ValueError, match="out overlaps input"):
        lk.cross_entropy_with_grad(logits[:2], [2, 0], out=logits[1:])
    assert logits.tolist() == SINES.tolist()
    loss, grad = lk.cross_entropy_with_grad(logits, LABELS, out=logits)
    assert grad is logits
    assert float(loss) == pytest.approx(LOSS)
    assert grad.tolist() == expected.tolist()


def test_cann_benchs_prototype_takes_its_arguments_by_position():
    assert lk.cross_entropy_loss(SINES, [2, 7, 1], "sum", 7) == pytest.approx(2 * LOSS)
    with pytest.raises(TypeError, match="cross_entropy_loss: x is int64"):
        lk.cross_entropy_loss(np.zeros((1, 2), np.int64), [0])


def test_an_error_carries_its_facts_also_through_pickle(device):
    with pytest.raises(IndexError) as caught:
        lk.cross_entropy(torch.zeros(2, 4, 3, device=device), [[0, 0, 0], [0, 0, -1]])
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert isinstance(error, lk.IndexError)
        assert isinstance(error, lk.Error)
        facts = error.op, error.argument, error.position, error.value, error.bound
        assert facts == ("cross_entropy", "target", (1, 2), -1, 4)
        assert str(error).startswith("cross_entropy: target[1, 2] is -1, outside the 4 classes")
    assert lk.cross_entropy(torch.tensor(SINES, device=device), LABELS).item() == pytest.approx(
        LOSS
    )


@pytest.mark.parametrize(
    "kind", [np.array, torch.tensor, lambda x: torch.tensor(x).requires_grad_()]
)
@pytest.mark.parametrize(
    ("keywords", "error", "words"),
    [
        ({"reduction": "avg"}, lk.ValueError, 'reduction is "avg"'),
        ({"reduction": None}, lk.ValueError, "reduction is None"),
        ({"label_smoothing": "0.1"}, lk.TypeError, "label_smoothing is '0.1'"),
        ({"label_smoothing": math.nan}, lk.ValueError, "label_smoothing is nan"),
        ({"ignore_index": 1.5}, lk.TypeError, "ignore_index is 1.5"),
        ({"ignore_index": 2**63}, lk.ValueError, "does not fit in int64"),
        ({"dim": 2, "reduction": "none"}, lk.ValueError, "dim is 2"),
        ({"normalizer": 2, "reduction": "sum"}, lk.ValueError, "normalizer replaces"),
        ({"normalizer": np.float32(-2)}, lk.ValueError, "normalizer is -2"),
        ({"logit_scale": torch.ones((), requires_grad=True)}, lk.ValueError, "requires a gradient"),
        ({"normalizer": "two"}, lk.TypeError, "normalizer has the dtype"),
        ({"out_dtype": int}, lk.TypeError, "out_dtype is"),
        ({"weight": [1.0]}, lk.ValueError, r"weight has shape \(1,\)"),
        ({"target": [True, False, True]}, lk.TypeError, "target is bool"),
        ({"target": [[1], [2, 3], []]}, lk.ValueError, "target cannot be made an array"),
        ({"target": None}, lk.TypeError, "target has the dtype object"),
        ({"target": [2**64 - 100, 0, 0]}, lk.IndexError, "-100 cast to unsigned"),
        ({"target": [2**63, -1, 0]}, lk.ValueError, "target holds integers"),
        ({"target": [1.0, 0.0, 1.0]}, lk.ValueError, "read as soft labels"),
    ],
)
def test_a_bad_argument_is_named(kind, keywords, error, words):
    with pytest.raises(error, match=f"^cross_entropy: .*{words}"):
        lk.cross_entropy(kind(SINES), **{"target": LABELS, **keywords})


def test_unfit_tensors_and_outputs_are_named():
    with pytest.raises(lk.ValueError, match="input is on meta, but logitkit serves cpu, cuda and"):
        lk.cross_entropy(torch.zeros(1, 2, device="meta"), [0])
    with pytest.raises(lk.ValueError, match="target is on meta"):
        lk.cross_entropy(np.zeros((1, 2)), torch.zeros(1, dtype=torch.int64, device="meta"))
    with pytest.raises(lk.TypeError, match=r"input is torch\.sparse_coo"):
        lk.cross_entropy(torch.eye(2).to_sparse(), [0, 1])
    with pytest.raises(lk.ValueError, match="input has 9 axes"):
        lk.cross_entropy(np.zeros((1,) * 9), np.zeros((1,) * 8, int))
    with pytest.raises(lk.ValueError, match="out is read-only"):
        lk.cross_entropy_with_grad(SINES, LABELS, out=np.broadcast_to(SINES + 1, SINES.shape))
    with pytest.raises(lk.TypeError, match="out is a list"):
        lk.cross_entropy_with_grad(SINES, LABELS, out=[])


def test_check_indices_takes_every_kind_of_ids(device):
    for kind in list, np.array, lambda ids: torch.tensor(ids, device=device):
        assert lk.check_indices(kind([0, -100, 3]), 4, ignore_index=-100) is None
        with pytest.raises(lk.IndexError, match=r"ids\[1\] is -100, outside the range \[0, 4\)"):
            lk.check_indices(kind([0, -100, 3]), 4)
