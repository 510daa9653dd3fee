"""The parts of a transformer."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

from kdjax.backends.backend import Activation
from kdjax.models.layers.base import Init
from kdjax.models.layers.dense import Linear
from kdjax.models.layers.dropout import dropped
from kdjax.models.layers.functions import by_channel, exact_gelu, softmax_rows


class SelfAttention(nnx.Module):
    def __init__(self, width: int, heads: int, init: Init, head_size: int | None = None) -> None:
        if head_size is None and width % heads:
            raise ValueError(f"its {heads} heads must divide its width, which is {width}")
        inner = heads * head_size if head_size else width
        self.qkv, self.proj = Linear(width, 3 * inner, init), Linear(inner, width, init)
        self.heads = heads

    def __call__(self, x: jax.Array, leading: int | None = None) -> jax.Array:
        """For all tokens of (batch, tokens, width), or only for the `leading` ones."""
        return self.proj(kdjax_attention(self.by_head(x), leading=leading))

    def by_head(self, x: jax.Array) -> jax.Array:
        """Queries, keys and values, of shape (batch, tokens, 3, heads, size)."""
        qkv = self.qkv(x)
        return qkv.reshape(*x.shape[:2], 3, self.heads, qkv.shape[2] // (3 * self.heads))


@functools.partial(jax.jit, static_argnames="leading")
def kdjax_attention(
    qkv: jax.Array,
    owners: jax.Array | None = None,
    dropout: tuple[jax.Array, jax.Array, float] | None = None,
    leading: int | None = None,
) -> jax.Array:
    """What the heads give, side by side. A backend's kernel knows it by this name.

    Args:
        qkv: from `SelfAttention.by_head`.
        owners: (batch, tokens), if only runs of tokens with the same owner may see each other.
        dropout: of the weights: seeds of shape (batch, heads, tokens), a number for each token of
            (batch, tokens), and the rate.
        leading: how many tokens ask, if not all.
    """
    batch, tokens, _, heads, size = qkv.shape
    queries, keys, values = (
        part.reshape(batch, tokens, heads, size).swapaxes(1, 2) for part in jnp.split(qkv, 3, 2)
    )
    scores = jnp.einsum("bhqd,bhkd->bhqk", queries[:, :, :leading] * size**-0.5, keys)
    if owners is not None:
        allowed = owners[:, :, None] == owners[:, None, :]
        scores += jnp.where(allowed, 0, -3e4).astype(scores.dtype)[:, None]  # float16 holds it
    weights = softmax_rows(scores)
    if dropout:
        seeds, numbers, rate = dropout
        weights = dropped(weights, seeds, numbers[:, None, None], rate)
    mixed = jnp.einsum("bhqk,bhkd->bhqd", weights, values)
    return mixed.swapaxes(1, 2).reshape(batch, leading or tokens, heads * size)


class FeedForward(nnx.Module):
    def __init__(
        self, width: int, hidden: int, init: Init, activation: Activation = exact_gelu
    ) -> None:
        self.fc1, self.fc2 = Linear(width, hidden, init), Linear(hidden, width, init)
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.fc2(self.units(x))

    def units(self, x: jax.Array) -> jax.Array:
        return self.activation(self.fc1(x))


class Embedding(nnx.Module):
    def __init__(self, count: int, width: int, init: Init) -> None:
        self.weight = nnx.Param(init.normal((count, width), 0.02))

    def __call__(self, ids: jax.Array) -> jax.Array:
        return self.weight[...][ids]


class LayerScale(nnx.Module):
    def __init__(self, width: int, init: Init) -> None:
        self.gamma = nnx.Param(init.constant((width,), 1e-5))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * by_channel(self.gamma[...], x)
