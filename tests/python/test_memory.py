"""Memory: how it grows with the input, that none leaks, and what happens when there is none."""

import ctypes
import functools
import gc
import re
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import logitkit as lk
from child_process import call_in_child
from operator_calls import (
    FAMILIES,
    KINDS,
    OPERATORS,
    as_arrays,
    assert_same,
    random_batch,
    results,
    spoiled,
)

MIB = 1 << 20
# With these glibc maps each large block and unmaps it when it is freed, so that the process's size
# follows what is in use. The frameworks get no threads, since theirs abort when memory runs out.
FRUGAL = {
    "MALLOC_MMAP_THRESHOLD_": "65536",
    "MALLOC_TRIM_THRESHOLD_": "65536",
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


def process_bytes(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.search(rf"^{field}:\s*(\d+) kB", status, re.MULTILINE)[1])


def on_a_new_thread(function, *arguments):
    """A new thread has a new context, with no workspace left from earlier calls."""
    with ThreadPoolExecutor(1) as pool:
        task = Path(f"/proc/self/task/{pool.submit(threading.get_native_id).result()}")
        result = pool.submit(function, *arguments).result()
    # The context is freed after the join, which would lower the next call's peak.
    while task.exists():
        time.sleep(0.001)
    return result


def peak_and_kept_bytes(function, *arguments):
    """How far the resident memory rises during a call, and the size of what the call returns."""
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = process_bytes("VmRSS")
    kept = as_arrays(on_a_new_thread(function, *arguments))
    return process_bytes("VmHWM") - before, sum(array.nbytes for array in kept)


def measure_growth(rows, width):
    """For each call, its peak and its results' size: as given, ten times as long, and as wide."""
    lk.set_num_threads(2)
    found = {"control": peak_and_kept_bytes(lambda: [np.ones(8 * MIB).sum()])}
    for shape in (64, 1024), (rows, width), (10 * rows, width), (rows, 10 * width):
        arrays = random_batch(*shape)
        for name in OPERATORS:
            for kind in "array", "autograd":
                sizes = peak_and_kept_bytes(results, name, arrays.as_kind(kind))
                found.setdefault(f"{name} {kind}", []).append(sizes)
    return found


@pytest.mark.parametrize(
    "shape", [(128, 4096), pytest.param((512, 32768), marks=pytest.mark.large)], ids=str
)
@pytest.mark.linux
def test_memory_grows_no_faster_than_the_input(shape):
    found = call_in_child(measure_growth, *shape, **FRUGAL)
    assert found.pop("control")[0] > 60 * MIB
    logits_bytes = 4 * shape[0] * shape[1]
    # Memory comes in huge pages, and the system counts it in batches.
    noise = 6 * MIB
    # The first size of each call only loads its code.
    for call, (_, (usual, _), *larger) in found.items():
        for peak, kept in larger:
            assert peak <= 10 * max(usual, logits_bytes) + noise, call
            if OPERATORS[call.split()[0]].family == "head":
                assert peak - kept <= 128 * MIB + logits_bytes + noise, call
            else:
                # Beside its results a call holds far less than a copy of the logits.
                assert peak - kept <= 10 * logits_bytes / 4 + noise, call


class MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keep".split()  # noqa: E501, SIM905
    ]


def growth_during(work, watched):
    """The rise in malloc's bytes, in Python's blocks and in the references to each watched."""
    mallinfo = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("it needs glibc 2.33")
    mallinfo.restype = MallocInfo

    def in_use():
        gc.collect()
        sys._clear_type_cache()  # It holds up to 4096 names of attributes.
        heap = mallinfo()
        return heap.uordblks + heap.hblkhd, sys.getallocatedblocks(), *map(sys.getrefcount, watched)

    before = np.array(in_use())
    work()
    return (np.array(in_use()) - before).tolist()


