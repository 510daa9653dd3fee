"""Functions with no weights of their own.

Those under `jit` keep their names in a trace, by which an export knows them as one operator.
"""

import functools

import jax
import jax.numpy as jnp


def by_channel(vector: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.expand_dims(vector, range(like.ndim - 1))


@jax.jit
def average_maps(x: jax.Array) -> jax.Array:
    """Each becomes a map of one pixel."""
    return x.mean((1, 2), keepdims=True)


@jax.jit
def exact_gelu(x: jax.Array) -> jax.Array:
    return x * (jax.lax.erf(x * 0.5**0.5) + 1) * 0.5


@jax.jit
def softmax_rows(x: jax.Array) -> jax.Array:
    return jax.nn.softmax(x.astype(jnp.float32)).astype(x.dtype)


@functools.partial(jax.jit, static_argnums=3)
def normalize_rows(x: jax.Array, weight: jax.Array, bias: jax.Array, epsilon: float) -> jax.Array:
    """Layer norm, in float32."""
    centred = (wide := x.astype(jnp.float32)) - wide.mean(-1, keepdims=True)
    unit = centred * jax.lax.rsqrt(epsilon + jnp.square(centred).mean(-1, keepdims=True))
    return unit.astype(x.dtype) * by_channel(weight, x) + by_channel(bias, x)
