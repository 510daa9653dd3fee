"""Self-attention within each text of a packed row, and its gradient.

The weights of a few queries are held at a time, with a row for each key. So a softmax goes down
the columns, a vector at a time, and the weights never leave the cache.
"""

import math
from typing import NamedTuple

from kdjax.backends.cpu.kernels.tile import Buffers, multiply, parts, share
from kdjax.backends.cpu.kernels.vectors import (
    LANES,
    ROWS,
    Floats,
    clear,
    copy,
    exponential,
    if_kept,
    inlined,
    larger,
    load,
    routine,
    splat,
    store,
)
from kdjax.backends.cpu.plan import Kernel, Plan

PANEL = 2 * LANES  # queries


class Room(NamedTuple):
    """The scratch, for one head of one text. Those with a row for each key end in whole tiles."""

    keys: Floats
    values: Floats
    of_keys: Floats
    of_values: Floats
    weights: Floats
    of_weights: Floats
    seeds: Floats
    turned: Floats
    """A panel of queries or of errors, with a row for each channel."""
    sums: Floats


@routine
def attend(plan: Plan, buffers: Buffers, task: int) -> None:
    """Gives the outputs, or with their gradient in `other`, that of `x`.

    `x` is (batch, tokens, 3, heads, size), where the plan's `width`, `height` and `inputs` are the
    tokens, heads and size. `real` has each row's owners and then its positions. The ending is the
    queries' scale, and dropout's threshold and scale. `shortcut` has dropout's seeds, if any.
    """
    tokens = plan.width
    for pair in range(*share(task, plan.span, plan.batch * plan.height)):
        row, head = divmod(pair, plan.height)
        owners, start = buffers.real + 2 * row * tokens, 0
        for end in range(1, tokens + 1):
            if end == tokens or owners[end] != owners[start]:
                _text(plan, buffers, row, head, start, end - start)
                start = end


@routine
def _text(plan: Plan, buffers: Buffers, row: int, head: int, start: int, length: int) -> None:
    size, inner, room = plan.inputs, plan.height * plan.inputs, _room(plan, buffers.scratch, length)
    token, pitch = row * plan.width + start, 3 * inner
    in_x, in_outputs = token * pitch + head * size, token * inner + head * size
    seeds = buffers.shortcut + ((row * plan.height + head) * plan.width + start)
    positions = buffers.real + ((2 * row + 1) * plan.width + start)
    _copy_rows((room.keys, size), (buffers.x + (in_x + inner), pitch), length, size)
    _copy_rows((room.values, size), (buffers.x + (in_x + 2 * inner), pitch), length, size)

    if plan.kernel == Kernel.ATTENTION_GRADIENT:
        clear(room.of_keys, 2 * parts(length, ROWS) * ROWS * size)  # and of the values
    for first in range(0, length, PANEL):
        count, queries = min(PANEL, length - first), (buffers.x + (in_x + first * pitch), pitch)
        if plan.has_shortcut:
            copy(room.seeds, seeds + first, count)
        seen = min(length, parts(first + count, ROWS) * ROWS) if plan.is_causal else length
        by_query, by_key = (count, seen, size), (seen, count, size)
        _compare(room.weights, room.keys, queries, room.turned, by_key)
        for key in range(first + 1, seen if plan.is_causal else 0):
            for query in range(min(key - first, count)):
                room.weights[key * PANEL + query] = -math.inf
        _softmax(room.weights, seen, count, buffers.ending[0])
        if plan.kernel == Kernel.ATTENTION:
            _drop(plan, buffers, room.weights, room.seeds, positions, seen, count)
            _sum(room.sums, (room.weights, 1, PANEL), (room.values, size), by_query, 0)
            target = buffers.result + (in_outputs + first * inner), inner
        else:
            errors = buffers.other + (in_outputs + first * inner), inner
            _compare(room.of_weights, room.values, errors, room.turned, by_key)
            _drop(plan, buffers, room.of_weights, room.seeds, positions, seen, count)
            _through_softmax(room.of_weights, room.weights, seen, count, buffers.ending[0])
            _drop(plan, buffers, room.weights, room.seeds, positions, seen, count)
            _sum(room.of_values, (room.weights, PANEL, 1), errors, by_key, 1)
            _sum(room.of_keys, (room.of_weights, PANEL, 1), queries, by_key, 1)
            _sum(room.sums, (room.of_weights, 1, PANEL), (room.keys, size), by_query, 0)
            target = buffers.result + (in_x + first * pitch), pitch
        _copy_rows(target, (room.sums, size), count, size)

    if plan.kernel == Kernel.ATTENTION_GRADIENT:
        of_keys = buffers.result + (in_x + inner)
        _copy_rows((of_keys, pitch), (room.of_keys, size), length, size)
        _copy_rows((of_keys + inner, pitch), (room.of_values, size), length, size)


