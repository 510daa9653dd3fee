"""Probabilistic knowledge transfer."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax.losses.features import gram, unit
from kdjax.losses.rows import AxisName, global_batch, pair_mean

_EPSILON = 1e-7


def pkt_loss(
    student_features: ArrayLike,
    teacher_features: ArrayLike,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """The mean over B² of P·log((P + ε) / (Q + ε)), with rows of (cosine + 1)/2 scaled to sum 1.

    From Passalis and Tefas, 2018. Shapes are as in `similarity_loss`.

    >>> float(pkt_loss(jnp.eye(2), 5 * jnp.eye(2)))
    0.0
    """
    student, teacher, mask = global_batch(student_features, teacher_features, where, axis_name)

    def affinities(rows: jax.Array) -> jax.Array:
        kernel = jnp.where(mask[None], jnp.maximum(gram(unit(rows)) + 1, 0) / 2, 0)
        return kernel / jnp.maximum(kernel.sum(1, keepdims=True), _EPSILON)

    q, p = affinities(student), affinities(teacher)
    return pair_mean(p * jnp.log((p + _EPSILON) / (q + _EPSILON)), mask, axis_name)
