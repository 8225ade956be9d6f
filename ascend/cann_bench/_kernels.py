"""The Triton kernels. `_plan.py` explains tiles, lines, jobs and the three layouts.

A run of classes is summarised, for each position, by four float32 statistics:

    peak    the largest logit
    others  sum(exp(x - peak)) - 1, kept without the 1 so that a confident row keeps its tiny loss
    weight  sum(p), where p is the target's probability: one-hot for a label
    gap     sum(p * (peak - x))

The loss is then gap + weight * log1p(others).
"""

import triton
import triton.language as tl

# No peak is lower than this, so that a tile of -inf gives exp(-inf) = 0 rather than NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def _load_tile(
    corner: tl.tensor,
    position_stride: tl.tensor,
    class_stride: tl.tensor,
    positions_left: tl.tensor,
    classes_left: tl.tensor,
    padding: tl.constexpr,
    layout: tl.constexpr,
    tile_positions: tl.constexpr,
    tile_classes: tl.constexpr,
) -> tl.tensor:
    """In float32. The classes are the last axis for "rows", and otherwise the first."""
    if layout == "packed":
        flat = tl.arange(0, tile_positions * tile_classes)
        values = tl.load(corner + flat, flat < positions_left * tile_classes, padding)
        tile = tl.trans(tl.reshape(values.to(tl.float32), (tile_positions, tile_classes)))
    else:
        position = tl.expand_dims(tl.arange(0, tile_positions), 1 if layout == "rows" else 0)
        lane = tl.expand_dims(tl.arange(0, tile_classes), 0 if layout == "rows" else 1)
        offsets = position.to(tl.int64) * position_stride + lane.to(tl.int64) * class_stride
        inside = (position < positions_left) & (lane < classes_left)
        tile = tl.load(corner + offsets, inside, padding).to(tl.float32)
    return tile


