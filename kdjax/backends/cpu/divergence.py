"""Cross-entropy and KL of wide logits with their gradient, through our kernel."""

import math

import chex
import jax
import jax.numpy as jnp

from kdjax.backends.backend import RowTerms
from kdjax.backends.cpu import machine_code
from kdjax.backends.cpu.calls import PASS_FLOPS, call, share
from kdjax.backends.cpu.plan import ROW_SUMS, Kernel, Plan, registers

FEWEST_LOGITS, NARROWEST = 2**22, 2**8  # below either, XLA's own form is as fast


def covers(logits: jax.Array) -> bool:
    is_wide = NARROWEST <= logits.shape[-1] <= 2**24  # so that a float holds any label
    return machine_code.takes(logits) and is_wide and logits.size >= FEWEST_LOGITS


def row_terms(
    student: jax.Array,
    teacher: jax.Array,
    labels: jax.Array,
    counted: jax.Array,
    weights: tuple[jax.Array, jax.Array],
    temperature: jax.Array,
) -> RowTerms:
    """As `Backend.row_terms`."""
    chex.assert_equal_shape([student, teacher])
    *leading, width = student.shape
    plan = Plan(Kernel.DIVERGENCE, batch=math.prod(leading), width=width, block=1)
    plan = plan._replace(scratch=3 * width + 4 * registers().lanes)
    facts = labels.clip(0, width - 1), counted, weights[0], weights[1] * temperature
    gradient, sums = call(
        share(plan, plan.batch, 3 * PASS_FLOPS * width),
        student.shape,
        (*leading, ROW_SUMS),
        x=student.astype(jnp.float32),
        other=teacher.astype(jnp.float32),
        real=jnp.stack([fact.astype(jnp.float32) for fact in facts], -1),
        ending=jnp.reshape(1 / temperature, 1),
    )
    plain, ours, theirs, cross, chosen = jnp.unstack(sums, axis=-1)
    divergence = cross / (theirs * temperature) + jnp.log(ours / theirs)
    return RowTerms(jnp.log(plain) - chosen, jnp.square(temperature) * divergence, gradient)
