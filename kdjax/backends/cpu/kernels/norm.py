"""Batch norm in training. Groups of pixels are summed, and then one task joins their sums for the
second pass."""

import math
from typing import Any

from kdjax.backends.cpu.kernels.tile import Buffers, parts, share
from kdjax.backends.cpu.kernels.vectors import (
    LANES,
    Floats,
    add_to,
    clamp,
    clear,
    fetch,
    if_below,
    inlined,
    load,
    routine,
    splat,
    square_root,
    store,
)
from kdjax.backends.cpu.plan import AHEAD, Plan


@routine
def forward(plan: Plan, buffers: Buffers, task: int) -> None:
    """The ending has the weights and the biases, then epsilon and the activation's limits.

    The totals start with a table, whose rows are means, scales, biases, 1 / deviation and
    variances. A vector follows, of 1 / count and the limits.
    """
    if task < plan.groups:
        _observe(plan, buffers, task)
    elif task == plan.groups:
        _tabulate(plan, buffers)
    else:
        _apply(plan, buffers, _second_pass(plan, task))


@inlined
def _moments(plan: Plan, buffers: Buffers, group: int) -> Floats:
    """A group's means, variances and count."""
    return buffers.totals + (5 * plan.inputs + LANES + group * (2 * plan.inputs + LANES))


@routine
def _observe(plan: Plan, buffers: Buffers, task: int) -> None:
    channels = plan.inputs
    totals = _moments(plan, buffers, task)
    clear(totals, 2 * channels + 1)
    for block in range(*share(task, plan.span, _blocks(plan))):
        image, start, end = _block(plan, block)
        if not buffers.real[image]:
            continue
        pixels = (end - start) // channels
        totals[2 * channels] += pixels
        part = pixels / totals[2 * channels]
        for channel in range(0, channels, LANES):
            fetch(buffers.x + (end + channel * pixels), pixels * LANES)
            # Measured from a value of their own, the squares lose no digits to a large mean.
            origin, total, squares = load(buffers.x + (start + channel)), splat(0.0), splat(0.0)
            for at in range(start + channel, end, channels):
                distance = load(buffers.x + at) - origin
                total, squares = total + distance, squares + distance * distance
            offset = 1 / pixels * total
            _join(
                totals + channel,
                channels,
                origin + offset,
                1 / pixels * squares - offset * offset,
                part,
            )


@routine
def _tabulate(plan: Plan, buffers: Buffers) -> None:
    channels = plan.inputs
    joined = _moments(plan, buffers, 0)
    table = buffers.totals
    ending = buffers.ending
    count, given, numbers = joined[2 * channels], ending + 2 * channels, table + 5 * channels
    for group in range(1, plan.groups):
        theirs = _moments(plan, buffers, group)
        more = theirs[2 * channels]
        count += more
        for channel in range(0, channels if more else 0, LANES):
            mean, variance = load(theirs + channel), load(theirs + (channels + channel))
            _join(joined + channel, channels, mean, variance, more / count)
    for channel in range(0, channels, LANES):
        variance, column = load(joined + (channels + channel)), table + channel
        inverse = 1 / square_root(given[0] + variance)
        store(column, load(joined + channel))
        store(column + channels, inverse * load(ending + channel))
        store(column + 2 * channels, load(ending + (channels + channel)))
        store(column + 3 * channels, inverse)
        store(column + 4 * channels, variance)
    numbers[0], numbers[1], numbers[2] = 1 / max(count, 1.0), given[1], given[2]


