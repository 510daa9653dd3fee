"""Flax's own batch norms in users' models: they leave padded rows out, and reach our kernels."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, nnx

from kdjax.backends.backend import Normalized
from kdjax.losses.rows import row_mask
from kdjax.models.layers import Context, Layer


class NnxBatchNorm(nnx.BatchNorm, Layer):
    def __call__(self, x: jax.Array, *args: Any, **kwargs: Any) -> Any:
        if not _is_usual_training(self, self.context, x, *args, **kwargs):
            return _masked(super().__call__, self.context.mask, x, *args, **kwargs)
        assert self.scale is not None and self.bias is not None
        found = _normalize(self, self.context, x, self.scale[...], self.bias[...])
        for running, observed in (self.mean, found.mean), (self.var, found.variance):
            running[...] = _averaged(self, running[...], observed)
        return found.outputs


def intercept_linen(context: Context, call: Any, args: Any, kwargs: Any, method: Any) -> Any:
    """Stands in for each method of a Linen module, and of those inside it."""
    layer = method.module
    if not (isinstance(layer, linen.BatchNorm) and method.method_name == "__call__" and args):
        return call(*args, **kwargs)
    object.__setattr__(layer, "use_fast_variance", False)
    if type(layer) is not linen.BatchNorm or not _is_usual_training(
        layer, context, *args, **kwargs
    ):
        return _masked(call, context.mask, *args, **kwargs)
    read: Any = layer.get_variable
    scale, bias = (read("params", name) for name in ("scale", "bias"))
    found = _normalize(layer, context, args[0], scale, bias)
    for name, observed in ("mean", found.mean), ("var", found.variance):
        running = read("batch_stats", name)
        layer.put_variable("batch_stats", name, _averaged(layer, running, observed))
    return found.outputs


def _is_usual_training(
    layer: Any, context: Context, x: jax.Array, use_running_average: Any = None, mask: Any = None
) -> bool:
    infers = layer.use_running_average if use_running_average is None else use_running_average
    is_affine = layer.use_scale and layer.use_bias
    has_defaults = layer.axis == -1 and layer.axis_name is None and is_affine
    has_all_rows = context.mask is not None and len(x) == len(context.mask)
    return infers is False and mask is None and has_defaults and has_all_rows and x.ndim == 4


def _normalize(layer: Any, context: Context, x: jax.Array, *affine: Any) -> Normalized:
    real = row_mask(context.mask, x.shape[:1])
    found = context.backend.normalize(x.astype(jnp.float32), affine, layer.epsilon, real)
    return found._replace(outputs=found.outputs.astype(x.dtype))


def _averaged(layer: Any, running: jax.Array, observed: jax.Array) -> jax.Array:
    return layer.momentum * running + (1 - layer.momentum) * observed


def _masked(
    call: Callable[..., jax.Array],
    mask: jax.Array | None,
    /,
    x: jax.Array,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Flax's own form, with padded rows kept out of its statistics, and its output narrow."""
    if mask is not None and kwargs.get("mask") is None and len(x) == len(mask):
        kwargs["mask"] = jnp.expand_dims(mask, range(1, x.ndim))
    return call(x, *args, **kwargs).astype(x.dtype)
