"""Similarity-preserving distillation."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax.losses.features import gram, unit
from kdjax.losses.rows import AxisName, global_batch, pair_mean


def similarity_loss(
    student_features: ArrayLike,
    teacher_features: ArrayLike,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> jax.Array:
    """‖Gs − Gt‖² / B², where G = FFᵀ of the flattened features with its rows at unit length.

    From Tung and Mori, 2019. Both sides are (batch, ...) and may differ in all but the batch, which
    is the global one; `where` is (batch,).

    >>> float(similarity_loss(jnp.zeros((2, 3)), jnp.eye(2)))
    0.5
    """
    student, teacher, mask = global_batch(student_features, teacher_features, where, axis_name)
    return pair_mean(jnp.square(unit(gram(student)) - unit(gram(teacher))), mask, axis_name)