@routine
def _apply(plan: Plan, buffers: Buffers, group: int) -> None:
    channels, x, shortcut, result = plan.inputs, buffers.x, buffers.shortcut, buffers.result
    low, high = splat(buffers.totals[5 * channels + 1]), splat(buffers.totals[5 * channels + 2])
    for block in range(*share(group, plan.span, _blocks(plan))):
        _, start, end = _block(plan, block)
        for pixel in range(start, end, channels):
            fetch(x + (pixel + AHEAD), channels)
            fetch(result + (pixel + AHEAD), channels)
            for channel in range(0, channels, LANES):
                column, at = buffers.totals + channel, pixel + channel
                y = (load(x + at) - load(column)) * load(column + channels) + load(
                    column + 2 * channels
                )
                store(
                    result + at,
                    clamp(y + load(shortcut + at) if plan.has_shortcut else y, low, high),
                )


@inlined
def _second_pass(plan: Plan, task: int) -> int:
    """The task's group. It goes backwards, to start with what is still in the cache."""
    return 2 * plan.groups - task


@inlined
def _join(moments: Floats, channels: int, mean: Any, variance: Any, part: float) -> None:
    """Adds values that make up `part` of all so far (Chan, Golub and LeVeque, 1979)."""
    gap, before = mean - load(moments), load(moments + channels)
    add_to(moments, part * gap)
    store(moments + channels, (1 - part) * (before + part * gap * gap) + part * variance)


@routine
def gradient(plan: Plan, buffers: Buffers, task: int) -> None:
    """Of the inputs. The last totals are Σ error and Σ error × (x − mean), for each channel.

    The ending is `forward`'s table. The limits count only where there was no shortcut.
    """
    channels, x = plan.inputs, buffers.x
    joined, numbers = buffers.totals + plan.groups * 2 * channels, buffers.ending + 5 * channels
    if task == plan.groups:
        clear(joined, 2 * channels)
        for group in range(plan.groups):
            for index in range(0, 2 * channels, LANES):
                add_to(joined + index, load(buffers.totals + (group * 2 * channels + index)))
        return

    is_summing, low, high = task < plan.groups, splat(numbers[1]), splat(numbers[2])
    if plan.has_shortcut:
        low, high = splat(-math.inf), splat(math.inf)
    totals = buffers.totals + task * 2 * channels
    if is_summing:
        clear(totals, 2 * channels)
    for block in range(
        *share(task if is_summing else _second_pass(plan, task), plan.span, _blocks(plan))
    ):
        image, start, end = _block(plan, block)
        pixels, weight = (end - start) // channels, buffers.real[image] * numbers[0]
        for channel in range(0, channels, LANES):
            soon = end + channel * pixels
            fetch(x + soon, pixels * LANES)
            fetch(buffers.other + soon, pixels * LANES)
            ending = buffers.ending + channel
            mean, scale, bias = load(ending), load(ending + channels), load(ending + 2 * channels)
            if is_summing:
                total = moment = splat(0.0)
                for at in range(start + channel, end, channels):
                    centred = load(x + at) - mean
                    error = _between(low, centred * scale + bias, high, load(buffers.other + at))
                    total, moment = total + error, moment + error * centred
                add_to(totals + channel, total)
                add_to(totals + (channels + channel), moment)
            else:
                shift = weight * load(joined + channel)
                inverse = load(ending + 3 * channels)
                slope = weight * load(joined + (channels + channel)) * inverse * inverse
                for at in range(start + channel, end, channels):
                    centred = load(x + at) - mean
                    error = _between(low, centred * scale + bias, high, load(buffers.other + at))
                    store(buffers.result + at, scale * (error - shift - slope * centred))


@inlined
def _between(low: Any, value: Any, high: Any, error: Any) -> Any:
    return if_below(low, value, if_below(value, high, error))


@inlined
def _blocks(plan: Plan) -> int:
    return plan.batch * parts(plan.height * plan.width, plan.block)


@inlined
def _block(plan: Plan, block: int) -> tuple[int, int, int]:
    """Its image, and its start and end in floats."""
    pixels = plan.height * plan.width
    image, part = divmod(block, parts(pixels, plan.block))
    start, end = share(part, plan.block, pixels)
    return image, (image * pixels + start) * plan.inputs, (image * pixels + end) * plan.inputs
