"""Values that move over a run."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike


def ramp(progress: ArrayLike, start: float, end: float, shape: str = "linear") -> Any:
    """Moves from `start` to `end` as `progress` goes from 0 to 1, and stays there.

    `shape` is "linear" or "cosine". A JAX array, traced or not, gives a JAX array; anything else is
    computed by NumPy and starts no backend.

    >>> ramp(np.array([0, 0.5, 1, 2]), 0.1, 0.5, "cosine").round(6).tolist()
    [0.1, 0.3, 0.5, 0.5]
    """
    if shape not in ("linear", "cosine"):
        raise ValueError(f"shape must be linear or cosine, not {shape}")
    xp: Any = jnp if isinstance(progress, jax.Array) else np
    done = xp.clip(progress, 0, 1)
    if shape == "cosine":
        done = (1 - xp.cos(xp.pi * done)) / 2
    return start * (1 - done) + end * done
