"""Batch norm in training, with the shortcut and the ReLU that follow it."""

import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from kdjax.backends.backend import Normalized
from kdjax.backends.cpu.calls import PASS_FLOPS, TASKS, call, in_vectors, parts, share
from kdjax.backends.cpu.plan import Kernel, Plan, registers

Pair = tuple[jax.Array, jax.Array]
Limits = tuple[float, float]
NO_LIMITS = -np.inf, np.inf
LIMITS: dict[Any, Limits] = {jax.nn.relu: (0, np.inf), jax.nn.relu6: (0, 6)}


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def normalize(
    x: jax.Array,
    affine: Pair,
    shortcut: jax.Array | None,
    real: jax.Array,
    epsilon: float,
    limits: Limits,
) -> Normalized:
    """As `Backend.normalize`, for maps. `real` is 1 or 0 for each."""
    return _forward(x, affine, shortcut, real, epsilon, limits)[0]


@functools.partial(jax.jit, static_argnums=(4, 5))
def _forward(
    x: jax.Array,
    affine: Pair,
    shortcut: jax.Array | None,
    real: jax.Array,
    epsilon: float,
    limits: Limits,
) -> tuple[Normalized, tuple[Any, ...]]:
    chex.assert_shape(affine, x.shape[-1:])
    chex.assert_equal_shape([x, x if shortcut is None else shortcut])
    channels, x = x.shape[-1], in_vectors(x)
    plan, lanes = _plan(Kernel.NORM, x, real, shortcut is not None), registers().lanes
    y, table = call(
        plan,
        x.shape,
        (5 * plan.inputs + lanes + plan.groups * (2 * plan.inputs + lanes),),
        x=x,
        ending=jnp.concatenate(
            [*map(in_vectors, affine), np.array([epsilon, *limits], np.float32)]
        ),
        shortcut=x if shortcut is None else in_vectors(shortcut),
        real=real,
    )
    y, mean, variance = y[..., :channels], table[:channels], table[4 * plan.inputs :][:channels]
    found = Normalized(y, mean, variance, jnp.maximum(real.sum(), 1))
    return found, (x, table, real, None if shortcut is None else y)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(
    _: float, limits: Limits, given: tuple[Any, ...], errors: Normalized
) -> tuple[Any, ...]:
    (x, table, real, summed), of_y = given, errors.outputs
    if summed is not None and limits != NO_LIMITS:
        of_y = jnp.where((limits[0] < summed) & (summed < limits[1]), of_y, 0)
    plan, channels = _plan(Kernel.NORM_GRADIENT, x, real, summed is not None), of_y.shape[-1]
    chex.assert_equal_shape([x, whole := in_vectors(of_y)])
    sums = plan.groups + 1, 2, plan.inputs
    over = "other" if summed is None else None  # a shortcut needs the errors too
    of_x, totals = call(plan, x.shape, sums, over=over, x=x, other=whole, ending=table, real=real)
    of_bias, moment = totals[-1, :, :channels]
    of_weight = moment * table[3 * plan.inputs :][:channels]
    return of_x[..., :channels], (of_weight, of_bias), None if summed is None else of_y, None


normalize.defvjp(_forward, _backward)


def _plan(kernel: Kernel, x: jax.Array, real: jax.Array, has_shortcut: bool) -> Plan:
    batch, height, width, channels = x.shape
    chex.assert_shape(real, (batch,))
    block = min(height * width, 32 if channels <= 64 else 16)
    plan = Plan(kernel, batch=batch, height=height, width=width, inputs=channels, block=1)
    plan = share(
        plan, batch * parts(height * width, block), 2 * PASS_FLOPS * block * channels, 2 * TASKS
    )
    return plan._replace(
        block=block, groups=plan.tasks, tasks=2 * plan.tasks + 1, has_shortcut=has_shortcut
    )
