"""Dropout from a hash of what is dropped, which costs little and does not depend on packing."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from kdjax.backends.hashing import MIXERS, SPREADER


@dataclasses.dataclass(frozen=True)
class Noise:
    """A number for each row of an array, or None in inference."""

    rows: jax.Array | None = None

    def at(self, place: ArrayLike) -> "Noise":
        """Other numbers, for one place in a model."""
        return self if self.rows is None else Noise(_mixed(self.rows, jnp.uint32(place)))

    def drop(self, x: jax.Array, rate: float) -> jax.Array:
        if self.rows is None or not rate:
            return x
        return dropped(x, self.rows, jax.lax.broadcasted_iota(np.uint32, x.shape, x.ndim - 1), rate)


def dropped(x: jax.Array, rows: jax.Array, columns: jax.Array, rate: float) -> jax.Array:
    """`rows` has a seed for each row of `x`, and `columns` number its last axis."""
    kept = _mixed(rows[..., None], columns.astype(np.uint32)) >= jnp.uint32(rate * 2.0**32)
    return jnp.where(kept, x * (1 / (1 - rate)), 0)


def _mixed(state: jax.Array, number: jax.Array) -> jax.Array:
    state = state ^ (number * np.uint32(SPREADER))
    for factor, shift in MIXERS:
        state *= np.uint32(factor)
        state ^= state >> shift
    return state
