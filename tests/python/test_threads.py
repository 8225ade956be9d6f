"""Many Python threads that call at once."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import logitkit as lk
from operator_calls import KINDS, OPERATORS, assert_same, random_batch, results, spoiled

# Enough for a kernel to share its rows among threads.
SHAPE = 64, 4099


def at_once(count, work):
    """Runs work(number, barrier) on that many threads. A failure frees those at the barrier."""
    barrier = threading.Barrier(count)

    def run(number):
        try:
            barrier.wait()
            work(number, barrier)
        except threading.BrokenBarrierError:
            pass
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(run, range(count)))


@pytest.mark.parametrize(
    ("threads", "rounds"), [(4, 1), pytest.param(32, 2, marks=pytest.mark.large)]
)
def test_callers_get_the_results_and_errors_that_they_get_alone(threads, rounds):
    # Several callers share each batch, and the batches differ, so that a mix-up shows.
    jobs = []
    for seed in range(2):
        arrays = random_batch(SHAPE[0] + seed, SHAPE[1], seed)
        jobs.append([])
        for kind in KINDS:
            good, bad = arrays.as_kind(kind), spoiled(arrays).as_kind(kind)
            for name, operator in OPERATORS.items():
                jobs[seed].append((name, good, results(name, good), bad, operator.fail(bad)))

    def work(number, _):
        own = jobs[number % 2] * rounds
        random.Random(number).shuffle(own)
        for turn, (name, good, expected, bad, error) in enumerate(own):
            if number == 0:
                lk.set_num_threads(turn % 4)
            assert OPERATORS[name].fail(bad) == error
            assert_same(name, results(name, good), expected)

    at_once(threads, work)


@pytest.mark.parametrize("kind", KINDS)
def test_each_thread_keeps_its_own_mode_and_its_own_deferred_error(kind):
    names = ["cross_entropy", "token_logprobs", "linear_cross_entropy", "embedding", "gather"]
    names += ["index", "index_select", "check_indices", "sample"]
    arrays = random_batch(*SHAPE)
    bad = spoiled(arrays).as_kind(kind)

    def work(number, barrier):
        operator, defers = OPERATORS[names[number // 2]], number % 2
        if defers:
            with lk.deferred_checks():
                operator.call(bad)
                barrier.wait()
                barrier.wait()
            with pytest.raises(lk.Error) as caught:
                lk.check()
            assert (type(caught.value), str(caught.value)) == operator.fail(bad)
        else:
            barrier.wait()
            operator.fail(bad)
            lk.check()
            barrier.wait()
        lk.check()

    at_once(2 * len(names), work)
