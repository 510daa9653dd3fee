"""The hardware. Nothing outside this package asks which platform it runs on.

It imports JAX only when asked for the backend, so that a command can set the allocator first.
"""

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kdjax.backends.backend import Backend


@functools.cache
def current() -> "Backend":
    """The policy for the platform that JAX runs on."""
    import jax

    from kdjax.backends.backend import Backend

    if (platform := jax.default_backend()) != "cpu":
        return Backend(platform)
    from kdjax.backends.cpu.policy import Cpu

    return Cpu(platform)
