"""Self-attention and its gradient, through our kernel, which skips what packing masks."""

import functools
from typing import Any

import chex
import jax
import jax.numpy as jnp

from kdjax.backends.cpu import machine_code
from kdjax.backends.cpu.calls import call, in_vectors, share
from kdjax.backends.cpu.plan import Kernel, Plan, registers

Operands = dict[str, Any]


def covers(equation: Any) -> bool:
    """Whether it is a traced call of the layers' own attention, in which all tokens ask."""
    if equation.params.get("name") != "kdjax_attention":
        return False
    qkv, mixed = equation.invars[0].aval, equation.outvars[0].aval
    return qkv.ndim == 5 and qkv.shape[:2] == mixed.shape[:2] and machine_code.takes(qkv)


@functools.partial(jax.jit, static_argnames="is_causal")
def attend(
    qkv: jax.Array,
    owners: jax.Array | None = None,
    seeds: jax.Array | None = None,
    positions: jax.Array | None = None,
    rate: Any = 0.0,
    is_causal: bool = False,
) -> jax.Array:
    """As `kdjax_attention`, with the parts of its dropout one by one."""
    batch, tokens, _, heads, size = qkv.shape
    chex.assert_shape(qkv, (batch, tokens, 3, heads, size))
    places = [jnp.zeros((batch, tokens)) if one is None else one for one in (owners, positions)]
    chex.assert_shape(places, (batch, tokens))
    numbers = size**-0.5, _raw(jnp.uint32(rate * 2.0**32)), 1 / (1 - rate)
    operands = {
        "real": jnp.stack(places, 1, dtype=jnp.float32),
        "ending": jnp.array(numbers, jnp.float32),
    }
    if seeds is not None:
        chex.assert_shape(seeds, (batch, heads, tokens))
        operands["shortcut"] = _raw(seeds)
    mixed = _mix(is_causal, in_vectors(qkv.astype(jnp.float32)), operands)
    return mixed[..., :size].reshape(batch, tokens, heads * size).astype(qkv.dtype)


def _raw(bits: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(bits, jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mix(is_causal: bool, qkv: jax.Array, operands: Operands) -> jax.Array:
    shape = *qkv.shape[:2], *qkv.shape[3:]
    return _call(Kernel.ATTENTION, is_causal, qkv, operands)(shape)[0]


def _backward(
    is_causal: bool, given: tuple[jax.Array, Operands], errors: jax.Array
) -> tuple[jax.Array, None]:
    run = _call(Kernel.ATTENTION_GRADIENT, is_causal, *given)
    return run(given[0].shape, other=errors)[0], None


_mix.defvjp(lambda is_causal, *given: (_mix(is_causal, *given), given), _backward)


def _call(kernel: Kernel, is_causal: bool, qkv: jax.Array, operands: Operands) -> Any:
    (batch, tokens, _, heads, size), (lanes, rows) = qkv.shape, registers()
    plan = Plan(kernel, batch=batch, height=heads, width=tokens, inputs=size, block=1)
    scratch = 4 * (tokens + rows + lanes + 1) * (size + lanes) + rows * size  # for a `Room`
    plan = plan._replace(scratch=scratch, has_shortcut="shortcut" in operands, is_causal=is_causal)
    plan = share(plan, batch * heads, 4 * tokens**2 * size)
    return functools.partial(call, plan, x=qkv, **operands)
