"""Chooses a convolution's kernel, plans its work and checks every size that it will trust."""

import functools
import math
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from kdjax.backends.cpu.calls import (
    PASS_FLOPS,
    TASKS,
    Window,
    call,
    in_vectors,
    parts,
    plan_for,
    share,
)
from kdjax.backends.cpu.plan import FAR, LINE, NEAR, Kernel, Plan, registers

PARTIAL_VALUES = 2**21  # in all tasks' parts of one gradient
SLAB = 64  # channels on each side, whose sums at Winograd's 36 points fit in the cache


def kernel_for(window: Window, inputs: int, outputs: int) -> Kernel:
    """It does not depend on the batch, so that neither does an example's result."""
    if window.depthwise:
        return Kernel.DEPTHWISE
    # With fewer channels, or a smaller map, Winograd's transforms cost more than they save.
    is_worth_it = min(inputs, outputs) >= 8 and min(window.out) >= 3
    is_winograd = (window.size, window.stride, window.spacing) == ((3, 3), 1, 1) and is_worth_it
    return Kernel.WINOGRAD if is_winograd else Kernel.DIRECT


def prepare(weights: Any, window: Window) -> Any:
    """HWIO weights as their kernel reads them, in NumPy or JAX as they are."""
    kernel, weights = kernel_for(window, *weights.shape[2:]), in_vectors(weights)
    if kernel is Kernel.DEPTHWISE:
        return weights
    panel = _panel(weights.shape[-1])
    if kernel is Kernel.DIRECT:
        return weights.reshape(-1, weights.shape[-1] // panel, panel).swapaxes(0, 1)
    weights = in_vectors(weights, axis=2)
    by_panel = weights.reshape(9, weights.shape[2], -1, panel).transpose(2, 0, 1, 3)
    return _TO_POINTS @ by_panel.reshape(len(by_panel), 9, -1)


def ending(bias: np.ndarray, low: float = -np.inf, high: float = np.inf) -> np.ndarray:
    """What is added to each channel before any shortcut, and the limits that come after."""
    return np.concatenate([in_vectors(bias), [low, high]], dtype=np.float32)


@functools.partial(jax.jit, static_argnums=(4, 5))
def forward(
    x: jax.Array,
    weights: jax.Array,
    end: jax.Array,
    shortcut: jax.Array | None,
    window: Window,
    outputs: int,
) -> jax.Array:
    """A convolution, in float32.

    Args:
        x: shape (batch, height, width, inputs).
        weights: from `prepare`.
        end: from `ending`.
        shortcut: None, or what is added to the result before the limits.
        window: where the windows lie.
        outputs: the result's channels.

    Returns:
        Shape (batch, *window.out, outputs).
    """
    assert window.depthwise or window.spacing == 1
    x, plan = _forward_plan(x, weights, end, window, outputs)
    shape = (plan.batch, *window.out, plan.outputs)
    if shortcut is not None:
        chex.assert_shape(shortcut, (*shape[:-1], outputs))
        shortcut, plan = in_vectors(shortcut), plan._replace(has_shortcut=1)
    added = end if shortcut is None else shortcut
    return call(plan, shape, x=x, other=weights, ending=end, shortcut=added)[0][..., :outputs]


def interleaved(x: jax.Array, kinds: dict[tuple[int, int], tuple[jax.Array, Window]]) -> jax.Array:
    """Several dense convolutions of `x` in one map, each at its own row and column of every cell.

    The windows agree in their `out` and `spacing`, which is a cell's side. Other pixels are zero.
    """
    ((out, side, outputs),) = {(one.out, one.spacing, w.shape[-1]) for w, one in kinds.values()}
    end = jnp.asarray(ending(np.zeros(outputs)))
    shape = len(x), out[0] * side, out[1] * side, len(end) - 2
    result = None if len(kinds) == side**2 else jnp.zeros(shape, jnp.float32)
    for (row, column), (weights, window) in kinds.items():
        chex.assert_scalar_in(max(row, column), 0, side - 1)
        weights = prepare(weights, window)
        given, plan = _forward_plan(x, weights, end, window, outputs)
        plan = plan._replace(first_pixel=row * shape[2] + column)
        begun: Any = {} if result is None else {"shortcut": result, "over": "shortcut"}
        result, _ = call(plan, shape, x=given, other=weights, ending=end, **begun)
    assert result is not None
    return result[..., :outputs]


def _forward_plan(
    x: jax.Array, weights: jax.Array, end: jax.Array, window: Window, outputs: int
) -> tuple[jax.Array, Plan]:
    kernel, x, plan = _start(x, outputs, window)
    pixels, rows = plan.batch * math.prod(window.out), registers().rows
    depth = math.prod(window.size) * (1 if window.depthwise else plan.inputs)
    if kernel is Kernel.DEPTHWISE:
        plan = share(plan, _lines(plan), PASS_FLOPS * depth * plan.outputs * plan.out_width)
    elif kernel is Kernel.DIRECT:
        block = rows * min(max(2**14 // (rows * depth), 4), 8)
        plan = plan._replace(block=block, scratch=rows * plan.panel + block * depth + LINE)
        plan = _share_outputs(share(plan, pixels, 2 * depth * plan.outputs))
    else:
        depth, block = 36 * plan.inputs, rows * (2 if plan.inputs <= 64 else 4)
        plan = plan._replace(block=block, scratch=_winograd_scratch(block, plan.inputs, plan.panel))
        plan = _share_outputs(share(plan, _tiles(plan), 2 * depth * plan.outputs))

    chex.assert_size([weights, end], [depth * plan.outputs, plan.outputs + 2])
    return x, plan


def weight_gradient(x: jax.Array, errors: jax.Array, window: Window) -> jax.Array:
    """The gradient of `forward`'s weights, given that of its outputs."""
    inputs, outputs = x.shape[-1], errors.shape[-1]
    chex.assert_shape(errors, (len(x), *window.out, outputs))
    kernel, x, plan = _start(x, outputs, window)
    plan, errors = plan._replace(kernel=kernel + 1), in_vectors(errors)
    pixels = plan.batch * math.prod(window.out)
    taps = math.prod(window.size)
    rows = registers().rows

    def summed(plan: Plan, count: int, *shape: int) -> jax.Array:
        groups = call(plan, (parts(count, plan.span), *shape), x=x, other=errors)[0]
        # One by one: XLA hands a reduction to a library, whose threads get in the kernels' way.
        return functools.reduce(jnp.add, groups)

    if kernel is Kernel.DEPTHWISE:
        plan = share(plan, _lines(plan), PASS_FLOPS * taps * plan.outputs * plan.out_width, TASKS)
        return summed(plan, _lines(plan), *window.size, 1, plan.outputs)[..., :outputs]
    if kernel is Kernel.DIRECT:
        depth = taps * inputs
        block, whole = 128 if depth <= 512 else 64, parts(depth, rows) * rows
        plan = plan._replace(block=block, scratch=block * depth + LINE)
        plan = _share_outputs(
            share(
                plan,
                pixels,
                2 * depth * plan.outputs,
                min(TASKS, PARTIAL_VALUES // (whole * plan.outputs)),
            )
        )
        found = summed(plan, pixels, plan.outputs // plan.panel, whole, plan.panel)
        return found[:, :depth].swapaxes(0, 1).reshape(*window.size, inputs, -1)[..., :outputs]

    slabs = min(plan.inputs, SLAB), min(plan.outputs, SLAB)
    count = parts(plan.inputs, slabs[0]) * parts(plan.outputs, slabs[1])
    in_a_panel = parts(slabs[0], rows) * rows * plan.panel + registers().lanes
    totals = 36 * slabs[1] // plan.panel * in_a_panel
    plan = plan._replace(block=32, input_slab=slabs[0], output_slab=slabs[1])
    plan = share(
        plan, _tiles(plan), 72 * slabs[0] * slabs[1], min(TASKS // count, _tiles(plan) // 64)
    )
    plan = plan._replace(
        tasks=plan.tasks * count, scratch=_winograd_scratch(32, slabs[0], plan.panel) + totals
    )
    return summed(plan, _tiles(plan), 3, 3, plan.inputs, plan.outputs)[:, :, :inputs, :outputs]


def _start(x: jax.Array, outputs: int, window: Window) -> tuple[Kernel, jax.Array, Plan]:
    """The forward kernel, the inputs with as many channels as it needs, and the plan's sizes."""
    kernel = kernel_for(window, x.shape[-1], outputs)
    if window.depthwise:
        chex.assert_equal(x.shape[-1], outputs)
    x = x if kernel is Kernel.DIRECT else in_vectors(x)
    outputs += -outputs % registers().lanes
    plan = plan_for(kernel, x, window, outputs)
    return kernel, x, plan._replace(panel=_panel(outputs), output_slab=outputs)


def _panel(outputs: int) -> int:
    lanes = registers().lanes
    return lanes if outputs % (2 * lanes) else 2 * lanes


def _share_outputs(plan: Plan) -> Plan:
    """Where there are few pixels and many channels, cuts the channels too."""
    slabs = max(1, min(TASKS // (2 * plan.tasks), plan.outputs // (2 * SLAB)))
    slab = parts(plan.outputs, slabs * plan.panel) * plan.panel
    return plan._replace(output_slab=slab, tasks=plan.tasks * parts(plan.outputs, slab))


def _to_points() -> np.ndarray:
    """G ⊗ G, from a window's nine taps to Winograd's 36 points."""
    points = np.array([0, NEAR, -NEAR, FAR, -FAR])
    scales = [np.prod(point - points[points != point]) for point in points]
    along_one_axis = np.vstack([points[:, None] ** np.arange(3) / np.c_[scales], [0, 0, 1]])
    return np.kron(along_one_axis, along_one_axis).astype(np.float32)


_TO_POINTS = _to_points()


def _winograd_scratch(block: int, inputs: int, panel: int) -> int:
    """As `kernels.winograd` lays it out."""
    lanes = registers().lanes
    return 36 * lanes + parts(72, lanes) * lanes + (36 * block + 1) * (inputs + panel) + 72 * lanes


def _lines(plan: Plan) -> int:
    return plan.batch * plan.out_height


def _tiles(plan: Plan) -> int:
    return plan.batch * parts(plan.out_height, 4) * parts(plan.out_width, 4)
