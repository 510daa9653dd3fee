"""Max pooling and its gradient, through our kernels."""

import functools
import math
from typing import Any

import chex
import jax

from kdjax.backends.cpu import machine_code
from kdjax.backends.cpu.calls import PASS_FLOPS, Window, call, in_vectors, plan_for, share
from kdjax.backends.cpu.plan import Kernel


def window_of(equation: Any) -> Window | None:
    """For a traced max pooling that the kernels cover: of maps, with channels last."""
    if equation.primitive is not jax.lax.reduce_window_max_p:
        return None
    params, x, y = equation.params, equation.invars[0].aval, equation.outvars[0].aval
    size, strides, padding = (
        params[key] for key in ("window_dimensions", "window_strides", "padding")
    )
    is_covered = (
        x.ndim == 4
        and {*size[::3], *strides[::3], *params["base_dilation"], *params["window_dilation"]} == {1}
        and (*padding[0], *padding[3]) == (0, 0, 0, 0)
        and strides[1] == strides[2]
        and machine_code.takes(x, y)
    )
    before = (int(padding[1][0]), int(padding[2][0])) if is_covered else None
    return before and Window(size[1:3], strides[1], before, y.shape[1:3], depthwise=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def max_pool(x: jax.Array, window: Window) -> jax.Array:
    channels, x = x.shape[-1], in_vectors(x)
    plan = plan_for(Kernel.MAX_POOL, x, window, x.shape[-1])
    line = math.prod(window.size) * plan.out_width * plan.inputs
    plan = share(plan, plan.batch * plan.out_height, PASS_FLOPS * line)
    return call(plan, (plan.batch, *window.out, plan.inputs), x=x)[0][..., :channels]


def _forward(x: jax.Array, window: Window) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return (y := max_pool(x, window)), (x, y)


def _backward(
    window: Window, given: tuple[jax.Array, jax.Array], errors: jax.Array
) -> tuple[jax.Array]:
    channels, (x, y, errors) = errors.shape[-1], map(in_vectors, (*given, errors))
    chex.assert_shape([y, errors], (len(x), *window.out, x.shape[-1]))
    plan = plan_for(Kernel.MAX_POOL_GRADIENT, x, window, x.shape[-1])
    plan = share(plan, len(x), 2 * PASS_FLOPS * math.prod(x.shape[1:]))
    return (call(plan, x.shape, x=x, other=errors, shortcut=y)[0][..., :channels],)


max_pool.defvjp(_forward, _backward)
