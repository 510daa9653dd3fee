"""A dense layer."""

import jax
import jax.numpy as jnp
from flax import nnx

from kdjax.models.layers.base import Init
from kdjax.models.layers.functions import by_channel


class Linear(nnx.Module):
    """The weight is (outputs, inputs), whose gradient XLA's CPU backend computes twice as fast."""

    def __init__(self, inputs: int, outputs: int, init: Init, bias: bool = True) -> None:
        self.weight = nnx.Param(init.uniform((outputs, inputs), inputs**-0.5))
        self.bias = nnx.Param(init.uniform((outputs,), inputs**-0.5)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = jnp.einsum("...i,oi->...o", x, self.weight[...])
        return y if self.bias is None else y + by_channel(self.bias[...], y)
