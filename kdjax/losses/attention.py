"""Attention transfer."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax.losses.features import clean_maps, mse_feature_loss
from kdjax.losses.rows import AxisName, Reduction


def attention_loss(
    student_features: ArrayLike,
    teacher_features: ArrayLike,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """The mean squared difference of unit(flattened channel mean of F²).

    From Zagoruyko and Komodakis, 2017. The maps are (batch, height, width, channels), of one size
    and any widths; `where` is (batch,).

    >>> float(attention_loss(jnp.ones((1, 2, 2, 3)), 2 * jnp.ones((1, 2, 2, 8))))
    0.0
    """
    student, teacher = clean_maps(student_features, teacher_features, where)
    return mse_feature_loss(
        jnp.square(student).mean(-1),
        jnp.square(teacher).mean(-1),
        where=where,
        axis_name=axis_name,
        reduction=reduction,
    )
