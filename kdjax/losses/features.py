"""The mean squared feature loss, and what all losses on features share."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from kdjax.losses.rows import AxisName, Reduction, masked, row_mean


def mse_feature_loss(
    student_features: ArrayLike,
    teacher_features: ArrayLike,
    *,
    normalize: bool = True,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """The mean squared difference of two features of one shape, (..., channels).

    Args:
        student_features: already projected to the teacher's width and pooled to its size.
        teacher_features: constant; no gradient reaches it.
        normalize: first scale the channels at each position to unit length.
        where: which examples or positions count; it matches the leading axes.
        axis_name: under `pmap` or `shard_map`, the axis whose devices share the batch.
        reduction: `none` gives each row's loss, of shape (...), with 0 for a row that is ignored.

    >>> round(float(mse_feature_loss(jnp.zeros((1, 2)), jnp.array([[3.0, 4.0]]))), 6)
    0.5
    """
    student, teacher = clean_features(student_features, teacher_features, where)
    chex.assert_equal_shape([student, teacher])
    if normalize:
        student, teacher = unit(student), unit(teacher)
    return row_mean(jnp.square(student - teacher).mean(-1), where, axis_name, reduction)


def clean_features(
    student: ArrayLike, teacher: ArrayLike, where: ArrayLike | None
) -> tuple[jax.Array, jax.Array]:
    return masked(student, where), jax.lax.stop_gradient(masked(teacher, where))


def clean_maps(
    student: ArrayLike, teacher: ArrayLike, where: ArrayLike | None
) -> tuple[jax.Array, jax.Array]:
    """Two maps of one size and any widths, as (batch, positions, channels)."""
    student, teacher = clean_features(student, teacher, where)
    chex.assert_rank([student, teacher], {3, 4, 5})
    chex.assert_shape(student, (*teacher.shape[:-1], None))
    return (
        student.reshape(len(student), -1, student.shape[-1]),
        teacher.reshape(len(teacher), -1, teacher.shape[-1]),
    )


def inverse_norm(squared_norm: jax.Array) -> jax.Array:
    """1 / norm; a zero vector is left as it is, since dividing by 1e-12 explodes its gradient."""
    return jax.lax.rsqrt(jnp.where(squared_norm > 1e-24, squared_norm, 1))


def unit(vectors: jax.Array, axis: int = -1) -> jax.Array:
    return vectors * inverse_norm(jnp.square(vectors).sum(axis, keepdims=True))


def gram(rows: jax.Array) -> jax.Array:
    """The dot products of all pairs of rows."""
    return jnp.matmul(rows, rows.T, precision="highest")


def average_pool(maps: jax.Array, size: tuple[int, ...]) -> jax.Array:
    """Pools the axes between batch and channels to `size`, in the bins of PyTorch's pooling."""
    for axis, new in enumerate(size, start=1):
        if (old := maps.shape[axis]) != new:
            position, bins = np.arange(old), np.arange(new)[:, None]
            inside = (position >= bins * old // new) & (position * new < (bins + 1) * old)
            weights = jnp.asarray(inside / inside.sum(1, keepdims=True), maps.dtype)
            pooled = jnp.tensordot(weights, maps, (1, axis), precision="highest")
            maps = jnp.moveaxis(pooled, 0, axis)
    return maps