@inlined
def _room(plan: Plan, start: Floats, length: int) -> Room:
    rows = parts(length, ROWS) * ROWS
    wide, narrow = rows * plan.inputs, rows * PANEL
    weights = start + 4 * wide
    turned = weights + (2 * narrow + PANEL)
    return Room(
        start,
        start + wide,
        start + 2 * wide,
        start + 3 * wide,
        weights,
        weights + narrow,
        weights + 2 * narrow,
        turned,
        turned + plan.inputs * PANEL,
    )


@routine
def _compare(
    out: Floats, keys: Floats, few: tuple[Floats, int], turned: Floats, shape: tuple[int, int, int]
) -> None:
    """out = keys @ few.T. The shape is the rows of each, and their size."""
    length, count, size = shape
    if count < PANEL:
        clear(turned, size * PANEL)
    for query in range(count):
        for channel in range(size):
            turned[channel * PANEL + query] = few[0][query * few[1] + channel]
    multiply((out, PANEL), (keys, size, 1), (turned, PANEL), (length, size, count), 0)


@routine
def _sum(
    out: Floats,
    weights: tuple[Floats, int, int],
    rows: tuple[Floats, int],
    shape: tuple[int, int, int],
    adds: int,
) -> None:
    """As `multiply`, for rows of any number of vectors."""
    count, depth, size = shape
    for column in range(0, size, PANEL):
        tile = count, depth, size - column
        multiply((out + column, size), weights, (rows[0] + column, rows[1]), tile, adds)


@routine
def _softmax(scores: Floats, length: int, count: int, scale: float) -> None:
    for lane in range(0, count, LANES):
        peak, total = splat(-math.inf), splat(0.0)
        for at in range(lane, length * PANEL, PANEL):
            peak = larger(peak, load(scores + at))
        for at in range(lane, length * PANEL, PANEL):
            weight = exponential(scale * (load(scores + at) - peak))
            store(scores + at, weight)
            total = total + weight
        inverse = 1 / total
        for at in range(lane, length * PANEL, PANEL):
            store(scores + at, inverse * load(scores + at))


@routine
def _through_softmax(
    errors: Floats, weights: Floats, length: int, count: int, scale: float
) -> None:
    for lane in range(0, count, LANES):
        mean = splat(0.0)
        for at in range(lane, length * PANEL, PANEL):
            mean = mean + load(weights + at) * load(errors + at)
        for at in range(lane, length * PANEL, PANEL):
            store(errors + at, scale * load(weights + at) * (load(errors + at) - mean))


@routine
def _drop(
    plan: Plan,
    buffers: Buffers,
    weights: Floats,
    seeds: Floats,
    positions: Floats,
    length: int,
    count: int,
) -> None:
    threshold, scale = splat(buffers.ending[1]), splat(buffers.ending[2])
    for key in range(length if plan.has_shortcut else 0):
        for lane in range(0, count, LANES):
            at = weights + (key * PANEL + lane)
            store(at, if_kept(load(seeds + lane), int(positions[key]), threshold, scale * load(at)))


@routine
def _copy_rows(
    target: tuple[Floats, int], source: tuple[Floats, int], rows: int, size: int
) -> None:
    for row in range(rows):
        for at in range(0, size, LANES):
            store(target[0] + (row * target[1] + at), load(source[0] + (row * source[1] + at)))
