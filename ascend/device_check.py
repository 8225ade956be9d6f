"""Runs the public cases on an NPU, and times them beside torch_npu. It prints a Markdown report."""

import functools
import importlib
import statistics
import sys
import time
from collections.abc import Callable

import torch
from torch.nn import functional

from cases import CASES, Case, golden_loss, meets_thresholds, relative_errors


def microseconds(call: Callable[[], object], device: str, calls: int) -> float:
    """The median of five rounds of queued calls. It includes the host's time, if that is longer."""
    synchronize = torch.get_device_module(device).synchronize
    rounds = []
    for _ in range(5):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        rounds.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(rounds)


def measure(case: Case, device: str, calls: int) -> tuple[bool, str]:
    """Whether the case meets the thresholds, and its cells of the table."""
    from cann_bench import cross_entropy_loss

    logits, labels = case.tensors()
    golden = golden_loss(logits, labels, case.reduction, case.ignore_index)
    ours, theirs = (
        functools.partial(
            function,
            logits.to(device),
            labels.to(device),
            reduction=case.reduction,
            ignore_index=case.ignore_index,
        )
        for function in (cross_entropy_loss, functional.cross_entropy)
    )
    loss = ours().cpu()
    passes, (mere, mare) = meets_thresholds(loss, golden), relative_errors(loss, golden)
    our_time, their_time = (microseconds(call, device, calls) for call in (ours, theirs))
    return passes, (
        f"{'passed' if passes else 'FAILED'} | {mere:.1e} | {mare:.1e} | {our_time:.1f}"
        f" | {their_time:.1f} | {their_time / our_time:.2f}× | {logits.nbytes / our_time / 1e3:.0f}"
    )


def report(cases: list[Case], device: str, calls: int) -> bool:
    """Whether all cases pass. One that fails to compile or run does not stop the others."""
    print("| # | case | result | MERE | MARE | ours, µs | torch_npu, µs | speed-up | GB/s |")
    print("|---" * 9 + "|")
    results = []
    for number, case in enumerate(cases, 1):
        try:
            passes, cells = measure(case, device, calls)
        except Exception as error:
            passes, cells = False, f"FAILED: {' '.join(repr(error).split())}"
        print(f"| {number} | {case} | {cells} |", flush=True)
        results.append(passes)
    return all(results)


def main() -> None:
    try:
        torch_npu, triton = map(importlib.import_module, ["torch_npu", "triton"])
    except ImportError as error:
        sys.exit(f"This needs an Ascend NPU, with CANN, torch_npu and triton-ascend: {error}.")
    if not torch_npu.npu.is_available():
        sys.exit("torch_npu finds no NPU.")
    print(
        f"{torch_npu.npu.get_device_name()}, torch {torch.__version__},"
        f" torch_npu {torch_npu.__version__}, Triton {triton.__version__}\n"
    )
    sys.exit(0 if report(CASES, "npu", calls=50) else 1)


if __name__ == "__main__":
    main()
