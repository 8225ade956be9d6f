"""The interpreter exits with status 0 while daemon threads are inside calls."""

from child_process import run_python

# Python ends a daemon thread only when it next asks for the lock. This object is destroyed while
# the interpreter finalizes, and gives every thread the time to ask.
PRELUDE = """
import sys, threading, time

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.5)

sys.modules["slow_exit"] = SlowExit()

def keep_calling(*calls):
    def loop(call):
        call()
        started.wait()
        while True:
            call()

    started = threading.Barrier(len(calls) + 1)
    for call in calls:
        call()  # Imports what it needs.
    for call in calls:
        threading.Thread(target=loop, args=[call], daemon=True).start()
    started.wait()
    time.sleep(0.1)
"""


def assert_exits_quietly(code):
    done = run_python(PRELUDE + code, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    assert (done.returncode, done.stderr) == (0, "")


def test_with_arrays_in_kernels_callbacks_and_errors():
    assert_exits_quietly("""
import numpy as np
import logitkit as lk

logits, ids = np.zeros((256, 512), np.float32), np.zeros(256, np.int64)

def fail():
    try:
        lk.cross_entropy(logits, ids - 1)
    except lk.IndexError:
        pass

keep_calling(
    lambda: lk.softmax(logits),
    lambda: lk.masked_select(logits, logits == 0),
    lambda: lk.linear_cross_entropy(logits, logits, ids),
    fail,
)
""")


def test_with_tensors_backward_and_collectives(tmp_path):
    assert_exits_quietly(f"""
import atexit, os

# Before the imports, so that it runs after torch's exit functions.
atexit.register(lambda: lk.linear_cross_entropy(logits, logits, ids))

import torch
import logitkit as lk

os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", world_size=1, rank=0)
logits, ids = torch.zeros(256, 512, requires_grad=True), torch.zeros(256, dtype=torch.int64)
shard = {{"vocab_start": 0, "vocab_size": 512}}
# gloo's own threads sometimes abort if they free a tensor during the exit, whoever called them.
torch.distributed.all_gather = lambda parts, own, group: parts[0].copy_(own)

keep_calling(
    lambda: lk.sample(logits),
    lambda: lk.embedding(ids, logits),
    lambda: torch.autograd.grad(lk.cross_entropy(logits, ids), logits),
    lambda: lk.linear_cross_entropy(logits, logits, ids),
    lambda: lk.distributed.vocab_parallel_cross_entropy(logits, ids, **shard),
)
""")


def test_an_exit_function_may_still_call_and_wait_for_a_thread():
    assert_exits_quietly("""
import atexit

@atexit.register  # Before the import, so that it runs after the library's own.
def finish():
    may_start.set()
    worker.join()
    assert found == [1] and lk.argmax([1.0, 0.0]) == 0

import logitkit as lk

may_start, found = threading.Event(), []
worker = threading.Thread(
    target=lambda: may_start.wait() and found.append(lk.index([0, 1], 1)), daemon=True
)
worker.start()
""")
