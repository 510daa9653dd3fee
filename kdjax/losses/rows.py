"""Masks and means over the rows of a batch, on one device or across a named axis."""

from collections.abc import Hashable
from typing import Any, Literal

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

AxisName = Hashable | None
Reduction = Literal["mean", "none"]


def row_mask(where: ArrayLike | None, shape: tuple[int, ...]) -> jax.Array:
    """`where` as booleans of `shape`, whose leading axes it must match exactly."""
    if where is None:
        return jnp.ones(shape, bool)
    mask = jnp.asarray(where, bool)
    chex.assert_shape(mask, shape[: mask.ndim], custom_message="`where` must match the rows")
    return jnp.broadcast_to(jnp.expand_dims(mask, range(mask.ndim, len(shape))), shape)


def masked(values: ArrayLike, where: ArrayLike | None) -> jax.Array:
    """`values` in float32 with ignored rows zeroed, so their NaNs reach no value or gradient."""
    values = jnp.asarray(values, jnp.float32)
    return values if where is None else jnp.where(row_mask(where, values.shape), values, 0)


def across(total: Any, axis_name: AxisName) -> Any:
    """The sum of every device's `total`."""
    return total if axis_name is None else jax.lax.psum(total, axis_name)


def count_rows(mask: jax.Array, axis_name: AxisName) -> jax.Array:
    """How many rows count, or 1 if none does, so that an empty mean is 0."""
    return jnp.maximum(across(mask.sum(dtype=jnp.float32), axis_name), 1)


def row_mean(
    values: jax.Array, where: ArrayLike | None, axis_name: AxisName, reduction: Reduction = "mean"
) -> jax.Array:
    """The mean of one value per row, over the counted rows of all devices, or else each value."""
    if reduction not in ("mean", "none"):
        raise ValueError(f"reduction is 'mean' or 'none', not {reduction!r}")
    if reduction == "none":
        return masked(values, where)
    total = across(masked(values, where).sum(), axis_name)
    return total / count_rows(row_mask(where, values.shape), axis_name)


def global_batch(
    student: ArrayLike, teacher: ArrayLike, where: ArrayLike | None, axis_name: AxisName
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Both sides' flattened rows and their mask from every device, for losses that couple rows."""
    student, teacher = masked(student, where), jax.lax.stop_gradient(masked(teacher, where))
    chex.assert_equal_shape_prefix([student, teacher], 1)
    rows = len(student)
    batch = student.reshape(rows, -1), teacher.reshape(rows, -1), row_mask(where, (rows,))
    return batch if axis_name is None else jax.lax.all_gather(batch, axis_name, tiled=True)


def pair_mean(values: jax.Array, mask: jax.Array, axis_name: AxisName) -> jax.Array:
    """The mean over all pairs, or triples, of the counted rows of a `global_batch`."""
    weights = mask / count_rows(mask, None)
    for _ in range(values.ndim):
        values = jnp.matmul(values, weights, precision="highest")
    # Every device has the same value; averaging says so to shard_map and shares out the gradient.
    return values if axis_name is None else jax.lax.pmean(values, axis_name)
