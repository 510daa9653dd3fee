"""GPT-2 (Radford et al., 2019) and Llama (Touvron et al., 2023), which SmolLM and Qwen2 follow."""

import functools
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pydantic import Field

from kdjax.config.fields import Count, Positive
from kdjax.data.text.sequences import IDS, POSITIONS
from kdjax.losses.linear import HiddenLogits
from kdjax.models.layers import Context, Init, Layer, LayerNorm, Linear, Outputs
from kdjax.models.layers.norm import RmsNorm
from kdjax.models.layers.transformer import Embedding

Rotation = tuple[jax.Array, jax.Array] | None
"""The cosines and sines for each token, if positions are rotary."""


class CausalBlock(nnx.Module):
    def __init__(
        self,
        layout: str,
        width: int,
        heads: tuple[int, int, int],
        hidden: int,
        norm: Any,
        init: Init,
    ) -> None:
        """`heads` are the numbers of queries' and of keys' heads, and their size."""
        is_gpt2, (queries, keys, self.head_size) = layout == "gpt2", heads
        self.norm1, self.norm2 = norm(), norm()
        self.query, self.key, self.value = (
            Linear(width, count * self.head_size, init, layout != "llama")
            for count in (queries, keys, keys)
        )
        self.proj = Linear(queries * self.head_size, width, init, is_gpt2)
        self.gate = None if is_gpt2 else Linear(width, hidden, init, False)
        self.up, self.down = (Linear(*x, init, is_gpt2) for x in ((width, hidden), (hidden, width)))

    def __call__(
        self, x: jax.Array, owners: jax.Array, rotation: Rotation, context: Context
    ) -> dict[str, jax.Array]:
        normed = self.norm1(x)
        queries, keys, values = (
            part(normed).reshape(*x.shape[:2], -1, self.head_size)
            for part in (self.query, self.key, self.value)
        )
        queries, keys = _rotated(queries, rotation), _rotated(keys, rotation)
        mixed = context.backend.attend_causally(queries, keys, values, owners)
        x += self.proj(mixed := mixed.reshape(*x.shape[:2], -1))
        units = self.up(normed := self.norm2(x))
        units = jax.nn.silu(self.gate(normed)) * units if self.gate else jax.nn.gelu(units)
        return {"layer": x + self.down(units), "heads": mixed, "units": units}


class Decoder(Layer):
    """It predicts the token after each one of some packed rows. It has no dropout.

    Its features, by layer, are `layer1`, `heads1` (what attention gives) and `units1`.
    """

    def __init__(
        self,
        num_classes: int,
        init: Init,
        layout: Literal["gpt2", "llama", "qwen2"] = "llama",
        positions: Count = 2048,
        width: Annotated[Count, Field(le=2**20)] = 256,
        depth: Annotated[Count, Field(le=1000)] = 4,
        heads: Count = 4,
        key_heads: Count | None = None,
        head_size: Annotated[Count, Field(le=2**16)] | None = None,
        hidden: Count = 1024,
        epsilon: Positive = 1e-5,
        rope_theta: Positive = 10_000,
        rope_scaling: tuple[Positive, Positive, Positive, Count] | None = None,
        tied: bool = True,
    ) -> None:
        """`rope_scaling` is Llama 3's: the factor, its low and high ends, and the first length."""
        size, is_gpt2 = head_size or width // heads, layout == "gpt2"
        if heads % (key_heads or heads) or not size or (size % 2 and not is_gpt2):
            raise ValueError("its heads must be of even size, and a multiple of its key_heads")
        norm = functools.partial(LayerNorm if is_gpt2 else RmsNorm, width, init, epsilon)
        self.words = Embedding(num_classes, width, init)
        self.positions = Embedding(positions, width, init) if is_gpt2 else None
        sizes = width, (heads, key_heads or heads, size), hidden
        self.blocks: nnx.List = nnx.List(
            [CausalBlock(layout, *sizes, norm, init) for _ in range(depth)]
        )
        self.norm, self.most_tokens = norm(), positions
        self.head = None if tied else Embedding(num_classes, width, init)
        self.frequencies = () if is_gpt2 else _frequencies(size, rope_theta, rope_scaling)

    def __call__(self, rows: jax.Array) -> Outputs:
        if rows.shape[2] > self.most_tokens:
            raise ValueError(
                f"it reads at most {self.most_tokens:,} tokens; lower data.sequence_length"
            )
        context, positions, rotation = self.context, rows[:, POSITIONS], None
        x, owners = self.words(rows[:, IDS]), (positions == 0).cumsum(1)
        if self.positions:
            x += self.positions(positions)
        else:
            angles = positions[..., None, None] * np.array([[[self.frequencies]]], np.float32)
            rotation = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)

        features: dict[str, jax.Array] = {}
        devices, blocks = context.devices, list(self.blocks)
        for number in range(len(blocks)):
            if devices and devices.shards:  # the next block is gathered while this one runs
                graph, weights = nnx.split(blocks[following := min(number + 1, len(blocks) - 1)])
                x, weights = devices.not_before(x, weights)
                blocks[following] = nnx.merge(graph, weights)
            run = functools.partial(
                blocks[number], owners=owners, rotation=rotation, context=context
            )
            found = (jax.checkpoint(run) if context.rematerialize else run)(x)
            features |= {f"{name}{number + 1}": feature for name, feature in found.items()}
            x = found["layer"]
        head = (self.head or self.words).weight[...]
        return Outputs(HiddenLogits(self.norm(x), head), features)


def _frequencies(size: int, theta: float, scaling: Any) -> tuple[float, ...]:
    frequencies = 1 / np.float32(theta) ** (np.arange(0, size, 2, dtype=np.float32) / size)
    if scaling:  # slow waves are stretched by the factor, and fast ones not at all
        factor, low, high, length = scaling
        fast = np.clip((length * frequencies / (2 * np.pi) - low) / (high - low), 0, 1)
        frequencies = frequencies * (fast + (1 - fast) / factor)
    return tuple(frequencies.tolist())


def _rotated(x: jax.Array, rotation: Rotation) -> jax.Array:
    if rotation is None:
        return x
    (cos, sin), (first, second) = rotation, jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)
