"""DIST: matching correlations and not values."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax.losses.features import inverse_norm, unit
from kdjax.losses.logits import softened, squared
from kdjax.losses.rows import AxisName, across, count_rows, masked, row_mask, row_mean


def dist_loss(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    temperature: ArrayLike = 4.0,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """T² · ((1 − mean Pearson(p, q) of rows) + (1 − mean Pearson(p, q) of classes)).

    From Huang et al., 2022. Shapes are as in `kl_div_loss`. Each class is correlated over the
    global batch, and what is constant has a correlation of 0.

    >>> logits = jnp.array([[1.0, 2.0, 4.0], [3.0, 0.0, 1.0]])
    >>> abs(round(float(dist_loss(logits, logits, 1.0)), 4))
    0.0
    """
    q, p = map(jnp.exp, softened(student_logits, teacher_logits, temperature, where))
    mask = row_mask(where, q.shape[:-1])

    def column_sum(values: jax.Array) -> jax.Array:
        return across(masked(values, mask).reshape(-1, q.shape[-1]).sum(0), axis_name)

    def centre_rows(values: jax.Array) -> jax.Array:
        return _centre(values, values.mean(-1, keepdims=True))

    def centre_columns(values: jax.Array) -> jax.Array:
        mean = column_sum(values) / count_rows(mask, axis_name)
        return _centre(values, jnp.broadcast_to(mean, values.shape))

    by_row = jnp.sum(unit(centre_rows(q)) * unit(centre_rows(p)), -1)
    q, p = centre_columns(q), centre_columns(p)
    by_class = column_sum(q * p) * inverse_norm(column_sum(q * q)) * inverse_norm(column_sum(p * p))
    return squared(temperature) * row_mean(2 - by_row - by_class.mean(), where, axis_name)


def _centre(values: jax.Array, mean: jax.Array) -> jax.Array:
    """Rounding leaves noise where all are equal, which normalising would blow up; drop it."""
    offsets = values - mean
    return offsets - jax.lax.stop_gradient(jnp.where(jnp.abs(offsets) < 1e-6 * mean, offsets, 0))