@pytest.fixture
def few_objects():
    """Spares each collection the walk through everything that the test run has imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("calls", [1_000, pytest.param(100_000, marks=pytest.mark.large)])
@pytest.mark.parametrize("family", FAMILIES)
def test_calls_and_errors_leak_nothing(family, calls, few_objects):
    arrays = random_batch(3, 8)
    batches = [(arrays.as_kind(kind), spoiled(arrays).as_kind(kind)) for kind in KINDS]
    names = [name for name, operator in OPERATORS.items() if operator.family == family]
    rounds = max(100, -(-calls // (2 * len(names) * len(KINDS))))

    def work(count):
        for _ in range(count):
            for name in names:
                for good, bad in batches:
                    results(name, good)
                    OPERATORS[name].fail(bad)

    work(20)
    watched = [argument for pair in batches for batch in pair for argument in batch]
    watched += [arrays.logits.dtype, torch.float32, lk.IndexError, lk.ValueError]
    # A leak loses a block in each round, of 32 bytes or more, and does so on every try. Caches that
    # are still filling do not.
    for _ in range(3):
        heap, blocks, *references = growth_during(functools.partial(work, rounds), watched)
        if heap < 16 * rounds and blocks < rounds / 2 and not any(references):
            return
    pytest.fail(f"{rounds} rounds took {heap} bytes, {blocks} blocks and references {references}")


def test_a_leak_of_one_small_block_a_round_would_show(few_objects):
    held, malloc = [], ctypes.CDLL(None).malloc

    def leak():
        for _ in range(200):
            malloc(1)
            held.append((leak, object()))

    heap, blocks, references = growth_during(leak, [leak])
    assert heap >= 16 * 200 and blocks >= 200 and references == 200


def expanded(kind, values, shape):
    array = np.array(values)
    if kind == "array":
        return np.broadcast_to(array, shape)
    tensor = torch.from_numpy(array).expand(shape)
    return tensor.requires_grad_(kind == "autograd" and tensor.is_floating_point())


# No address space holds this many elements.
ABSURD = 1 << 55
# Each takes a function that repeats a number to a shape, without memory.
ABSURD_CALLS = {
    "cross_entropy_loss": lambda x: lk.cross_entropy_loss(
        x(0.0, (ABSURD, 2)), x(0, (ABSURD,)), "none"
    ),
    "cross_entropy_with_grad": lambda x: lk.cross_entropy_with_grad(x(0.0, (1, ABSURD)), [0]),
    "token_logprobs": lambda x: lk.token_logprobs(x(0.0, (ABSURD, 2)), x(0, (ABSURD,))),
    "linear_cross_entropy": lambda x: lk.linear_cross_entropy(
        x(0.0, (1, 2)), x(0.0, (ABSURD, 2)), [0]
    ),
    "embedding": lambda x: lk.embedding([0, 1], x(0.0, (2, ABSURD))),
    "index_select": lambda x: lk.index_select(x(0.0, (2, ABSURD)), 0, [0]),
    "gather": lambda x: lk.gather(x(0.0, (2,)), 0, x(0, (ABSURD,))),
    "index": lambda x: lk.index(x(0.0, (2, ABSURD)), [True, False]),
    "argmax": lambda x: lk.argmax(x(0.0, (ABSURD, 2)), -1),
    "topk": lambda x: lk.topk(x(0.0, (ABSURD,)), ABSURD),
    "softmax": lambda x: lk.softmax(x(0.0, (2, ABSURD))),
    "sample": lambda x: lk.sample(x(0.0, (ABSURD, 2))),
}


def is_out_of_memory(error):
    """torch's allocator raises a RuntimeError."""
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and "allocate memory" in str(error)
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ABSURD_CALLS)
def test_an_absurd_size_is_out_of_memory_and_the_next_call_works(name, kind):
    batch = random_batch(3, 8).as_kind(kind)
    expected = results(name, batch)
    with pytest.raises((MemoryError, RuntimeError), check=is_out_of_memory):
        ABSURD_CALLS[name](functools.partial(expanded, kind))
    assert_same(name, results(name, batch), expected)


def starve(name, batch, small):
    """Allows a call more and more memory until it succeeds. Returns its errors on the way."""
    expected, small_expected = on_a_new_thread(results, name, batch), results(name, small)
    limits, errors = resource.getrlimit(resource.RLIMIT_AS), []
    for spare in (MIB // 4 * 2**doubling for doubling in range(16)):
        resource.setrlimit(resource.RLIMIT_AS, (process_bytes("VmSize") + spare, limits[1]))
        try:
            actual = results(name, batch)
        except (MemoryError, RuntimeError) as error:
            assert is_out_of_memory(error), error
            errors.append(str(error))
            actual = None
        finally:
            resource.setrlimit(resource.RLIMIT_AS, limits)
        assert_same(name, results(name, small), small_expected)
        if actual is not None:
            assert_same(name, actual, expected)
            return errors
    raise AssertionError(f"{name} never succeeded: {errors[-1]}")


def starve_every_operator():
    lk.set_num_threads(2)
    arrays, small = random_batch(3, 300_007), random_batch(3, 8)
    return {
        f"{name} {kind}": on_a_new_thread(starve, name, arrays.as_kind(kind), small.as_kind(kind))
        for name in OPERATORS
        for kind in ("array", "autograd")
    }


@pytest.mark.linux
def test_under_an_address_space_limit_a_call_raises_and_the_next_works():
    errors = call_in_child(starve_every_operator, **FRUGAL)
    assert errors["softmax array"] and errors["softmax autograd"]
    # The library's own workspace ran out too, and not only the frameworks' outputs.
    assert any("bad_alloc" in message for messages in errors.values() for message in messages)