@triton.jit
def _label_stats(
    shifted: tl.tensor, label: tl.tensor, axis: tl.constexpr, tile_classes: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A comparison picks the label's logit, so no address ever depends on a label."""
    lane = tl.expand_dims(tl.arange(0, tile_classes).to(tl.float32), 1 - axis)
    is_label = lane == tl.expand_dims(label, axis)
    gap = 0.0 - tl.sum(tl.where(is_label, shifted, 0.0), axis)
    weight = tl.where((label >= 0.0) & (label < tile_classes), 1.0, 0.0)
    # The loss is tiny only if the label is the peak, and the term in brackets is then exactly 0.
    others = tl.sum(tl.where(is_label, 0.0, tl.exp(shifted)), axis)
    return others + (weight * tl.exp(0.0 - gap) - 1.0), weight, gap


@triton.jit
def _soft_stats(
    shifted: tl.tensor, probabilities: tl.tensor, axis: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    gap = 0.0 - tl.sum(tl.where(probabilities == 0.0, 0.0, probabilities * shifted), axis)
    is_peak = shifted == 0.0
    ties = tl.sum(tl.where(is_peak, 1.0, 0.0), axis) - 1.0
    others = tl.sum(tl.where(is_peak, 0.0, tl.exp(shifted)), axis) + ties
    return others, tl.sum(probabilities, axis), gap


@triton.jit
def _merge(
    peak: tl.tensor,
    others: tl.tensor,
    weight: tl.tensor,
    gap: tl.tensor,
    new_peak: tl.tensor,
    new_others: tl.tensor,
    new_weight: tl.tensor,
    new_gap: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Rescales the statistics with the lower peak to the higher one, and adds them."""
    rises = new_peak > peak
    distance = tl.abs(new_peak - peak)
    lower_sum = (1.0 + tl.where(rises, others, new_others)) * tl.exp(0.0 - distance)
    lower_weight = tl.where(rises, weight, new_weight)
    return (
        tl.where(rises, new_peak, peak),
        tl.where(rises, new_others, others) + lower_sum,
        weight + new_weight,
        gap + new_gap + tl.where(lower_weight == 0.0, 0.0, lower_weight * distance),
    )


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """For small x this is the series of 2 atanh(x / (2 + x)), whose next term is below 3e-9."""
    z = x / (2.0 + x)
    square = z * z
    series = z * (2.0 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7))))
    return tl.where(tl.abs(x) < 0.25, series, tl.log(1.0 + x))


@triton.jit
def position_losses(
    input: tl.tensor,
    target: tl.tensor,
    out: tl.tensor,
    stats: tl.tensor,
    partials: tl.tensor,
    jobs: tl.tensor,
    splits: tl.tensor,
    classes: tl.tensor,
    split_classes: tl.tensor,
    input_class_stride: tl.tensor,
    target_class_stride: tl.tensor,
    length: tl.tensor,
    input_stride: tl.tensor,
    target_stride: tl.tensor,
    out_stride: tl.tensor,
    input_line_stride: tl.tensor,
    target_line_stride: tl.tensor,
    out_line_stride: tl.tensor,
    more_axes: tl.constexpr,
    ignore_index: tl.constexpr,
    stores_losses: tl.constexpr,
    phase: tl.constexpr,
    layout: tl.constexpr,
    tile_positions: tl.constexpr,
    tile_classes: tl.constexpr,
) -> None:
    """Writes each program's sum of losses and count of positions to `partials`.

    The phase "whole" does that from the logits. If the classes are split among programs, "split"
    only writes `stats`, and "merge" goes on from them. A count is NaN after a bad label.
    """
    is_soft: tl.constexpr = target.dtype.element_ty.is_floating()
    axis: tl.constexpr = 1 if layout == "rows" else 0
    axes: tl.constexpr = tl.constexpr(more_axes)  # The interpreter passes a bare tuple.
    position = tl.arange(0, tile_positions)
    zeros = tl.zeros((tile_positions,), tl.float32)
    total, excess, count = zeros, zeros, zeros
    line_tiles = (length + tile_positions - 1) // tile_positions
    for job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        tile = job // splits if phase == "split" else job
        first_class = job % splits * split_classes if phase == "split" else 0
        line = tl.cast(tile // line_tiles, tl.int64)
        start = tl.cast(tile % line_tiles, tl.int64) * tile_positions
        left = tl.minimum(length - start, tile_positions).to(tl.int32)
        input_at, target_at = start * input_stride, start * target_stride
        out_at = start * out_stride
        for i in tl.static_range(len(axes.value)):
            size, input_step, target_step, out_step = axes.value[i]
            input_at += line % size * input_step
            target_at += line % size * target_step
            out_at += line % size * out_step
            line //= size
        input_at += line * input_line_stride
        target_at += line * target_line_stride
        out_at += line * out_line_stride

        # Labels and positions are compared as floats, since integers are compared one at a time.
        counts = position.to(tl.float32) < left.to(tl.float32)
        if not is_soft:
            ids = tl.load(
                target + target_at + position.to(tl.int64) * target_stride, position < left, 0
            )
            label = ids.to(tl.float32)
            if ignore_index > -(2**24) and ignore_index < 2**24:
                counts = counts & (label != ignore_index)
            else:
                counts = counts & (ids != tl.full((tile_positions,), ignore_index, tl.int64))

        peak, others, weight, gap = zeros + LOWEST, zeros - 1.0, zeros, zeros
        if phase == "merge":
            for split in range(splits):
                saved = stats + (tile * splits + split) * 4 * tile_positions + position
                peak, others, weight, gap = _merge(
                    peak, others, weight, gap,
                    tl.load(saved),
                    tl.load(saved + tile_positions),
                    tl.load(saved + 2 * tile_positions),
                    tl.load(saved + 3 * tile_positions),
                )  # fmt: skip
        else:
            last_class = tl.minimum(first_class + split_classes, classes)
            for at in range(first_class, last_class, tile_classes):
                logits = _load_tile(
                    input + input_at + tl.cast(at, tl.int64) * input_class_stride,
                    input_stride, input_class_stride, left, classes - at, float("-inf"),
                    layout, tile_positions, tile_classes,
                )  # fmt: skip
                new_peak = tl.maximum(tl.max(logits, axis), LOWEST)
                shifted = logits - tl.expand_dims(new_peak, axis)
                if is_soft:
                    probabilities = _load_tile(
                        target + target_at + tl.cast(at, tl.int64) * target_class_stride,
                        target_stride, target_class_stride, left, classes - at, 0.0,
                        layout, tile_positions, tile_classes,
                    )  # fmt: skip
                    new_others, new_weight, new_gap = _soft_stats(shifted, probabilities, axis)
                else:
                    new_others, new_weight, new_gap = _label_stats(
                        shifted, label - at, axis, tile_classes
                    )
                peak, others, weight, gap = _merge(
                    peak, others, weight, gap, new_peak, new_others, new_weight, new_gap
                )

        if phase == "split":
            saved = stats + job * 4 * tile_positions + position
            tl.store(saved, peak)
            tl.store(saved + tile_positions, others)
            tl.store(saved + 2 * tile_positions, weight)
            tl.store(saved + 3 * tile_positions, gap)
        else:
            one = zeros + 1.0
            if not is_soft:
                one = tl.where((label >= 0.0) & (label < classes), one, float("nan"))
            loss = tl.where(counts, one * (gap + weight * _log1p(others)), 0.0)
            count += tl.where(counts, one, 0.0)
            if stores_losses:
                tl.store(out + out_at + position.to(tl.int64) * out_stride, loss, position < left)
            else:
                # Kahan's summation, since one lane may add up tens of thousands of losses.
                term = loss - excess
                raised = total + term
                excess = tl.where(tl.abs(raised) < float("inf"), (raised - total) - term, 0.0)
                total = raised
    if phase != "split":
        tl.store(partials + tl.program_id(0), tl.sum(total))
        tl.store(partials + tl.num_programs(0) + tl.program_id(0), tl.sum(count))


@triton.jit
def reduce_losses(
    partials: tl.tensor,
    out: tl.tensor,
    programs: tl.tensor,
    is_mean: tl.constexpr,
    cores: tl.constexpr,
) -> None:
    program = tl.arange(0, cores)
    total = tl.sum(tl.load(partials + program, program < programs, 0.0))
    if is_mean:
        total = total / tl.sum(tl.load(partials + programs + program, program < programs, 0.0))
    tl.store(out, total)
