"""Batch norm, layer norm and RMS norm."""

import math

import jax
import jax.numpy as jnp
from flax import nnx

from kdjax.backends.backend import Activation, identity, standardize
from kdjax.losses.rows import row_mask
from kdjax.models.layers.base import Init, Layer
from kdjax.models.layers.functions import by_channel, normalize_rows


class BatchNorm(Layer):
    """Batch norm over the real rows of the global batch. It stores the unbiased variance."""

    momentum = 0.1
    epsilon = 1e-5

    def __init__(self, channels: int, init: Init) -> None:
        self.weight = nnx.Param(init.constant((channels,), 1))
        self.bias = nnx.Param(init.constant((channels,), 0))
        self.running_mean = nnx.BatchStat(init.constant((channels,), 0))
        self.running_var = nnx.BatchStat(init.constant((channels,), 1))
        self.use_running_average = False

    def __call__(
        self, x: jax.Array, activation: Activation = identity, shortcut: jax.Array | None = None
    ) -> jax.Array:
        """`activation(norm(x) + shortcut)`, which a backend may compute in one pass."""
        wide, affine = x.astype(jnp.float32), (self.weight[...], self.bias[...])
        if self.use_running_average:
            mean, variance = self.running_mean[...], self.running_var[...]
            y = standardize(wide, mean, variance + self.epsilon, *affine).astype(x.dtype)
            return activation(y if shortcut is None else y + shortcut)
        real, axis_name = row_mask(self.context.mask, x.shape[:1]), self.context.axis_name
        y, mean, variance, rows = self.context.backend.normalize(
            wide, affine, self.epsilon, real, axis_name, activation, shortcut
        )
        count = rows * math.prod(x.shape[1:-1])
        unbiased = variance * count / jnp.maximum(count - 1, 1)
        for running, observed in ((self.running_mean, mean), (self.running_var, unbiased)):
            running.set_value(running[...] + self.momentum * (observed - running[...]))
        return y.astype(x.dtype)


class LayerNorm(nnx.Module):
    def __init__(self, channels: int, init: Init, epsilon: float) -> None:
        self.weight = nnx.Param(init.constant((channels,), 1))
        self.bias = nnx.Param(init.constant((channels,), 0))
        self.epsilon = epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        return normalize_rows(x, self.weight[...], self.bias[...], self.epsilon)


class RmsNorm(nnx.Module):
    def __init__(self, channels: int, init: Init, epsilon: float) -> None:
        self.weight, self.epsilon = nnx.Param(init.constant((channels,), 1)), epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        unit = wide * jax.lax.rsqrt(self.epsilon + jnp.square(wide).mean(-1, keepdims=True))
        return unit.astype(x.dtype) * by_channel(self.weight[...], x)
