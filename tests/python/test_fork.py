"""Forked children, whose parent has used both the built-in pool and torch's threads."""

import multiprocessing
import threading

import pytest
import torch

import logitkit as lk
from child_process import run_python
from operator_calls import OPERATORS, as_arrays, assert_same, random_batch, results, spoiled

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]

# Only a child that hangs takes this long.
PATIENCE_SECONDS = 1800
# A fork while another thread is inside the matmul of torch or NumPy is not ours to make safe.
KERNELS = [name for name, operator in OPERATORS.items() if operator.family != "head"]


class EveryCall(torch.utils.data.Dataset):
    """An item is an operator's results for a batch, after a call that failed."""

    def __init__(self, names):
        good = random_batch(64, 4099)
        self.calls = [
            (name, good.as_kind(kind), spoiled(good).as_kind(kind))
            for name in names
            for kind in ("array", "tensor")
        ]
        self.expected = [self[number] for number in range(len(self))]

    def __len__(self):
        return len(self.calls)

    def __getitem__(self, number):
        name, good, bad = self.calls[number]
        OPERATORS[name].fail(bad)
        return as_arrays(results(name, good))

    def check(self, items=None):
        items = [self[number] for number in range(len(self))] if items is None else items
        for (name, *_), item, expected in zip(self.calls, items, self.expected, strict=True):
            assert_same(name, item, expected)


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    lk.set_num_threads(2)
    torch.ones(1 << 20).exp()
    yield
    torch.set_num_threads(before)


def succeeds_in_a_child(function):
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join(PATIENCE_SECONDS)
    child.kill()
    return child.exitcode == 0


def test_a_child_and_its_own_child_give_the_parents_results():
    calls = EveryCall(OPERATORS)

    def child():
        calls.check()
        assert succeeds_in_a_child(calls.check)

    assert succeeds_in_a_child(child)
    calls.check()


def test_the_fused_head_casts_multiplies_and_scales_in_a_child(tmp_path):
    # In a new process, since torch refuses backward in the child of one whose autograd has threads.
    done = run_python(f"""
import os, signal, torch, logitkit as lk
torch.set_num_threads(2)
# Large enough for torch to use its threads at each step.
hidden, head = torch.randn(64, 128), torch.randn(2048, 128, requires_grad=True)
target, scale = torch.arange(64), torch.tensor(3.0)

def step(autocast=False, inference=False):
    with torch.autocast("cpu", enabled=autocast), torch.inference_mode(inference):
        loss = lk.linear_cross_entropy(hidden, head, target)
    return loss if inference else torch.autograd.grad(loss, head, scale)[0]

def steps():
    return [step(), step(autocast=True), step(inference=True)]

step(inference=True)  # The parent has used torch's threads and the fused head.
path = {str(tmp_path / "child.pt")!r}
if os.fork() == 0:
    signal.alarm({PATIENCE_SECONDS})
    torch.save((steps(), torch.get_num_threads()), path)
    os._exit(0)
assert os.wait()[1] == 0
found, threads = torch.load(path)
assert threads == 2 and all(map(torch.equal, found, steps()))
""")
    assert done.returncode == 0, done.stderr


def test_a_child_may_be_the_first_to_import_logitkit():
    done = run_python(f"""
import os, signal, torch
torch.set_num_threads(2)
logits = torch.zeros(256, 4096)
logits.exp()
if os.fork() == 0:
    signal.alarm({PATIENCE_SECONDS})
    import logitkit as lk
    lk.linear_cross_entropy(logits, logits, [0] * 256)
    os._exit(int(lk.softmax(logits).numpy().max() != 1 / 4096))
raise SystemExit(os.wait()[1] != 0)
""")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("forks", [3, pytest.param(50, marks=pytest.mark.large)])
def test_a_fork_may_come_while_another_thread_is_in_a_kernel(forks):
    calls, done = EveryCall(KERNELS), threading.Event()

    def keep_calling():
        while not done.is_set():
            calls.check()

    caller = threading.Thread(target=keep_calling)
    caller.start()
    try:
        assert all(succeeds_in_a_child(calls.check) for _ in range(forks))
        assert caller.is_alive()
    finally:
        done.set()
        caller.join()


def loader(dataset):
    return torch.utils.data.DataLoader(
        dataset,
        batch_size=None,
        collate_fn=lambda item: item,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=PATIENCE_SECONDS,
    )


def test_data_loader_workers_give_the_parents_results():
    calls = EveryCall(OPERATORS)
    calls.check(list(loader(calls)))


def test_a_workers_error_reaches_the_training_loop():
    class Tokens(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, number):
            lk.check_indices([0, number], 3)

    with pytest.raises(lk.IndexError, match=r"ids\[1\] is 3"):
        list(loader(Tokens()))
