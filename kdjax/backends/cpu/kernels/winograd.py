"""3×3 at stride 1, as Winograd's F(4×4, 3×3): 36 products for 16 pixels, in place of 144.

A block of tiles is transformed, multiplied at each of the 36 points and transformed back while it
is in the cache (Lavin and Gray, 2016).
"""

from typing import Any

from kdjax.backends.cpu.kernels.tile import (
    Buffers,
    fetch_next,
    finish,
    in_turns,
    multiply,
    parts,
    share,
)
from kdjax.backends.cpu.kernels.transforms import evaluated, to_pixels, to_points, to_taps
from kdjax.backends.cpu.kernels.vectors import (
    LANES,
    ROWS,
    Floats,
    address_of,
    clear,
    floats_at,
    inlined,
    load,
    routine,
    store,
    words_at,
)
from kdjax.backends.cpu.plan import Plan

HALF_DONE = 36 * LANES  # floats, for one tile between its two passes
ADDRESSES = 2 * 36  # floats, which hold a 64-bit address for each of a tile's pixels


@routine
def forward(plan: Plan, buffers: Buffers, task: int) -> None:
    """The weights are (panels, 36, inputs, panel)."""
    inputs, panel = plan.inputs, plan.panel
    spread, sums, step, sum_step = _layout(plan, buffers.scratch, inputs, panel)
    group, slab = divmod(task, parts(plan.outputs, plan.output_slab))
    first, last = share(group, plan.span, _tiles(plan))
    low, high = share(slab, plan.output_slab, plan.outputs)
    for start in range(first, last, plan.block):
        count = min(plan.block, last - start)
        _spread_inputs(plan, buffers, start, count, 0, inputs, spread, step)
        turns = 36 * (high - low) // panel
        soon_x = _next_block(plan, buffers.x, start, inputs, turns)
        soon_result = _next_block(plan, buffers.result, start, plan.outputs, turns)
        soon_shortcut = _next_block(plan, buffers.shortcut, start, plan.outputs, turns)
        for channel in range(low, high, panel):
            for point in range(36):
                turn = (channel - low) // panel * 36 + point
                fetch_next(soon_x, turn)
                fetch_next(soon_result, turn)
                if plan.has_shortcut:
                    fetch_next(soon_shortcut, turn)
                weights = buffers.other + (channel * 36 + point * panel) * inputs
                tiles = spread + point * step, inputs, 1
                multiply(
                    (sums + point * sum_step, panel),
                    tiles,
                    (weights, panel),
                    (count, inputs, panel),
                    0,
                )
            _gather_outputs(plan, buffers, start, count, channel, sums, sum_step)


