"""Decoupled knowledge distillation."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax.losses.hard import checked_labels, is_label
from kdjax.losses.logits import kl, shifted, softened, squared
from kdjax.losses.rows import AxisName, Reduction, row_mean


def dkd_loss(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike,
    labels: ArrayLike,
    temperature: ArrayLike = 4.0,
    *,
    target_weight: ArrayLike = 1.0,
    non_target_weight: ArrayLike = 8.0,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """T² · mean(a · KL on "the label or not" + b · KL among the other classes).

    Plain KL weights the second part by 1 − p[label], which silences it just where the teacher is
    sure (Zhao et al., 2022). Shapes are as in `kl_div_loss`; `labels` are class indices.

    >>> student, teacher = jnp.zeros((1, 2)), jnp.log(jnp.array([[3.0, 1.0]]))
    >>> round(float(dkd_loss(student, teacher, jnp.array([0]), 1.0)), 5)
    0.13081
    """
    log_q, log_p = softened(student_logits, teacher_logits, temperature, where)
    labels, poison = checked_labels(labels, log_q.shape, where)
    target = is_label(labels, log_q.shape[-1])

    def decouple(log_probabilities: jax.Array) -> tuple[jax.Array, jax.Array]:
        others = jnp.where(target, -jnp.inf, log_probabilities)
        rest = jax.nn.logsumexp(others, axis=-1)
        binary = jnp.stack([jnp.where(target, log_probabilities, 0).sum(-1), rest], axis=-1)
        return binary, shifted(others, None)

    (binary_q, others_q), (binary_p, others_p) = decouple(log_q), decouple(log_p)
    rows = target_weight * kl(binary_p, binary_q) + non_target_weight * kl(others_p, others_q)
    return squared(temperature) * row_mean(rows + poison, where, axis_name, reduction)
