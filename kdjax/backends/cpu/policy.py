"""The choices for a CPU."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from kdjax.backends.backend import Activation, Backend, Inference, Normalized, RowTerms, identity
from kdjax.backends.cpu import attention, divergence, machine_code, normalization
from kdjax.backends.cpu.freezing import freeze
from kdjax.backends.cpu.substitution import with_kernels


class Cpu(Backend):
    chunk_flops = 1e10
    inference_values = 2**20  # these two keep their arrays in the cache
    inference_tokens = 2**11
    block_logits = 2**25
    shares_host_memory = True
    takes_threads = True
    loops_any_step = False

    def compiler_options(self, *, loop: bool = False, large: bool = False) -> dict[str, Any]:
        return {
            "xla_cpu_prefer_vector_width": 512,
            # Without region analysis, a loop copies its whole state at every step.
            "xla_cpu_copy_insertion_use_region_analysis": loop,
        } | ({"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"} if large else {})

    def accelerate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return with_kernels(function, *arguments)

    def update_if(self, condition: jax.Array, update: Callable[[Any], Any], state: Any) -> Any:
        # Choosing value by value would make XLA copy the state, at five times the update's cost.
        return jax.lax.cond(condition, update, lambda same: same, state)

    def normalize(
        self,
        x: jax.Array,
        affine: tuple[jax.Array, jax.Array],
        epsilon: float,
        real: jax.Array,
        axis_name: Hashable | None = None,
        activation: Activation = identity,
        shortcut: jax.Array | None = None,
    ) -> Normalized:
        if x.ndim != 4 or axis_name is not None or not machine_code.takes(x):
            return super().normalize(x, affine, epsilon, real, axis_name, activation, shortcut)
        limits = normalization.LIMITS.get(activation)
        given = jax.tree.map(lambda one: one.astype(x.dtype), (affine, shortcut, real))
        found = normalization.normalize(x, *given, epsilon, limits or normalization.NO_LIMITS)
        outputs = found.outputs if limits else activation(found.outputs)
        return Normalized(outputs, *jax.lax.stop_gradient(found[1:]))

    def attend_causally(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, owners: jax.Array
    ) -> jax.Array:
        if not machine_code.takes(queries):
            return super().attend_causally(queries, keys, values, owners)
        shared = (x.repeat(queries.shape[2] // x.shape[2], 2) for x in (keys, values))
        mixed = attention.attend(jnp.stack([queries, *shared], 2), owners, is_causal=True)
        return mixed.reshape(queries.shape)

    def row_terms(self, logits: jax.Array) -> Callable[..., RowTerms] | None:
        return divergence.row_terms if divergence.covers(logits) else None

    def memory(self) -> int | None:
        return None  # its devices share the host's, so sharding would save none

    def freeze(
        self, function: Inference, convolves: bool, **options: Any
    ) -> Callable[[Any], Callable[[Any], Any]]:
        if not convolves or jax.device_count() > 1:
            return super().freeze(functools.partial(with_kernels, function), convolves, **options)
        return freeze(function, compiler_options=self.compiler_options(), **options)
