"""Keeps the torch operators that logitkit calls from hanging in a forked child.

OpenMP keeps a pool of workers for each thread that calls it. A fork copies the forking thread and
its record of the pool, but not the workers, so that thread's next parallel operator waits for ever.
A new thread gets a new pool.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

from logitkit import _native

_Result = TypeVar("_Result")


def call(function: Callable[..., _Result], tensor: Tensor, *others: object) -> _Result:
    """`function(tensor, *others)`, on a new thread if torch's threads would hang on this one."""
    if not (_native.in_forked_child() and _may_hang(tensor)):
        return function(tensor, *others)
    infers, records = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def run() -> _Result:
        torch.get_num_threads()  # This gives a new thread the count that the program has set.
        with torch.inference_mode(infers), torch.set_grad_enabled(records):
            return function(tensor, *others)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _may_hang(tensor: Tensor) -> bool:
    return (
        tensor.is_cpu
        and torch.get_num_threads() > 1
        # In a child, Python calls the thread that forked the main thread.
        and threading.current_thread() is threading.main_thread()
        # A dispatch mode, such as a tracer, sees only the operators of its own thread.
        and torch._C._len_torch_dispatch_stack() == 0
    )
