"""The loss on labels."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from kdjax.losses.logits import shifted
from kdjax.losses.rows import AxisName, Reduction, masked, row_mask, row_mean


def cross_entropy_loss(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """The mean over rows of −log softmax(logits)[label].

    Args:
        logits: shape (..., classes).
        labels: class indices of shape (...), or probabilities of the logits' shape. An index
            outside the classes raises an error; under `jit`, where none can be raised, it
            makes the loss NaN.
        where: which rows count, of shape (...) or its leading axes. Others may hold anything.
        axis_name: under `pmap` or `shard_map`, the axis whose devices share the batch.
        reduction: `none` gives each row's loss, of shape (...), with 0 for a row that is ignored.

    >>> round(float(cross_entropy_loss(jnp.zeros((1, 2)), jnp.array([0]))), 6)
    0.693147
    """
    logits = shifted(logits, where)
    log_total = jnp.log(jnp.exp(logits).sum(-1))
    if jnp.shape(labels) == logits.shape:
        rows = jnp.sum(masked(labels, where) * (log_total[..., None] - logits), axis=-1)
        return row_mean(rows, where, axis_name, reduction)
    labels, poison = checked_labels(labels, logits.shape, where)
    chosen = jnp.where(is_label(labels, logits.shape[-1]), logits, 0).sum(-1)
    return row_mean(log_total - chosen + poison, where, axis_name, reduction)


def is_label(labels: jax.Array, num_classes: int) -> jax.Array:
    return jax.nn.one_hot(labels, num_classes, dtype=bool)


def checked_labels(
    labels: ArrayLike, logits_shape: tuple[int, ...], where: ArrayLike | None
) -> tuple[jax.Array, jax.Array]:
    """The labels, and a term to add to each row's loss: NaN where the label is no class, else 0."""
    labels = jnp.asarray(labels)
    chex.assert_shape(labels, logits_shape[:-1])
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"class indices must be integers, not {labels.dtype}")
    labels = labels.astype(jnp.int32)
    outside = ((labels < 0) | (labels >= logits_shape[-1])) & row_mask(where, labels.shape)
    if not isinstance(outside, jax.core.Tracer) and outside.any():
        row = tuple(np.argwhere(outside)[0].tolist())
        raise ValueError(
            f"row {', '.join(map(str, row))} has label {labels[row]}, outside the "
            f"{logits_shape[-1]} classes; to ignore a row, pass `where`"
        )
    return labels, jnp.where(outside, jnp.float32(jnp.nan), 0)
