"""How much of each device's memory training takes, from shapes alone."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kdjax import backends
from kdjax.backends.mesh import Devices, split_axis
from kdjax.config.training import TrainConfig
from kdjax.losses.linear import block_size
from kdjax.models.layers import Context
from kdjax.models.model import Model
from kdjax.training.step import Recipe

USABLE = 0.8  # of a device's memory, as an estimate can be a quarter low


class Taught(NamedTuple):
    """A teacher that runs on the same devices as its student."""

    model: Model
    precision: str


class Footprint(NamedTuple):
    """Bytes on each device."""

    state: int
    """The weights and the optimizer's state."""
    working: int
    """Gradients, activations and logits, during a step."""
    teacher: int


def footprint(
    recipe: Recipe, train: TrainConfig, teacher: Taught | None, count: int, shards: bool
) -> Footprint:
    """For `count` devices, which need not be present."""
    model, rows = recipe.model, train.batch_size // train.accumulate // count
    params, narrow = model.module.shapes.params, jnp.dtype(recipe.precision).itemsize

    def held(tree: Any) -> int:
        """Values on one device."""
        shapes = [array.shape for array in jax.tree.leaves(tree)]
        parts = [count if shards and split_axis(x, count) is not None else 1 for x in shapes]
        return sum(math.prod(shape) // part for shape, part in zip(shapes, parts, strict=True))

    weights, moments = held(params), held(jax.eval_shape(recipe.optimizer.init, params))
    state = 4 * (weights * (2 if train.average else 1) + moments)
    kept, repeated = (rows * x for x in _activations(model, recipe.precision, recipe.rematerialize))
    working = kept + 4 * weights * (train.accumulate > 1) + narrow * weights * (narrow < 4)
    theirs, in_the_loss = jnp.dtype(teacher.precision).itemsize if teacher else 0, 0
    if model.family.predicts_tokens:
        tokens = rows * model.preprocessing.shape[1]
        words, width = model.family.head_of(params).shape
        in_the_loss = 4 * words * ((3 if teacher else 2) * block_size(tokens, words) + width)
        in_the_loss += shards * words * width * narrow  # the head is gathered
        if teacher:
            their_width = model.family.head_of(teacher.model.module.shapes.params).shape[1]
            in_the_loss += theirs * their_width * (shards * words + tokens * train.accumulate)
    working += max(in_the_loss, 4 * weights + repeated)  # the backward pass comes after the loss
    return Footprint(state, working, theirs * held(teacher.model.module.shapes) if teacher else 0)


def arranged(
    recipe: Recipe, train: TrainConfig, teacher: Taught | None, devices: Devices
) -> Recipe:
    """On these devices, in the fastest way that the config allows and that fits."""
    room, (*faster, smallest) = backends.current().memory(), ways(recipe, train, devices.count)

    def fits(way: tuple[Recipe, bool]) -> bool:
        return (
            not room
            or sum(footprint(way[0], train, teacher, devices.count, way[1])) < USABLE * room
        )

    chosen, shards = next(filter(fits, faster), smallest)
    return dataclasses.replace(chosen, devices=devices.sharding(shards))


def ways(recipe: Recipe, train: TrainConfig, count: int) -> Iterator[tuple[Recipe, bool]]:
    """The recipes that the config allows, each with whether it shards, fastest first."""
    may_repeat = train.rematerialize == "auto" and recipe.model.family.predicts_tokens
    sharded = {"auto": (False, True), "replicated": (False,), "fsdp": (True,)}[train.sharding]
    for repeats in (False, True) if may_repeat else (recipe.rematerialize,):
        for shards in sharded if count > 1 else (False,):
            yield dataclasses.replace(recipe, rematerialize=repeats), shards


@functools.lru_cache(maxsize=16)
def _activations(model: Model, precision: str, rematerialize: bool) -> tuple[int, int]:
    """For one example: what the forward pass keeps, and what a layer that runs again adds."""

    def residuals(variables: Any, inputs: Any) -> Any:
        def forward(params: Any) -> jax.Array:
            given = variables._replace(params=params), inputs, jax.random.key(0), precision
            return model.apply(*given, Context(rematerialize=rematerialize))[0].logits

        return jax.vjp(forward, variables.params)[1]

    blank = model.preprocessing.inputs.blank
    one, two = (size_of(jax.eval_shape(residuals, model.module.shapes, blank(n))) for n in (2, 3))
    if not rematerialize:
        return two - one, 0  # the difference leaves out the weights
    depth = sum(name.startswith("layer") for name in model.output_shapes[1])
    return two - one, _activations(model, precision, False)[0] // max(depth, 1)


def size_of(tree: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))
