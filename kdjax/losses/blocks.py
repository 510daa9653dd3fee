"""A mean over rows, taken a block at a time, for logits too wide to treat all at once."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax.losses.rows import AxisName, across, count_rows, row_mask

Loss = Callable[[Any, jax.Array, Any, jax.Array], tuple[jax.Array, Any]]
"""From (shared, rows, constants, mask) to their mean loss and some other means."""


def mean_in_blocks(
    loss: Loss,
    shared: Any,
    rows: jax.Array,
    constants: Any,
    where: ArrayLike | None,
    axis_name: AxisName,
    block_rows: int,
) -> tuple[jax.Array, Any]:
    """What `loss` gives on all rows, with each block's gradient taken while it is still at hand.

    Args:
        loss: its first result is differentiable in `shared` and `rows`, and its second is not.
        shared: arrays that every row uses.
        rows: shape (..., width).
        constants: a pair: arrays with the leading axes of `rows`, and arrays that all rows use.
    """
    leading = rows.shape[:-1]
    mask = row_mask(where, leading)
    rows, per_row, mask = jax.tree.map(
        lambda x: x.reshape(math.prod(leading), *x.shape[len(leading) :]),
        (rows, constants[0], mask),
    )
    if axis_name is not None:  # tells shard_map that their gradients differ between devices
        shared = jax.tree.map(lambda x: x + (0 * mask[0]).astype(x.dtype), shared)
    constants = jax.lax.stop_gradient((per_row, constants[1]))
    share = 1 / count_rows(mask, axis_name)
    total, others = _summed(loss, min(block_rows, len(rows)), shared, rows, constants, mask, share)
    return across(total, axis_name), across(jax.lax.stop_gradient(others), axis_name)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _summed(loss: Loss, size: int, *arguments: Any) -> Any:
    return _sweep(loss, size, *arguments)[0]  # the unused gradients are never computed under jit


@functools.partial(_summed.defjvp, symbolic_zeros=True)
def _summed_jvp(loss: Loss, size: int, primals: Any, tangents: Any) -> Any:
    (total, others), gradients = _sweep(loss, size, *primals)
    change = jnp.zeros_like(total)
    for gradient, tangent in zip(*map(jax.tree.leaves, (gradients, tangents[:2])), strict=True):
        if not isinstance(tangent, jax.custom_derivatives.SymbolicZero):  # lets jit drop the rest
            change += jnp.sum(gradient.astype(jnp.float32) * tangent.astype(jnp.float32))
    return (total, others), (change, jax.tree.map(jnp.zeros_like, others))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sweep(
    loss: Loss,
    size: int,
    shared: Any,
    rows: jax.Array,
    constants: Any,
    mask: jax.Array,
    share: jax.Array,
) -> tuple[Any, Any]:
    def block(gradients: Any, start: Any, size: int) -> tuple[Any, Any]:
        cut = functools.partial(jax.lax.dynamic_slice_in_dim, start_index=start, slice_size=size)
        given, counted = (jax.tree.map(cut, constants[0]), constants[1]), cut(mask)

        def part(shared: Any, rows: jax.Array) -> Any:
            return jax.tree.map(
                lambda mean: mean * counted.sum() * share, loss(shared, rows, given, counted)
            )

        sums, (common, own) = jax.value_and_grad(part, (0, 1), has_aux=True)(shared, cut(rows))
        common = jax.tree.map(jnp.add, gradients[0], common)
        return (common, jax.lax.dynamic_update_slice_in_dim(gradients[1], own, start, 0)), sums

    blocks, remainder = divmod(len(rows), size)
    gradients = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), shared), jnp.zeros_like(rows)
    gradients, sums = jax.lax.scan(
        functools.partial(block, size=size), gradients, size * jnp.arange(blocks)
    )
    sums = jax.tree.map(jnp.sum, sums)
    if remainder:
        gradients, last = block(gradients, size * blocks, remainder)
        sums = jax.tree.map(jnp.add, sums, last)
    return sums, gradients
