"""Soft losses that are divergences between p = softmax(teacher/T) and q = softmax(student/T)."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax.losses.logits import kl, scaled, softened, squared
from kdjax.losses.rows import AxisName, Reduction, row_mean


def kl_div_loss(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    temperature: ArrayLike = 4.0,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """T² · the mean over rows of KL(p ‖ q) (Hinton et al., 2015).

    Args:
        student_logits: shape (..., classes), of any float type. −inf excludes a class.
        teacher_logits: the same shape. No gradient reaches it.
        temperature: a positive scalar, which may be traced.
        where: which rows count, of shape (...) or its leading axes. Others may hold anything.
        axis_name: under `pmap` or `shard_map`, the axis whose devices share the batch.
        reduction: `none` gives each row's loss, of shape (...), with 0 for a row that is ignored.

    >>> student, teacher = jnp.zeros((1, 2)), jnp.log(jnp.array([[3.0, 1.0]]))
    >>> round(float(kl_div_loss(student, teacher, 1.0)), 5)
    0.13081
    """
    student, teacher = scaled(student_logits, teacher_logits, temperature, where)
    return squared(temperature) * row_mean(kl(teacher, student), where, axis_name, reduction)


def reverse_kl_loss(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    temperature: ArrayLike = 4.0,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """T² · the mean over rows of KL(q ‖ p), which seeks the teacher's modes. As `kl_div_loss`.

    >>> student, teacher = jnp.zeros((1, 2)), jnp.log(jnp.array([[3.0, 1.0]]))
    >>> round(float(reverse_kl_loss(student, teacher, 1.0)), 5)
    0.14384
    """
    student, teacher = scaled(student_logits, teacher_logits, temperature, where)
    return squared(temperature) * row_mean(kl(student, teacher), where, axis_name, reduction)


def jsd_loss(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    temperature: ArrayLike = 4.0,
    *,
    beta: float | jax.Array = 0.5,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """T² · mean(β·KL(p ‖ m) + (1 − β)·KL(q ‖ m)), with m = βp + (1 − β)q. As `kl_div_loss`.

    >>> student, teacher = jnp.array([[0.0, -100.0]]), jnp.array([[-100.0, 0.0]])
    >>> round(float(jsd_loss(student, teacher, 1.0)), 5)
    0.69315
    """
    if not isinstance(beta, jax.core.Tracer) and not 0 < beta < 1:
        raise ValueError(f"beta must lie strictly between 0 and 1, but is {beta}")
    log_q, log_p = softened(student_logits, teacher_logits, temperature, where)
    log_m = jnp.logaddexp(log_p + jnp.log(beta), log_q + jnp.log1p(-beta))
    rows = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    return squared(temperature) * row_mean(rows, where, axis_name, reduction)
