"""Relational knowledge distillation."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from kdjax.losses.features import gram, inverse_norm
from kdjax.losses.rows import AxisName, count_rows, global_batch, masked, pair_mean


def rkd_loss(
    student_features: ArrayLike,
    teacher_features: ArrayLike,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """25 · Huber on pairs' relative distances + 50 · Huber on the cosines of triples' angles.

    From Park et al., 2019. Shapes are as in `similarity_loss`.

    >>> round(float(rkd_loss(jnp.eye(3), 2 * jnp.eye(3) + 1)), 6)
    0.0
    """
    student, teacher, mask = global_batch(student_features, teacher_features, where, axis_name)
    distances, angles = (
        pair_mean(optax.huber_loss(ours, theirs), mask, axis_name)
        for ours, theirs in zip(_relations(student, mask), _relations(teacher, mask), strict=True)
    )
    return 25 * distances + 50 * angles


def _relations(rows: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Distances and cosines, all from one Gram matrix, which spares a (B, B, width) array."""
    # Centring changes neither, and keeps the subtraction below accurate.
    products = gram(masked(rows - rows.sum(0, keepdims=True) / count_rows(mask, None), mask))
    lengths = jnp.diag(products)[:, None] + jnp.diag(products)[None]
    squares = lengths - 2 * products
    apart = (squares > 1e-6 * lengths) & mask[:, None] & mask[None]  # less is rounding error
    squares = masked(squares, apart)
    inverse = masked(inverse_norm(squares), apart)
    distances = squares * inverse
    mean = distances.sum() / count_rows(apart, None)
    # The law of cosines, for the angle at row i between rows j and k.
    cosines = (squares[:, :, None] + squares[:, None, :] - squares[None]) / 2
    cosines = cosines * inverse[:, :, None] * inverse[:, None]
    return distances / jnp.where(mean > 0, mean, 1), cosines
