"""Turns a plan into kernel launches, and allocates what they write."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_bench import _kernels
from cann_bench._plan import Plan, Problem


class Launch(NamedTuple):
    kernel: Any
    programs: int
    arguments: dict[str, object]


def problem_of(input: Tensor, target: Tensor, reduction: str, cores: int) -> Problem:
    return Problem(tuple(input.shape), input.stride(), target.stride(), reduction, cores)


def launches(
    problem: Problem, plan: Plan, input: Tensor, target: Tensor, out: Tensor, ignore_index: int
) -> tuple[list[Launch], Tensor]:
    """The launches that fill `out`, and their `partials`: each program's sum, then its count."""
    reduction, cores = problem.reduction, problem.cores
    line, *more_axes, last = plan.axes
    is_split = plan.splits > 1
    programs = max(1, min(cores, plan.tiles))
    partials = torch.empty(2, programs, dtype=torch.float32, device=input.device)
    stats = partials  # The kernel needs a pointer even if it has no use for it.
    if is_split:
        shape = plan.jobs, 4, plan.tile_positions
        stats = torch.empty(shape, dtype=torch.float32, device=input.device)
    arguments = {
        "input": input,
        "target": target,
        "out": out,
        "stats": stats,
        "partials": partials,
        "jobs": plan.tiles,
        "splits": plan.splits,
        "classes": input.shape[1],
        "split_classes": plan.steps * plan.tile_classes,
        "input_class_stride": input.stride(1),
        "target_class_stride": target.stride(1) if problem.is_soft else 0,
        "length": line.size,
        "input_stride": line.input,
        "target_stride": line.target,
        "out_stride": line.out,
        "input_line_stride": last.input,
        "target_line_stride": last.target,
        "out_line_stride": last.out,
        # Triton takes tuples only as constants. Contiguous and channels-last tensors have no more.
        "more_axes": tuple(map(tuple, more_axes)),
        "ignore_index": ignore_index,
        "stores_losses": reduction == "none",
        "phase": "merge" if is_split else "whole",
        "layout": plan.layout,
        "tile_positions": plan.tile_positions,
        "tile_classes": plan.tile_classes,
    }
    result = [Launch(_kernels.position_losses, programs, arguments)]
    if is_split:
        first = {**arguments, "phase": "split", "jobs": plan.jobs}
        result.insert(0, Launch(_kernels.position_losses, plan.jobs, first))
    if reduction != "none":
        totals = {"partials": partials, "out": out, "programs": programs, "cores": cores}
        result.append(Launch(_kernels.reduce_losses, 1, {**totals, "is_mean": reduction == "mean"}))
    return result, partials
