"""Cuts a call into tiles that fit a vector core's 192 KiB, and shares them among the cores.

A tile is some positions by some classes. Its positions lie along one axis, and a *line* is all the
positions along that axis. A *job* walks one tile's positions through the classes, or through a part
of them if there are too few tiles for the cores. Each core runs one program, which takes jobs in
turn. The plan is the one with the lowest estimated time, in one of three layouts:

    rows     The classes are adjacent in memory, and are the tile's last axis.
    columns  The class axis is strided, so the positions are the last axis.
    packed   Rows of a few classes follow each other. They are read as one run and transposed on
             the chip, where each row would otherwise be padded to 32 bytes.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

# The float32 elements of a tile. The rest of the memory holds its intermediates and the next tile.
TILE_ELEMENTS = 8192
# A position's statistics take as much memory as this many more classes would.
POSITION_ELEMENTS = 8
# 32 bytes of half-precision numbers, to which the chip pads a tile's last axis.
ALIGNMENT = 16
# If a tile's last axis is strided, the compiler pads each element, also of the intermediates.
STRIDED_PADDING = 12
# One vector instruction takes this many float32 numbers, so a shorter last axis saves no time.
VECTOR_LANES = 64
# Estimates, in the time of one element, of a step's work on the statistics and of a launch.
STEP_COST = 2048
LAUNCH_COST = 16384


class Axis(NamedTuple):
    """A size, with its strides in elements."""

    size: int
    input: int
    target: int
    out: int


class Plan(NamedTuple):
    layout: str
    axes: tuple[Axis, ...]  # The axis of the lines, and then at least one more.
    tile_positions: int
    tile_classes: int
    tiles: int
    steps: int  # Along the classes, in one job.
    splits: int  # The jobs of one tile.
    cost: int  # The estimated time of the busiest core.

    @property
    def jobs(self) -> int:
        return self.tiles * self.splits


class Problem(NamedTuple):
    """What a plan depends on. Labels have one stride fewer than the logits."""

    shape: tuple[int, ...]
    input_strides: tuple[int, ...]
    target_strides: tuple[int, ...]
    reduction: str
    cores: int

    @property
    def is_soft(self) -> bool:
        return len(self.target_strides) == len(self.shape)


@functools.lru_cache(maxsize=1024)
def best_plan(problem: Problem) -> Plan:
    return min(plans(problem), key=lambda plan: plan.cost)


def plans(problem: Problem) -> Iterator[Plan]:
    """Every plan whose tiles fit."""
    axes = _position_axes(problem)
    for i, line in enumerate(axes):
        others = axes[:i] + axes[i + 1 :] or [Axis(1, 0, 0, 0)]
        for layout in "rows", "columns", "packed":
            for positions in (1 << power for power in range(10)):
                if most_classes := _most_classes(problem, layout, line, positions):
                    plan = _plan(problem, layout, (line, *others), positions, most_classes)
                    # The compiler gives a square tile the padding of strided labels, and overflows.
                    if plan.tile_classes != positions or _padding(problem, layout, line) == (1, 1):
                        yield plan


def _position_axes(problem: Problem) -> list[Axis]:
    """Last first. Neighbours that one stride can walk become one axis."""
    sizes, inputs = problem.shape, problem.input_strides
    targets = problem.target_strides
    if problem.is_soft:
        targets = targets[:1] + targets[2:]
    sizes, inputs = sizes[:1] + sizes[2:], inputs[:1] + inputs[2:]
    axes: list[Axis] = []
    for i in reversed(range(len(sizes))):
        axis = Axis(sizes[i], inputs[i], targets[i], math.prod(sizes[i + 1 :]))
        if axis.size == 1:
            continue
        if axes and axis[1:] == tuple(axes[-1].size * stride for stride in axes[-1][1:]):
            axes[-1] = axes[-1]._replace(size=axes[-1].size * axis.size)
        else:
            axes.append(axis)
    return [Axis(0, 1, 1, 1)] if 0 in sizes else axes or [Axis(1, 1, 1, 1)]


def _padding(problem: Problem, layout: str, line: Axis) -> tuple[int, int]:
    """How much a tile swells on the chip, and how much the vectors with one entry a position do."""
    input, target = line.input, line.target
    if layout != "columns":
        input = problem.input_strides[1]
        target = problem.target_strides[1] if problem.is_soft else target
    is_tile_strided = input != 1 or (problem.is_soft and target != 1)
    are_labels_strided = not problem.is_soft and target != 1
    are_losses_strided = problem.reduction == "none" and line.out != 1
    tile = STRIDED_PADDING if is_tile_strided else 1
    vectors = STRIDED_PADDING if are_labels_strided or are_losses_strided else 1
    # Where both have the positions as their last axis, the padding of one spreads to the other.
    return (tile, vectors) if layout == "rows" else (max(tile, vectors),) * 2


def _most_classes(problem: Problem, layout: str, line: Axis, positions: int) -> int:
    """The classes that fit in a tile beside that many positions, or 0 if the layout is unfit."""
    tile_padding, vector_padding = _padding(problem, layout, line)
    elements = TILE_ELEMENTS // (2 if problem.is_soft else 1) // positions
    most = max(0, (elements - POSITION_ELEMENTS * vector_padding) // tile_padding)
    if layout == "rows":
        return most // ALIGNMENT * ALIGNMENT
    if positions < ALIGNMENT:
        return 0
    if layout == "columns":
        return most
    classes = problem.shape[1]
    runs = {(line.input, problem.input_strides[1])}
    if problem.is_soft:
        runs.add((line.target, problem.target_strides[1]))
    return classes if runs == {(classes, 1)} and classes <= min(most, ALIGNMENT - 1) else 0


def _plan(
    problem: Problem, layout: str, axes: tuple[Axis, ...], positions: int, most_classes: int
) -> Plan:
    classes, cores = problem.shape[1], problem.cores
    tiles = _ceil(axes[0].size, positions) * math.prod(axis.size for axis in axes[1:])
    splits = max(1, min(cores // max(tiles, 1), _ceil(classes, most_classes)))
    steps = _ceil(classes, splits * most_classes)
    # The steps are equal, so that 2049 classes do not cost what 4096 do.
    unit = ALIGNMENT if layout == "rows" else 1
    tile_classes = _ceil(classes, splits * steps * unit) * unit
    splits = _ceil(classes, steps * tile_classes)

    first, last = (positions, tile_classes) if layout == "rows" else (tile_classes, positions)
    tile_cost = first * max(last * _padding(problem, layout, axes[0])[0], VECTOR_LANES)
    job_cost = steps * (tile_cost + STEP_COST) + STEP_COST
    merge_cost = LAUNCH_COST + splits * STEP_COST if splits > 1 else 0
    cost = _ceil(tiles * splits, cores) * job_cost + merge_cost
    return Plan(layout, axes, positions, tile_classes, tiles, steps, splits, cost)


def _ceil(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
