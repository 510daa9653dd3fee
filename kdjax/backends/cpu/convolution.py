"""A convolution and its gradients, through our kernels."""

import functools
import itertools
from typing import Any

import jax
import numpy as np

from kdjax.backends.cpu import convolution_plans as plans
from kdjax.backends.cpu import machine_code
from kdjax.backends.cpu.calls import Window


def window_of(equation: Any) -> Window | None:
    """For a traced convolution that the kernels cover: channels last, dense or depthwise."""
    if equation.primitive is not jax.lax.conv_general_dilated_p:
        return None
    params = equation.params
    x, weights, y = (one.aval for one in equation.invars + equation.outvars)
    groups, strides = params["feature_group_count"], params["window_strides"]
    is_covered = (
        tuple(params["dimension_numbers"]) == ((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))
        and {*params["lhs_dilation"], *params["rhs_dilation"], params["batch_group_count"]} == {1}
        and strides[0] == strides[1]
        and (groups == 1 or groups == x.shape[-1] == y.shape[-1])
        and machine_code.takes(x, y)
    )
    if not is_covered:
        return None
    (top, _), (left, _) = params["padding"]
    return Window(weights.shape[:2], strides[0], (int(top), int(left)), y.shape[1:3], groups > 1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def convolve(x: jax.Array, weights: jax.Array, window: Window) -> jax.Array:
    return _plain(x, weights, window)


@functools.partial(jax.jit, static_argnums=2)
def _plain(x: jax.Array, weights: jax.Array, window: Window) -> jax.Array:
    outputs = weights.shape[-1]
    return plans.forward(
        x, plans.prepare(weights, window), plans.ending(np.zeros(outputs)), None, window, outputs
    )


@functools.partial(jax.jit, static_argnums=0)
def _backward(
    window: Window, given: tuple[jax.Array, jax.Array], errors: jax.Array
) -> tuple[jax.Array, jax.Array]:
    x, weights = given
    return _input_gradient(errors, weights, window, x.shape), plans.weight_gradient(
        x, errors, window
    )


convolve.defvjp(lambda x, weights, window: (convolve(x, weights, window), (x, weights)), _backward)


def _input_gradient(
    errors: jax.Array, weights: jax.Array, window: Window, shape: tuple[int, ...]
) -> jax.Array:
    """It is a convolution too, by the weights turned round."""
    stride, (_, height, width, _) = window.stride, shape
    if window.depthwise:
        top, left = (size - 1 - pad for size, pad in zip(window.size, window.before, strict=True))
        turned = Window(window.size, 1, (top, left), (height, width), True, spacing=stride)
        return _plain(errors, weights[::-1, ::-1], turned)

    # At stride 2 there is one for each of the four kinds of pixel, by the taps that reach it.
    kinds, out = {}, (-(-height // stride), -(-width // stride))
    for row, column in itertools.product(range(stride), repeat=2):
        rows, top = divmod(row + window.before[0], stride)
        columns, left = divmod(column + window.before[1], stride)
        if (taps := weights[top::stride, left::stride][::-1, ::-1].swapaxes(2, 3)).size:
            size = len(taps), taps.shape[1]
            before = size[0] - 1 - rows, size[1] - 1 - columns
            kinds[row, column] = taps, Window(size, 1, before, out, spacing=stride)
    return plans.interleaved(errors, kinds)[:, :height, :width]