@routine
def gradient(plan: Plan, buffers: Buffers, task: int) -> None:
    """It is (groups of tiles, 3, 3, inputs, outputs)."""
    panel, output_slabs = plan.panel, parts(plan.outputs, plan.output_slab)
    group, slabs = divmod(task, parts(plan.inputs, plan.input_slab) * output_slabs)
    first, last = share(group, plan.span, _tiles(plan))
    start_input, end_input = share(slabs // output_slabs, plan.input_slab, plan.inputs)
    low, high = share(slabs % output_slabs, plan.output_slab, plan.outputs)
    inputs = end_input - start_input
    spread, errors, step, error_step = _layout(plan, buffers.scratch, inputs, panel)
    totals, size = errors + 36 * error_step, parts(inputs, ROWS) * ROWS * panel + LANES

    for start in range(first, last, plan.block):
        count = min(plan.block, last - start)
        _spread_inputs(plan, buffers, start, count, start_input, inputs, spread, step)
        turns = 36 * (high - low) // panel
        soon_x = _next_block(plan, buffers.x, start, plan.inputs, turns)
        soon_errors = _next_block(plan, buffers.other, start, plan.outputs, turns)
        for channel in range(low, high, panel):
            _spread_errors(plan, buffers, start, count, channel, errors, error_step)
            for point in range(36):
                turn = (channel - low) // panel * 36 + point
                if plan.inputs * plan.outputs <= 4 * inputs * (high - low):  # or most is not ours
                    fetch_next(soon_x, turn)
                    fetch_next(soon_errors, turn)
                sums = totals + turn * size, panel
                tiles = (spread + point * step, 1, inputs)
                others = (errors + point * error_step, panel)
                multiply(sums, tiles, others, (inputs, count, panel), int(start > first))

    tap = plan.inputs * plan.outputs
    for channel in range(low, high, LANES):
        panels, lane = divmod(channel - low, panel)
        for row in range(inputs):
            target = buffers.result + (
                group * 9 * tap + (start_input + row) * plan.outputs + channel
            )
            _gather_window(
                totals + (panels * 36 * size + row * panel + lane),
                size,
                buffers.scratch,
                target,
                tap,
            )


@inlined
def _layout(
    plan: Plan, scratch: Floats, inputs: int, panel: int
) -> tuple[Floats, Floats, int, int]:
    """A block's inputs and one panel's outputs, and for each the floats from point to point."""
    # The extra vector keeps the 36 points from all falling in the same few sets of the cache.
    step, output_step = plan.block * inputs + LANES, plan.block * panel + LANES
    spread = scratch + (HALF_DONE + parts(ADDRESSES, LANES) * LANES + inputs + panel)
    return spread, spread + 36 * step, step, output_step


@inlined
def _tiles(plan: Plan) -> int:
    return plan.batch * parts(plan.out_height, 4) * parts(plan.out_width, 4)


@routine
def _next_block(
    plan: Plan, maps: Floats, start: int, channels: int, turns: int
) -> tuple[Floats, int]:
    """Roughly the pixels that the block after this one is the first to touch."""
    tiles, pixels = _tiles(plan), plan.batch * plan.out_height * plan.out_width
    lines = 1 if plan.block % parts(plan.out_width, 4) == 0 else 4
    first = (start + plan.block) * pixels // tiles + lines * plan.out_width
    return in_turns(maps + first * channels, plan.block * pixels // tiles * channels, turns)


@inlined
def _corner(plan: Plan, tile: int) -> tuple[int, int, int]:
    """A tile's image, and its first row and column of outputs."""
    line, column = divmod(tile, parts(plan.out_width, 4))
    image, row = divmod(line, parts(plan.out_height, 4))
    return image, 4 * row, 4 * column


@routine
def _locate(
    scratch: Floats,
    maps: Floats,
    shape: tuple[int, int, int],
    corner: tuple[int, int, int],
    side: int,
) -> Any:
    """The addresses of a square of pixels, row by row. Those outside the map point at zeros."""
    (height, width, channels), (image, top, left) = shape, corner
    addresses, zeros = words_at(address_of(scratch + HALF_DONE)), _zeros(scratch)
    for row in range(side):
        for column in range(side):
            y, x = top + row, left + column
            pixel = maps + ((image * height + y) * width + x) * channels
            addresses[row * side + column] = address_of(
                pixel if 0 <= y < height and 0 <= x < width else zeros
            )
    return addresses


@inlined
def _zeros(scratch: Floats) -> Floats:
    return scratch + (HALF_DONE + parts(ADDRESSES, LANES) * LANES)


@routine
def _spread_inputs(
    plan: Plan,
    buffers: Buffers,
    start: int,
    count: int,
    first: int,
    channels: int,
    spread: Floats,
    step: int,
) -> None:
    half, shape = buffers.scratch, (plan.height, plan.width, plan.inputs)
    clear(_zeros(half), channels + plan.panel)
    for tile in range(count):
        image, row, column = _corner(plan, start + tile)
        pixels = _locate(
            half, buffers.x + first, shape, (image, row - plan.top, column - plan.left), 6
        )
        for channel in range(0, channels, LANES):
            for j in range(6):
                values = _pixels(pixels, j, 6, channel) + _two_more(pixels, j + 24, channel)
                _store_six(half + j * LANES, 6 * LANES, to_points(values))
            for i in range(6):
                target = spread + (6 * i * step + tile * channels + channel)
                _store_six(target, step, to_points(_load_six(half + 6 * i * LANES, LANES)))


@routine
def _spread_errors(
    plan: Plan, buffers: Buffers, start: int, count: int, first: int, spread: Floats, step: int
) -> None:
    half, shape = buffers.scratch, (plan.out_height, plan.out_width, plan.outputs)
    for tile in range(count):
        pixels = _locate(half, buffers.other + first, shape, _corner(plan, start + tile), 4)
        for lane in range(0, plan.panel, LANES):
            for j in range(4):
                _store_six(half + j * LANES, 4 * LANES, evaluated(_pixels(pixels, j, 4, lane)))
            for i in range(6):
                line = half + 4 * i * LANES
                values = (
                    load(line),
                    load(line + LANES),
                    load(line + 2 * LANES),
                    load(line + 3 * LANES),
                )
                _store_six(
                    spread + (6 * i * step + tile * plan.panel + lane), step, evaluated(values)
                )


@routine
def _gather_outputs(
    plan: Plan, buffers: Buffers, start: int, count: int, first: int, sums: Floats, step: int
) -> None:
    half = buffers.scratch
    for tile in range(count):
        image, row, column = _corner(plan, start + tile)
        for lane in range(0, plan.panel, LANES):
            for j in range(6):
                values = to_pixels(
                    _load_six(sums + (j * step + tile * plan.panel + lane), 6 * step)
                )
                for i in range(4):
                    store(half + (6 * i + j) * LANES, values[i])
            for i in range(min(4, plan.out_height - row)):
                values = to_pixels(_load_six(half + 6 * i * LANES, LANES))
                pixel = (image * plan.out_height + row + i) * plan.out_width + column
                for j in range(4):
                    if column + j < plan.out_width:
                        finish(plan, buffers, pixel + j, first + lane, values[j])


@inlined
def _gather_window(points: Floats, step: int, half: Floats, target: Floats, tap: int) -> None:
    for j in range(6):
        values = to_taps(_load_six(points + j * step, 6 * step))
        for i in range(3):
            store(half + (6 * i + j) * LANES, values[i])
    for i in range(3):
        values = to_taps(_load_six(half + 6 * i * LANES, LANES))
        for j in range(3):
            store(target + (3 * i + j) * tap, values[j])


@inlined
def _pixels(addresses: Any, first: int, step: int, channel: int) -> Any:
    """Four of a column."""
    return (
        load(floats_at(addresses[first]) + channel),
        load(floats_at(addresses[first + step]) + channel),
        load(floats_at(addresses[first + 2 * step]) + channel),
        load(floats_at(addresses[first + 3 * step]) + channel),
    )


@inlined
def _two_more(addresses: Any, first: int, channel: int) -> Any:
    return load(floats_at(addresses[first]) + channel), load(
        floats_at(addresses[first + 6]) + channel
    )


@inlined
def _load_six(at: Floats, step: int) -> Any:
    return (
        load(at),
        load(at + step),
        load(at + 2 * step),
        load(at + 3 * step),
        load(at + 4 * step),
        load(at + 5 * step),
    )


@inlined
def _store_six(at: Floats, step: int, values: Any) -> None:
    for index in range(6):
        store(at + index * step, values[index])
