"""The GIL is released while a kernel runs, as another thread's progress shows."""

import functools
import gc
import importlib
import sys
import threading
import time

import logitkit as lk
from child_process import call_in_child
from logitkit import _definition, _operator
from operator_calls import KINDS, OPERATORS, gradients, random_batch

# The system need not wake the watcher in time, so a call is repeated until it does.
MOST_ATTEMPTS = 20_000


def watch(function):
    def watched(*arguments, **keywords):
        return function(*arguments, **keywords)

    return watched


class Watcher(threading.Thread):
    """Notices when it gets to run while the main thread is inside a watched function.

    The interpreter is told not to switch threads by itself, so that happens only if the function
    lets go of the lock. Python code that the function calls back does not count.
    """

    has_run = False

    def run(self):
        inside = watch(None).__code__
        while True:
            if sys._current_frames()[threading.main_thread().ident].f_code is inside:
                self.has_run = True
            time.sleep(1e-4)

    def runs_during(self, call, attempts=MOST_ATTEMPTS):
        self.has_run = False
        for _ in range(attempts):
            call()
            if self.has_run:
                return True
        return False


def watch_the_extension():
    """Watches the native functions of every operator, those of backward operators included."""
    importlib.import_module("logitkit._torch.registry")
    for found in gc.get_objects():
        if type(found) is _definition.Definition:
            found.call, found.run = watch(found.call), watch(found.run)
        elif type(found) is _operator.Operator:
            found.native = watch(found.native)


def hold_the_lock_then_rest():
    watch(sum)(range(100_000))
    time.sleep(1e-3)


def watch_every_operator():
    """For each call, whether the watcher ran during it."""
    watch_the_extension()
    lk.set_num_threads(1)
    sys.setswitchinterval(1000)
    watcher = Watcher(daemon=True)
    watcher.start()
    found = {"control": watcher.runs_during(hold_the_lock_then_rest, attempts=20)}
    arrays = random_batch(64, 4099)
    for name, operator in OPERATORS.items():
        for kind in KINDS:
            batch = arrays.as_kind(kind)
            found[f"{name} {kind}"] = watcher.runs_during(functools.partial(operator.call, batch))
            backward = functools.partial(gradients, operator.call(batch), batch, retain_graph=True)
            # The fused loss has its gradients already, so its backward runs no kernel.
            if backward() and name != "linear_cross_entropy":
                found[f"{name} backward"] = watcher.runs_during(backward)
    return found


def test_another_thread_runs_during_every_kernel():
    found = call_in_child(watch_every_operator)
    assert not found.pop("control")
    assert {"cross_entropy backward", "embedding backward", "softmax backward"} < set(found)
    assert [call for call, has_run in found.items() if not has_run] == []
