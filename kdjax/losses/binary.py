"""Losses for outputs that are each a yes or a no, as in multi-label classification."""

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax.losses.logits import check_temperature, squared
from kdjax.losses.rows import AxisName, Reduction, masked, row_mean


def binary_cross_entropy_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    positive_weight: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """The mean over rows and labels of −y log sigmoid(z) − (1 − y) log sigmoid(−z).

    Args:
        logits: shape (..., labels).
        labels: the same shape, from 0 to 1.
        positive_weight: multiplies the first part; a scalar, or one for each label.
        where: which rows count, of shape (...) or its leading axes. Others may hold anything.
        axis_name: under `pmap` or `shard_map`, the axis whose devices share the batch.
        reduction: `none` gives each row's loss, of shape (...), with 0 for a row that is ignored.

    >>> round(float(binary_cross_entropy_loss(jnp.zeros((1, 2)), jnp.array([[0, 1]]))), 6)
    0.693147
    """
    logits, labels = masked(logits, where), masked(labels, where)
    chex.assert_equal_shape([logits, labels])
    positive = jnp.broadcast_to(positive_weight, logits.shape) * labels * jax.nn.softplus(-logits)
    losses = positive + (1 - labels) * jax.nn.softplus(logits)
    return row_mean(losses.mean(-1), where, axis_name, reduction)


def binary_kl_loss(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    temperature: ArrayLike = 4.0,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """T² · the mean over rows and labels of KL(sigmoid(teacher/T) ‖ sigmoid(student/T)).

    The arguments are those of `kl_div_loss`. A teacher's logit may be infinite.

    >>> round(float(binary_kl_loss(jnp.zeros((1, 1)), jnp.log(jnp.array([[3.0]])), 1.0)), 5)
    0.13081
    """
    check_temperature(temperature)
    student, teacher = (masked(x, where) / temperature for x in (student_logits, teacher_logits))
    chex.assert_equal_shape([student, teacher])
    teacher = jax.lax.stop_gradient(teacher).clip(-1e4, 1e4)
    yes, no = (
        jax.nn.sigmoid(sign * teacher)
        * (jax.nn.softplus(-sign * student) - jax.nn.softplus(-sign * teacher))
        for sign in (1, -1)
    )
    return squared(temperature) * row_mean((yes + no).mean(-1), where, axis_name, reduction)
