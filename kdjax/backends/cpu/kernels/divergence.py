"""The sums behind cross-entropy and KL, and their gradient, with each row read from memory once."""

import math
from typing import Any

from numba import types

from kdjax.backends.cpu.kernels.tile import Buffers, parts, share
from kdjax.backends.cpu.kernels.vectors import (
    LANES,
    Floats,
    address_of,
    copy,
    exponential,
    inlined,
    larger,
    load,
    routine,
    splat,
    store,
)
from kdjax.backends.cpu.plan import ROW_FACTS, ROW_SUMS, Plan

PAGE, HUGE_PAGES = 2**21, 14  # the second is Linux's advice, which other systems ignore
_advise: Any = types.ExternalFunction("madvise", types.int32(types.int64, types.int64, types.int32))


@routine
def rows(plan: Plan, buffers: Buffers, task: int) -> None:
    """`x` and `other` are the student's and the teacher's logits, and the result is the gradient.

    `real` has each row's label, whether it counts, and the slopes of its two terms. The ending is
    1/T. The totals are each row's sums of the student's exponentials at 1 and at T, of the
    teacher's, and of those times the difference of the logits, and then the label's logit.
    """
    # Faulting a fresh result in by small pages would take longer than all the rest.
    start, size = address_of(buffers.result), 4 * plan.batch * plan.width
    _advise(parts(start, PAGE) * PAGE, max(size - PAGE, 0) // PAGE * PAGE, HUGE_PAGES)
    for row in range(*share(task, plan.span, plan.batch)):
        facts, sums = buffers.real + row * ROW_FACTS, buffers.totals + row * ROW_SUMS
        if facts[1]:
            _row(plan, buffers, row * plan.width, facts, sums)
        else:
            for at in range(plan.width):
                buffers.result[row * plan.width + at] = 0
            for at in range(ROW_SUMS):
                sums[at] = 1


@routine
def _row(plan: Plan, buffers: Buffers, start: int, facts: Floats, sums: Floats) -> None:
    count, label, whole = plan.width, int(facts[0]), parts(plan.width, LANES) * LANES
    ours, theirs, softened = buffers.scratch, buffers.scratch + whole, buffers.scratch + 2 * whole
    spare, scale, floor = buffers.scratch + 3 * whole, splat(buffers.ending[0]), splat(-1e30)
    our_peak = _take(ours, buffers.x + start, count, spare)
    their_peak = _take(theirs, buffers.other + start, count, spare)
    sums[4] = ours[label] - our_peak

    plain, student, teacher, cross = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    for at in range(0, whole, LANES):
        own = larger(load(ours + at) - splat(our_peak), floor)
        other = larger(load(theirs + at) - splat(their_peak), floor)
        at_one, q, p = exponential(own), exponential(scale * own), exponential(scale * other)
        plain, student, teacher = plain + at_one, student + q, teacher + p
        cross = cross + p * (other - own)
        store(ours + at, at_one)
        store(softened + at, q)
        store(theirs + at, p)
    sums[0], sums[1] = _total(plain, spare), _total(student, spare)
    sums[2], sums[3] = _total(teacher, spare), _total(cross, spare)

    result = buffers.result + start
    hard, up, down = facts[2] / sums[0], facts[3] / sums[1], facts[3] / sums[2]
    for at in range(0, whole, LANES):
        slope = hard * load(ours + at) + up * load(softened + at) - down * load(theirs + at)
        store(result + at if at + LANES <= count else spare, slope)
    copy(result + (count - count % LANES), spare, count % LANES)
    result[label] -= facts[2]


@inlined
def _take(target: Floats, source: Floats, count: int, spare: Floats) -> float:
    """Copies a row, fills its last vector with −inf, and gives its largest value."""
    peaks, even = splat(-math.inf), count - count % LANES
    for at in range(0, even, LANES):
        store(target + at, load(source + at))
        peaks = larger(load(source + at), peaks)
    if even < count:
        store(target + even, splat(-math.inf))
        copy(target + even, source + even, count - even)
        peaks = larger(load(target + even), peaks)
    store(spare, peaks)
    peak = spare[0]
    for lane in range(LANES):
        peak = spare[lane] if spare[lane] > peak or math.isnan(spare[lane]) else peak
    return peak


@inlined
def _total(vector: Any, spare: Floats) -> float:
    store(spare, vector)
    total = 0.0
    for lane in range(LANES):
        total += spare[lane]
    return total
