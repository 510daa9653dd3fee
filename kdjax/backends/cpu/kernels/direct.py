"""Any window and stride, as a product of a block of patches with the weights."""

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
from kdjax.backends.cpu.kernels.vectors import (
    LANES,
    ROWS,
    Floats,
    copy,
    inlined,
    load,
    routine,
    splat,
    store,
)
from kdjax.backends.cpu.plan import Plan


@routine
def forward(plan: Plan, buffers: Buffers, task: int) -> None:
    """The weights are (panels, window × inputs, panel)."""
    depth, panel = _depth(plan), plan.panel
    sums, room = buffers.scratch, buffers.scratch + ROWS * panel
    group, slab = divmod(task, parts(plan.outputs, plan.output_slab))
    first, last = share(group, plan.span, plan.batch * plan.out_height * plan.out_width)
    low, high = share(slab, plan.output_slab, plan.outputs)
    for start in range(first, last, plan.block):
        count = min(plan.block, last - start)
        patches = _patches(plan, buffers.x, start, count, room)
        turns = (high - low) // panel * parts(count, ROWS)
        soon_x, soon_result = _next_block(plan, buffers.x, buffers.result, start, turns)
        turn = 0
        for channel in range(low, high, panel):
            weights = buffers.other + channel * depth, panel
            for top in range(0, count, ROWS):
                fetch_next(soon_x, turn)
                fetch_next(soon_result, turn)
                turn += 1
                rows = patches + top * depth, depth, 1
                multiply((sums, panel), rows, weights, (ROWS, depth, panel), 0)
                for row in range(min(ROWS, count - top)):
                    pixel = _place(plan, start + top + row)
                    for lane in range(0, panel, LANES):
                        found = load(sums + (row * panel + lane))
                        finish(plan, buffers, pixel, channel + lane, found)


@routine
def gradient(plan: Plan, buffers: Buffers, task: int) -> None:
    """It is (groups of pixels, panels, window × inputs in whole tiles, panel)."""
    depth, panel = _depth(plan), plan.panel
    rows = parts(depth, ROWS) * ROWS
    group, slab = divmod(task, parts(plan.outputs, plan.output_slab))
    first, last = share(group, plan.span, plan.batch * plan.out_height * plan.out_width)
    low, high = share(slab, plan.output_slab, plan.outputs)
    for start in range(first, last, plan.block):
        count = min(plan.block, last - start)
        patches = _patches(plan, buffers.x, start, count, buffers.scratch)
        turns = (high - low) // panel * rows // ROWS
        soon_x, soon_errors = _next_block(plan, buffers.x, buffers.other, start, turns)
        turn, adds = 0, int(start > first)
        for channel in range(low, high, panel):
            sums = buffers.result + (group * plan.outputs + channel) * rows
            errors = buffers.other + (start * plan.outputs + channel), plan.outputs
            for top in range(0, rows, ROWS):
                fetch_next(soon_x, turn)
                fetch_next(soon_errors, turn)
                turn += 1
                columns = patches + top, 1, depth
                multiply((sums + top * panel, panel), columns, errors, (ROWS, count, panel), adds)


@routine
def _next_block(plan: Plan, x: Floats, y: Floats, start: int, turns: int) -> Any:
    """Roughly the inputs and outputs that the block after this one is the first to touch."""
    start = start + plan.block
    inputs = plan.height * plan.width
    outputs = plan.out_height * plan.out_width
    first = start * inputs // outputs + plan.window_height // 2 * plan.width
    return (
        in_turns(x + first * plan.inputs, plan.block * inputs // outputs * plan.inputs, turns),
        in_turns(
            y + _place(plan, start) * plan.outputs,
            plan.block * plan.outputs * (plan.spacing == 1),
            turns,
        ),
    )


@inlined
def _place(plan: Plan, pixel: int) -> int:
    if plan.spacing == 1:
        return pixel
    line, column = divmod(pixel, plan.out_width)
    return plan.first_pixel + (line * plan.spacing * plan.out_width + column) * plan.spacing


@inlined
def _depth(plan: Plan) -> int:
    return plan.window_height * plan.window_width * plan.inputs


@routine
def _patches(plan: Plan, x: Floats, start: int, count: int, room: Floats) -> Floats:
    """A row for each of `count` output pixels. A whole tile past their end may still be read."""
    depth, pixels = _depth(plan), plan.batch * plan.out_height * plan.out_width
    same_size = plan.out_height == plan.height and plan.out_width == plan.width
    is_pointwise = depth == plan.inputs and plan.stride == 1 and same_size
    if is_pointwise and plan.top == 0 and plan.left == 0 and start + count + ROWS <= pixels:
        return x + start * depth

    run, pitch = plan.window_width * plan.inputs, plan.width * plan.inputs
    # Whole vectors are copied where they can be: what spills over is written again afterwards.
    last_corner = (plan.batch * plan.height - plan.window_height + 1) * pitch - run - LANES
    line, column = divmod(start, plan.out_width)
    image, row = divmod(line, plan.out_height)
    for patch in range(count):
        top, left = row * plan.stride - plan.top, column * plan.stride - plan.left
        corner = (image * plan.height + top) * pitch + left * plan.inputs
        has_all_rows = 0 <= top <= plan.height - plan.window_height
        if has_all_rows and 0 <= left <= plan.width - plan.window_width and corner <= last_corner:
            for tap in range(plan.window_height):
                target, source = room + (patch * depth + tap * run), x + (corner + tap * pitch)
                for index in range(0, run, LANES):
                    store(target + index, load(source + index))
        else:
            _clipped_patch(plan, x + corner, top, left, room + patch * depth)
        column += 1
        if column == plan.out_width:
            column, row = 0, row + 1
            if row == plan.out_height:
                row, image = 0, image + 1
    return room


@routine
def _clipped_patch(plan: Plan, corner: Floats, top: int, left: int, patch: Floats) -> None:
    run = plan.window_width * plan.inputs
    before = min(max(-left, 0), plan.window_width) * plan.inputs
    inside = max(min(plan.width - left, plan.window_width) * plan.inputs - before, 0)
    for index in range(0, _depth(plan), LANES):
        store(patch + index, splat(0.0))
    for tap in range(max(-top, 0), min(plan.height - top, plan.window_height)):
        source = corner + tap * plan.width * plan.inputs
        copy(patch + (tap * run + before), source + before, inside)
