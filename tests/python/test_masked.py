"""A masked array's or tensor's hidden values never reach a kernel."""

import numpy as np
import pytest
import torch

import logitkit as lk
from operator_calls import OPERATORS, assert_same, random_batch, results

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")


def with_last_masked(values):
    array = np.ma.masked_array(np.array(values), False)
    array[(-1,) * array.ndim] = np.ma.masked
    return array


def masked_tensor(values):
    tensor = torch.as_tensor(values)
    return torch.masked.masked_tensor(tensor, torch.ones_like(tensor, dtype=torch.bool))


class Watched:
    """A batch that notes which of its fields a call reads."""

    def __init__(self, batch):
        self.batch, self.fields = batch, set()

    def __getattr__(self, field):
        self.fields.add(field)
        return getattr(self.batch, field)


@pytest.mark.parametrize("kind", ["array", "tensor"])
@pytest.mark.parametrize("name", OPERATORS)
def test_every_argument_of_every_operator_is_refused(name, kind):
    arrays = random_batch(3, 8)
    watched = Watched(arrays.as_kind(kind))
    OPERATORS[name].call(watched)
    # check_indices reads only the shape of the logits.
    for field in watched.fields - ({"logits"} if name == "check_indices" else set()):
        for mask, remedy in (with_last_masked, "filled"), (masked_tensor, "to_tensor"):
            batch = watched.batch._replace(**{field: mask(getattr(arrays, field))})
            with pytest.raises(lk.TypeError, match=rf"^{name.split()[0]}: .*{remedy}\(value\)"):
                OPERATORS[name].call(batch)


@pytest.mark.parametrize("name", OPERATORS)
def test_an_array_in_which_nothing_is_masked_is_read(name):
    arrays = random_batch(3, 8)
    unmasked = arrays._make(np.ma.masked_array(array, False) for array in arrays)
    assert_same(name, results(name, unmasked), results(name, arrays))


@pytest.mark.parametrize("make", [np.array, torch.tensor])
@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("temperature", with_last_masked([1.0, 1.0])),
        ("temperature", [1.0, np.ma.masked]),
        ("top_p", np.ma.masked),
        ("top_k", [1, with_last_masked(1)]),
        ("top_logprobs", with_last_masked(1)),
        ("allowed", [[True, True], with_last_masked([True, True])]),
        ("prompt_ids", [[0], with_last_masked([0, 1])]),
        ("output_ids", [0, np.ma.masked]),
        ("logit_bias", {0: np.ma.masked}),
        ("logit_bias", (np.array([0]), with_last_masked([1.0]))),
    ],
)
def test_settings_and_the_entries_of_lists_are_refused(make, argument, value):
    with pytest.raises(lk.TypeError, match="is masked") as caught:
        lk.sample_with_logprobs(make([[0.0, 1.0]] * 2), **{argument: value})
    assert caught.value.argument == argument


def test_the_error_names_the_first_masked_position():
    class Variable:
        def __array__(self, dtype=None, copy=None):
            return with_last_masked([[0.0] * 3] * 2)

    for logits in Variable().__array__(), [[0.0] * 3, with_last_masked([0.0] * 3)], Variable():
        with pytest.raises(lk.TypeError, match=r"sample: logits\[1, 2\] is masked") as caught:
            lk.sample(logits)
        assert caught.value.position == (1, 2)


def test_a_masked_output_is_refused():
    logits = np.zeros((1, 2))
    with pytest.raises(lk.TypeError, match=r"out\[0, 1\] is masked"):
        lk.cross_entropy_with_grad(logits, [0], out=with_last_masked(logits))


@pytest.mark.skipif(torch.__version__ < "2.12", reason="its compiler fails on raising our errors")
def test_a_compiled_call_refuses_it_too():
    loss = torch.compile(lk.cross_entropy, backend="eager")
    with pytest.raises(lk.TypeError, match=r"target\[1\] is masked"):
        loss(torch.zeros(2, 3), with_last_masked([0, 1]))
