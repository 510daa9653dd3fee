"""The loss for outputs that are numbers."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax.losses.features import mse_feature_loss
from kdjax.losses.rows import AxisName, Reduction


def squared_error_loss(
    predictions: ArrayLike,
    targets: ArrayLike,
    *,
    scale: ArrayLike = 1.0,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    reduction: Reduction = "mean",
) -> jax.Array:
    """The mean over rows and outputs of ((prediction − target) / scale)².

    Args:
        predictions: shape (..., outputs).
        targets: labels or a teacher's predictions, of the same shape. No gradient reaches them.
        scale: the targets' standard deviation; a scalar, or one for each output.
        where: which rows count, of shape (...) or its leading axes. Others may hold anything.
        axis_name: under `pmap` or `shard_map`, the axis whose devices share the batch.
        reduction: `none` gives each row's loss, of shape (...), with 0 for a row that is ignored.

    >>> float(squared_error_loss(jnp.zeros((1, 2)), jnp.array([[2.0, 6.0]]), scale=2.0))
    5.0
    """
    ours, theirs = (
        jnp.asarray(x, jnp.float32) / jnp.broadcast_to(scale, jnp.shape(x))
        for x in (predictions, targets)
    )
    return mse_feature_loss(
        ours, theirs, normalize=False, where=where, axis_name=axis_name, reduction=reduction
    )
