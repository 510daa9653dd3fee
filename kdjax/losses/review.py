"""ReviewKD's loss on one level."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax.losses.features import average_pool, clean_features
from kdjax.losses.rows import AxisName, row_mean


def review_loss(
    student_features: ArrayLike,
    teacher_features: ArrayLike,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """The weighted mean of the squared error at full size and pooled to 4, 2 and 1.

    From Chen et al., 2021. Only sizes below the map's count, each at half the weight of the one
    before. Both maps are (batch, height, width, channels); `where` is (batch,).

    >>> float(review_loss(jnp.zeros((1, 4, 4, 2)), jnp.ones((1, 4, 4, 2))))
    1.0
    """
    student, teacher = clean_features(student_features, teacher_features, where)
    chex.assert_rank(student, 4)
    chex.assert_equal_shape([student, teacher])
    error = student - teacher
    scales = [error] + [average_pool(error, (n, n)) for n in (4, 2, 1) if n < error.shape[1]]
    weights = 0.5 ** jnp.arange(len(scales), dtype=jnp.float32)
    errors = jnp.stack([jnp.square(scale).mean((1, 2, 3)) for scale in scales], axis=-1)
    return row_mean(jnp.average(errors, axis=-1, weights=weights), where, axis_name)
