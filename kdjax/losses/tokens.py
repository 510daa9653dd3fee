"""Losses on what a transformer computes for each token."""

import math

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax.losses.features import clean_features, unit
from kdjax.losses.logits import kl, shifted
from kdjax.losses.rows import AxisName, Reduction, row_mask, row_mean


def cosine_feature_loss(
    student_features: ArrayLike,
    teacher_features: ArrayLike,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """The mean of 1 − cosine along the last axis (Sanh et al., 2019). As `mse_feature_loss`.

    >>> round(float(cosine_feature_loss(jnp.array([[1.0, 0.0]]), jnp.array([[3.0, 4.0]]))), 6)
    0.4
    """
    student, teacher = clean_features(student_features, teacher_features, where)
    chex.assert_equal_shape([student, teacher])
    return row_mean(1 - (unit(student) * unit(teacher)).sum(-1), where, axis_name, reduction)


def minilm_loss(
    student_features: ArrayLike,
    teacher_features: ArrayLike,
    *,
    heads: int | None = None,
    segments: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """The KL between two models' attention, by head and query (Wang et al., 2020).

    With unequal numbers of heads it is MiniLM v2's (Wang et al., 2021): queries, keys and values
    are regrouped into `heads`, each attends to itself, and the three divergences are added.

    Args:
        student_features: queries, keys and values, of shape (batch, tokens, 3, heads, size).
        teacher_features: likewise, with its own heads and size. No gradient reaches it.
        heads: asks for the second form. By default, the most up to the teacher's that fit both.
        segments: (batch, tokens), if tokens see only those that have the same number here.
        where: which tokens are real, of shape (batch,) or (batch, tokens).
        axis_name: under `pmap` or `shard_map`, the axis whose devices share the batch.
        reduction: `none` gives each token's loss, with 0 for one that is ignored.

    >>> qkv = jnp.arange(24.0).reshape(1, 2, 3, 2, 2) / 24
    >>> float(minilm_loss(qkv, qkv))
    0.0
    """
    sides = student, teacher = clean_features(student_features, teacher_features, where)
    chex.assert_shape(sides, (*teacher.shape[:2], 3, None, None))
    real = row_mask(where, teacher.shape[:2])
    group = jnp.where(real, 0 if segments is None else jnp.asarray(segments), -1)
    allowed = (group[:, :, None] == group[:, None, :])[:, :, None]

    pairs = [(0, 1)]
    if heads or student.shape[3] != teacher.shape[3]:
        common = math.gcd(*(math.prod(side.shape[3:]) for side in sides))
        heads = heads or max(n for n in range(1, teacher.shape[3] + 1) if common % n == 0)
        if common % heads:
            raise ValueError(f"heads must divide both models' widths, and so {common}")
        student, teacher = (side.reshape(*side.shape[:3], heads, -1) for side in sides)
        pairs = [(0, 0), (1, 1), (2, 2)]

    def attention(qkv: jax.Array, first: int, second: int) -> jax.Array:
        scores = jnp.einsum(
            "bqhd,bkhd->bqhk", qkv[:, :, first], qkv[:, :, second], precision="highest"
        )
        return shifted(jnp.where(allowed, scores * qkv.shape[-1] ** -0.5, -jnp.inf), None)

    losses = [kl(attention(teacher, *pair), attention(student, *pair)).mean(-1) for pair in pairs]
    return row_mean(jnp.stack(losses).sum(0), where, axis_name, reduction)
