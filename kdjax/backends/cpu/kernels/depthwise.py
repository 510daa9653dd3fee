"""One window for each channel, of any size and stride: convolutions, and max pooling."""

import math

from kdjax.backends.cpu.kernels.tile import Buffers, finish, parts, share
from kdjax.backends.cpu.kernels.vectors import (
    LANES,
    add_to,
    clear,
    fetch,
    if_below,
    inlined,
    larger,
    load,
    routine,
    splat,
    store,
)
from kdjax.backends.cpu.plan import AHEAD, Plan


@routine
def forward(plan: Plan, buffers: Buffers, task: int) -> None:
    """The weights are (window height, window width, channels). A task is some lines of outputs."""
    channels, x, weights = plan.inputs, buffers.x, buffers.other
    for line in range(*share(task, plan.span, plan.batch * plan.out_height)):
        top, top_tap, rows = _rows(plan, line)
        for column in range(plan.out_width):
            left, left_tap, columns = _columns(plan, column)
            fetch(
                x + ((top + (rows - 1) * plan.width + left) * channels + AHEAD),
                plan.stride * channels,
            )
            fetch(buffers.result + ((line * plan.out_width + column) * channels + AHEAD), channels)
            # Three vectors at a time keep the multipliers busy. Past the end, the last is repeated.
            for a in range(0, channels, 3 * LANES):
                b, c = min(a + LANES, channels - LANES), min(a + 2 * LANES, channels - LANES)
                of_a = of_b = of_c = splat(0.0)
                for row in range(rows):
                    pixel = x + (top + row * plan.width + left) * channels
                    tap = (
                        weights
                        + (top_tap + row * plan.spacing * plan.window_width + left_tap) * channels
                    )
                    for _ in range(columns):
                        of_a = of_a + load(pixel + a) * load(tap + a)
                        of_b = of_b + load(pixel + b) * load(tap + b)
                        of_c = of_c + load(pixel + c) * load(tap + c)
                        pixel, tap = pixel + channels, tap + plan.spacing * channels
                finish(plan, buffers, line * plan.out_width + column, a, of_a)
                finish(plan, buffers, line * plan.out_width + column, b, of_b)
                finish(plan, buffers, line * plan.out_width + column, c, of_c)


@routine
def gradient(plan: Plan, buffers: Buffers, task: int) -> None:
    """It is (groups of lines, window height, window width, channels)."""
    channels, size = plan.inputs, plan.window_height * plan.window_width * plan.inputs
    totals = buffers.result + task * size
    clear(totals, size)
    for line in range(*share(task, plan.span, plan.batch * plan.out_height)):
        top, top_tap, rows = _rows(plan, line)
        errors = buffers.other + line * plan.out_width * channels
        for tap in range(plan.window_width):
            first = parts(max(plan.left - tap, 0), plan.stride)
            last = min(parts(plan.width + plan.left - tap, plan.stride), plan.out_width)
            for row in range(rows):
                x = buffers.x + (top + row * plan.width + tap - plan.left) * channels
                sums = totals + (top_tap + row * plan.window_width + tap) * channels
                for a in range(0, channels, 3 * LANES):
                    b, c = min(a + LANES, channels - LANES), min(a + 2 * LANES, channels - LANES)
                    of_a, of_b, of_c = load(sums + a), load(sums + b), load(sums + c)
                    for column in range(first, last):
                        pixel = x + column * plan.stride * channels
                        error = errors + column * channels
                        of_a = of_a + load(pixel + a) * load(error + a)
                        of_b = of_b + load(pixel + b) * load(error + b)
                        of_c = of_c + load(pixel + c) * load(error + c)
                    store(sums + a, of_a)
                    store(sums + b, of_b)
                    store(sums + c, of_c)


@routine
def max_pool(plan: Plan, buffers: Buffers, task: int) -> None:
    channels = plan.inputs
    for line in range(*share(task, plan.span, plan.batch * plan.out_height)):
        top, _, rows = _rows(plan, line)
        for column in range(plan.out_width):
            left, _, columns = _columns(plan, column)
            for channel in range(0, channels, LANES):
                corner, most = buffers.x + ((top + left) * channels + channel), splat(-math.inf)
                for row in range(rows):
                    for step in range(columns):
                        most = larger(most, load(corner + (row * plan.width + step) * channels))
                store(
                    buffers.result + ((line * plan.out_width + column) * channels + channel), most
                )


@routine
def max_pool_gradient(plan: Plan, buffers: Buffers, task: int) -> None:
    """Each error goes to the first input that equals the output, which is given as `shortcut`."""
    channels, size = plan.inputs, plan.height * plan.width * plan.inputs
    for image in range(*share(task, plan.span, plan.batch)):
        clear(buffers.result + image * size, size)
        for line in range(image * plan.out_height, (image + 1) * plan.out_height):
            top, _, rows = _rows(plan, line)
            for column in range(plan.out_width):
                left, _, columns = _columns(plan, column)
                for channel in range(0, channels, LANES):
                    output = (line * plan.out_width + column) * channels + channel
                    most, error = load(buffers.shortcut + output), load(buffers.other + output)
                    for row in range(rows):
                        for step in range(columns):
                            at = (top + row * plan.width + left + step) * channels + channel
                            passed_on = if_below(load(buffers.x + at), most, error)
                            add_to(buffers.result + at, error - passed_on)
                            error = passed_on


@inlined
def _rows(plan: Plan, line: int) -> tuple[int, int, int]:
    """As `_inside`, counting in pixels from the start of the inputs and of the weights."""
    image, row = divmod(line, plan.out_height)
    y, tap, count = _inside(
        row * plan.stride - plan.top, plan.window_height, plan.height, plan.spacing
    )
    return (image * plan.height + y) * plan.width, tap * plan.window_width, count


@inlined
def _columns(plan: Plan, column: int) -> tuple[int, int, int]:
    return _inside(column * plan.stride - plan.left, plan.window_width, plan.width, plan.spacing)


@inlined
def _inside(start: int, window: int, size: int, spacing: int) -> tuple[int, int, int]:
    """Along one axis: the first input under a window, the tap that meets it, and their number."""
    first, end = max(start, 0), start + window
    if spacing > 1:
        first, end = parts(first, spacing), parts(end, spacing)
    return first, first * spacing - start, min(end, size) - first
