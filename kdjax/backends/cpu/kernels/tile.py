"""The one matrix product that every dense kernel is made of, and what ends a forward pass."""

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kdjax.backends.cpu.kernels import vectors
from kdjax.backends.cpu.kernels.vectors import (
    LANES,
    ROWS,
    VECTOR,
    Floats,
    clamp,
    inlined,
    load,
    routine,
    splat,
    store,
)
from kdjax.backends.cpu.plan import LINE, Plan


class Buffers(NamedTuple):
    x: Floats
    other: Floats
    """The prepared weights or, for their gradient, that of the outputs."""
    ending: Floats
    """A bias for each output channel, then the least and the most that an output may be."""
    shortcut: Floats
    real: Floats
    """For each image: 1, or 0 if it is padding."""
    result: Floats
    totals: Floats
    """What a plan's groups hand on to its later tasks."""
    scratch: Floats


def _register_tile(
    width: int,
    builder: Any,
    out: Any,
    out_row: Any,
    left: Any,
    left_row: Any,
    left_step: Any,
    right: Any,
    right_step: Any,
    upcoming: Any,
    depth: Any,
    adds: Any,
) -> None:
    """ROWS by `width` vectors of sums, which stay in registers along the whole depth."""
    fused = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(VECTOR, [VECTOR] * 3), f"llvm.fmuladd.v{LANES}f32"
    )

    def at(pointer: Any, stride: Any, count: Any, offset: int = 0) -> Any:
        count = stride.type(count) if isinstance(count, int) else count
        return builder.gep(pointer, [builder.add(builder.mul(stride, count), stride.type(offset))])

    places = [(row, column) for row in range(ROWS) for column in range(width)]
    sums = {place: cgutils.alloca_once_value(builder, VECTOR(None)) for place in places}
    with builder.if_then(adds):
        for row, column in places:
            builder.store(
                vectors.read_vector(builder, at(out, out_row, row, column * LANES)),
                sums[row, column],
            )
    with cgutils.for_range(builder, depth) as step:
        weights = [
            vectors.read_vector(builder, at(right, right_step, step.index, column * LANES))
            for column in range(width)
        ]
        if width > 1:  # wide layers' weights do not fit in the cache; the next are these
            vectors.prefetch_line(builder, at(upcoming, step.index.type(LANES), step.index))
        for row, column in places:
            value = builder.load(at(at(left, left_step, step.index), left_row, row))
            operands = [
                vectors.repeat_scalar(builder, value),
                weights[column],
                builder.load(sums[row, column]),
            ]
            builder.store(builder.call(fused, operands), sums[row, column])
    for row, column in places:
        vectors.write_vector(
            builder, at(out, out_row, row, column * LANES), builder.load(sums[row, column])
        )


def _tile(width: int) -> Any:
    pointer, count = vectors.floats, types.int64
    signature = types.void(
        pointer, count, pointer, count, count, pointer, count, pointer, count, types.boolean
    )
    return vectors.instruction(signature)(functools.partial(_register_tile, width))


_narrow_tile, _wide_tile = _tile(1), _tile(2)


@routine
def multiply(
    out: tuple[Floats, int],
    left: tuple[Floats, int, int],
    right: tuple[Floats, int],
    shape: tuple[int, int, int],
    adds: int,
) -> None:
    """out = left @ right, or with `adds`, out += left @ right.

    Args:
        out: its start, and the floats from one row to the next.
        left: its start, and the floats to the next row and to the next step along the depth.
        right: its start, and the floats to the next step along the depth.
        shape: the rows, which are rounded up to whole tiles; the depth; and one panel's columns.
        adds: 0 or 1.
    """
    rows, depth, panel = shape
    for row in range(0, rows, ROWS):
        target, source = out[0] + row * out[1], left[0] + row * left[1]
        upcoming = right[0] + depth * (right[1] + row // ROWS * LANES)
        operands = target, out[1], source, left[1], left[2], right[0], right[1], upcoming
        if panel > LANES:
            _wide_tile(*operands, depth, adds)
        else:
            _narrow_tile(*operands, depth, adds)


@inlined
def finish(plan: Plan, buffers: Buffers, pixel: int, channel: int, sums: Any) -> None:
    """Stores a vector of outputs, after the bias, any shortcut and the activation."""
    place, ending = pixel * plan.outputs + channel, buffers.ending
    sums = sums + load(ending + channel)
    if plan.has_shortcut:
        sums = sums + load(buffers.shortcut + place)
    low, high = splat(ending[plan.outputs]), splat(ending[plan.outputs + 1])
    store(buffers.result + place, clamp(sums, low, high))


@inlined
def share(number: int, size: int, total: int) -> tuple[int, int]:
    """The start and end of part `number`, when `total` things are cut into parts of `size`."""
    return number * size, min(number * size + size, total)


@inlined
def parts(total: int, size: int) -> int:
    return (total + size - 1) // size


@inlined
def in_turns(start: Floats, count: int, turns: int) -> tuple[Floats, int]:
    """Floats that will soon be needed, and how many to `fetch_next` at each of `turns`."""
    return start, parts(count, turns * LINE) * LINE


@inlined
def fetch_next(soon: tuple[Floats, int], turn: int) -> None:
    """Called between products, so that waiting for memory and multiplying overlap."""
    vectors.fetch(soon[0] + turn * soon[1], soon[1])
