"""Prints each public case's tiles, programs and bytes moved on a 910B2. It needs no device."""

from torch import Tensor

from cann_bench._launches import problem_of
from cann_bench._plan import Plan, best_plan
from cases import CASES

CORES = 48


def bytes_moved(plan: Plan, logits: Tensor, labels: Tensor, reduction: str) -> int:
    """What all launches of a call read from and write to the device's memory."""
    stats = 4 * 4 * plan.jobs * plan.tile_positions if plan.splits > 1 else 0
    # Each split reads the labels, and so does the merge.
    label_reads = plan.splits + 1 if plan.splits > 1 else 1
    sums = 4 * min(plan.tiles, CORES)  # The counts are as large.
    partials = sums * (2 + {"none": 0, "sum": 1, "mean": 2}[reduction])
    out = logits.itemsize * (labels.numel() if reduction == "none" else 1)
    return logits.nbytes + label_reads * labels.nbytes + 2 * stats + partials + out


def main() -> None:
    print("| # | case | layout | tile | splits | jobs | programs | bytes moved | over the logits |")
    print("|---" * 9 + "|")
    for number, case in enumerate(CASES, 1):
        logits, labels = case.tensors("meta")
        plan = best_plan(problem_of(logits, labels, case.reduction, CORES))
        moved = bytes_moved(plan, logits, labels, case.reduction)
        print(
            f"| {number} | {case} | {plan.layout} | {plan.tile_positions} × {plan.tile_classes}"
            f" | {plan.splits} | {plan.jobs} | {min(plan.jobs, CORES)} | {moved:,}"
            f" | {moved / logits.nbytes:.3f} |"
        )


if __name__ == "__main__":
    main()
