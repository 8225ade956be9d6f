"""The most memory that a job holds at once."""

import ctypes
import threading

import torch

from harness import Job


def peak_bytes(job: Job, device: str) -> int:
    return (_gpu_peak_bytes if device == "cuda" else _cpu_peak_bytes)(job)


class _MallocInfo(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = [
        (name, ctypes.c_size_t)
        for name in ("arena", "a", "b", "c", "mapped", "d", "e", "in_arena", "f", "g")
    ]


def _allocated_bytes() -> int:
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    facts = mallinfo()
    return int(facts.mapped + facts.in_arena)


def _cpu_peak_bytes(job: Job) -> int:
    """The most that malloc has handed out beyond what it had before, polled while `job` runs.

    Each thread has its own workspace, so a new one starts without any.
    """
    worker = threading.Thread(target=job)
    before = peak = _allocated_bytes()
    worker.start()
    while worker.is_alive():
        peak = max(peak, _allocated_bytes())
        worker.join(0.005)
    return peak - before


def _gpu_peak_bytes(job: Job) -> int:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    job()
    return torch.cuda.max_memory_allocated() - before
