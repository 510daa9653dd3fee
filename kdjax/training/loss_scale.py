"""Dynamic loss scaling, which keeps float16 gradients from flushing to zero."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

GROWTH_INTERVAL = 2000


class LossScale(NamedTuple):
    scale: Any = np.float32(2**16)
    good_steps: Any = np.int32(0)

    def after(self, finite: jax.Array) -> "LossScale":
        """Halves after an overflow, and doubles after a long run without one."""
        grows = finite & (self.good_steps + 1 >= GROWTH_INTERVAL)
        scale = self.scale * jnp.where(finite, jnp.where(grows, 2.0, 1.0), 0.5)
        good_steps = jnp.where(finite & ~grows, self.good_steps + 1, 0)
        return LossScale(jnp.clip(scale, 2.0**-14, 2.0**24), good_steps)
