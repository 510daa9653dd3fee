"""Neuron selectivity transfer."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax.losses.features import clean_maps, unit
from kdjax.losses.rows import AxisName, Reduction, row_mean


def nst_loss(
    student_features: ArrayLike,
    teacher_features: ArrayLike,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """mean k(t, t) + mean k(s, s) − 2 mean k(s, t) over channels' unit maps, k(a, b) = (a·b)².

    From Huang and Wang, 2017. Shapes are as in `attention_loss`.

    >>> float(nst_loss(jnp.zeros((1, 2, 2, 3)), jnp.ones((1, 2, 2, 8))))
    1.0
    """
    student, teacher = (unit(x, 1) for x in clean_maps(student_features, teacher_features, where))

    def kernel(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.square(jnp.einsum("bpi,bpj->bij", a, b, precision="highest")).mean((1, 2))

    rows = kernel(teacher, teacher) + kernel(student, student) - 2 * kernel(student, teacher)
    return row_mean(rows, where, axis_name, reduction)
