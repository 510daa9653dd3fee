"""NNX and Linen modules as one kind of pure function over flat dictionaries of arrays."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import core, linen, nnx, traverse_util

from kdjax import plugins
from kdjax.backends.backend import PORTABLE
from kdjax.models import flax_norms
from kdjax.models.layers import Context, Layer

Arrays = dict[str, Any]
"""Arrays by dotted name, such as `layer1.0.conv1.weight`."""


class Variables(NamedTuple):
    params: Arrays
    buffers: Arrays
    """What changes without gradients, such as batch norm's statistics."""


@dataclasses.dataclass(frozen=True, eq=False)
class PureModule:
    init: Callable[[int], Variables]
    """From a seed to fresh variables."""
    apply: Callable[[Variables, Any, jax.Array | None, Context], tuple[Any, Arrays]]
    """From variables, inputs, a key (None for inference) and a context to outputs and buffers."""
    shapes: Variables

    def __call__(
        self, variables: Variables, inputs: Any, key: jax.Array | None, context: Context
    ) -> tuple[Any, Arrays]:
        """`apply`, with the backend's kernels unless the batch is split."""
        backend = context.backend if context.axis_name is None else PORTABLE
        return backend.accelerate(self.apply, variables, inputs, key, context)


def from_nnx(build: Callable[[int], nnx.Module], blank: nnx.Module) -> PureModule:
    """`blank` is the module with placeholders for its arrays."""
    for _, module in nnx.iter_modules(blank):
        if type(module) is nnx.BatchNorm:
            object.__setattr__(module, "__class__", flax_norms.NnxBatchNorm)
            module.use_fast_variance = False  # that form is wrong where the mean is large
    graph, state = nnx.split(blank)
    slots = nnx.to_flat_state(state)

    def apply(
        variables: Variables, inputs: Any, key: jax.Array | None, context: Context
    ) -> tuple[Any, Arrays]:
        arrays = variables.params | variables.buffers
        root = jax.random.key(0) if key is None else key

        def fill(position: int, name: str, slot: Any) -> Any:
            if isinstance(slot, nnx.RngState):  # streams start afresh from the step's key
                is_key = isinstance(slot, nnx.RngKey)
                value = jax.random.fold_in(root, position) if is_key else jnp.uint32(0)
                return slot.replace(jnp.broadcast_to(value, slot.shape))
            value = jnp.asarray(arrays[name])
            return slot.replace(value) if isinstance(slot, nnx.Variable) else value

        filled = [(path, fill(i, _dotted(path), slot)) for i, (path, slot) in enumerate(slots)]
        module = nnx.merge(graph, nnx.from_flat_state(filled))
        for _, layer in nnx.iter_modules(module):
            if isinstance(layer, Layer):
                object.__setattr__(layer, "context", context)  # for this call; it is not state
        module.eval() if key is None else module.train()
        options = _mode(module.__call__, key)
        if plugins.accepts(module.__call__, "rngs"):
            options["rngs"] = nnx.Rngs(jax.random.fold_in(root, len(slots)))
        outputs = module(inputs, **options)
        buffers = _variables(module).buffers
        return outputs, {name: buffers[name] for name in variables.buffers}

    return PureModule(lambda seed: _variables(build(seed)), apply, _variables(blank))


def from_linen(module: linen.Module, example: jax.ShapeDtypeStruct) -> PureModule:
    def init(seed: int) -> Variables:
        zeros = jnp.zeros(example.shape, example.dtype)
        return _flat(module.init(jax.random.key(seed), zeros, **_mode(module.__call__, None)))

    def apply(
        variables: Variables, inputs: Any, key: jax.Array | None, context: Context
    ) -> tuple[Any, Arrays]:
        params, buffers = (traverse_util.unflatten_dict(part, sep=".") for part in variables)
        with linen.intercept_methods(functools.partial(flax_norms.intercept_linen, context)):
            outputs, buffers = module.apply(
                {"params": params, **buffers},
                inputs,
                rngs=key,
                mutable=list(buffers),
                **_mode(module.__call__, key),
            )
        return outputs, traverse_util.flatten_dict(buffers, sep=".")

    return PureModule(jax.jit(init), apply, jax.eval_shape(functools.partial(init, 0)))


def has_weights(model: Any) -> bool:
    """Whether it is a Flax module that carries variables of its own."""
    return isinstance(model, nnx.Module) or (
        isinstance(model, linen.Module) and model.scope is not None
    )


def from_instance(module: Any, example: jax.ShapeDtypeStruct) -> PureModule:
    """For a module that `has_weights`. It starts from those, and is itself left as it is."""
    if isinstance(module, linen.Module):
        definition, tree = module.unbind()
        variables, pure = _flat(tree), from_linen(definition, example)
    else:
        variables, pure = _variables(module), from_nnx(lambda _: module, nnx.clone(module))
    return PureModule(lambda _: variables, pure.apply, variables)


def _flat(collections: Any) -> Variables:
    tree = core.unfreeze(collections)
    params = linen.unbox(tree.pop("params", {}))
    return Variables(*(traverse_util.flatten_dict(part, sep=".") for part in (params, tree)))


def _mode(call: Callable[..., Any], key: jax.Array | None) -> dict[str, Any]:
    """Says whether this is training, under whichever usual name the module asks for it."""
    training = key is not None
    return plugins.accepted(
        call,
        train=training,
        training=training,
        is_training=training,
        deterministic=not training,
        use_running_average=not training,
    )


def _dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _variables(module: nnx.Module) -> Variables:
    variables = Variables({}, {})
    for path, slot in nnx.to_flat_state(nnx.state(module, nnx.Not(nnx.RngState))):
        value = slot.get_value() if isinstance(slot, nnx.Variable) else slot
        part = variables.params if isinstance(slot, nnx.Param) else variables.buffers
        part[_dotted(path)] = value
    return variables
