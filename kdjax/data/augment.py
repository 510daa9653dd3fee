"""Applies a drawn view on the device. Nothing here is random."""

import jax
import jax.numpy as jnp

from kdjax.data.views import View


def apply_view(images: jax.Array, view: View, padding: int) -> jax.Array:
    """One example as the models see it, from the one or two raw images that it is made of."""
    if view.box is not None:
        images = jax.vmap(_zoom)(images, view.box)
    if view.shift is not None:
        images = jax.vmap(lambda image, corner: _shift(image, corner, padding))(images, view.shift)
    if view.flip is not None:
        images = jnp.where(view.flip[:, None, None, None], images[:, :, ::-1], images)
    if view.blend is None:
        return images[0]
    first, second = images.astype(jnp.float32)
    mixed = first + view.blend * (second - first)
    if view.patch is None:
        return mixed
    top, left, bottom, right = view.patch
    y, x, _ = jnp.indices(mixed.shape, sparse=True)
    return jnp.where((y >= top) & (y < bottom) & (x >= left) & (x < right), second, mixed)


def _shift(image: jax.Array, corner: jax.Array, padding: int) -> jax.Array:
    padded = jnp.pad(image, ((padding, padding), (padding, padding), (0, 0)))
    return jax.lax.dynamic_slice(padded, (corner[0], corner[1], jnp.int32(0)), image.shape)


def _zoom(image: jax.Array, box: jax.Array) -> jax.Array:
    scale = jnp.array(image.shape[:2], jnp.float32) / box[2:]
    return jax.image.scale_and_translate(
        image.astype(jnp.float32), image.shape, (0, 1), scale, -box[:2] * scale, "linear"
    )
