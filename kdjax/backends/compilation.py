"""Keeps compiled programs between runs."""

import contextlib
import warnings

import jax
from jax.experimental.compilation_cache import compilation_cache

from kdjax import cache
from kdjax.errors import KdjaxError


def keep_compilations() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up already.

    Not on several hosts, where only the first writes to it: all must compile, or none.
    """
    if (
        jax.config.values["jax_compilation_cache_dir"] is None
        and not jax.distributed.is_initialized()
    ):
        folder = cache.folder("compiled")
        cache.evict(folder, 2**31)  # JAX's own eviction fails for good after one ill-timed kill
        # An entry that cannot be written or read only costs its compiling.
        warnings.filterwarnings("ignore", "Error (writing|reading) persistent compilation cache")
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        compilation_cache.reset_cache()  # it may have decided already that it is off


def keep_compilations_if_possible() -> None:
    """Like `keep_compilations`, for a deployed model, which may have no writable cache."""
    with contextlib.suppress(KdjaxError):
        keep_compilations()
