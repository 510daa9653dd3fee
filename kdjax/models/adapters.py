"""Trained layers that bring a student's features to the teacher's shapes. None is exported."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from kdjax.losses.features import average_pool
from kdjax.models import layers
from kdjax.models.layers import BatchNorm, Init, Linear

Shape = tuple[int, ...]
Pair = tuple[jax.Array, jax.Array]
"""A feature of the student and one of the teacher."""


def same_size(student: jax.Array, teacher: jax.Array) -> Pair:
    """Average-pools whichever is larger; a map that is paired with a vector becomes a vector."""
    if student.ndim != teacher.ndim:
        student, teacher = (x.mean(tuple(range(1, x.ndim - 1))) for x in (student, teacher))
    size = tuple(map(min, student.shape[1:-1], teacher.shape[1:-1]))
    return average_pool(student, size), average_pool(teacher, size)


def as_map(tokens: Shape, other: Shape) -> Shape:
    """Tokens that are paired with a square map are the square's patches, after any of their own."""
    if len(tokens) != 2 or len(other) != 3 or other[0] != other[1]:
        return tokens
    return (side := math.isqrt(tokens[0])), side, tokens[1]


def in_shape(feature: jax.Array, shape: Shape) -> jax.Array:
    """A batch of features in the shape that `as_map` gave."""
    if feature.ndim == len(shape) + 1:
        return feature
    return feature[:, -math.prod(shape[:2]) :].reshape(-1, *shape)


class Adapter(nnx.Module):
    """Turns the pairs of one feature loss into what that loss compares. This one does nothing."""

    def __init__(self, shapes: Sequence[tuple[Shape, Shape]], init: Init) -> None:
        """`shapes` are those of one example's student and teacher feature, for each pair."""

    def __call__(self, pairs: Sequence[Pair]) -> list[Pair]:
        return list(pairs)


class Pooling(Adapter):
    """For losses on maps of one size and any widths."""

    def __init__(self, shapes: Sequence[tuple[Shape, Shape]], init: Init) -> None:
        _require_maps([shape for pair in shapes for shape in pair])

    def __call__(self, pairs: Sequence[Pair]) -> list[Pair]:
        return [same_size(*pair) for pair in pairs]


class Projection(Adapter):
    """A 1×1 convolution, which on vectors is a dense layer."""

    def __init__(self, shapes: Sequence[tuple[Shape, Shape]], init: Init) -> None:
        self.linear = nnx.List([Linear(ours[-1], theirs[-1], init) for ours, theirs in shapes])

    def __call__(self, pairs: Sequence[Pair]) -> list[Pair]:
        pooled = [same_size(*pair) for pair in pairs]
        return [(linear(s), t) for linear, (s, t) in zip(self.linear, pooled, strict=True)]


class Regressor(Projection):
    """FitNet's: the projection, batch norm and ReLU."""

    def __init__(self, shapes: Sequence[tuple[Shape, Shape]], init: Init) -> None:
        super().__init__(shapes, init)
        self.norm = nnx.List([BatchNorm(theirs[-1], init) for _, theirs in shapes])

    def __call__(self, pairs: Sequence[Pair]) -> list[Pair]:
        projected = zip(self.norm, super().__call__(pairs), strict=True)
        return [(jax.nn.relu(norm(student)), teacher) for norm, (student, teacher) in projected]


class Review(Adapter):
    """ReviewKD's fusion of each level with those deeper. Pairs are listed shallow to deep."""

    def __init__(self, shapes: Sequence[tuple[Shape, Shape]], init: Init) -> None:
        _require_maps([shape for pair in shapes for shape in pair if len(shape) != 1])
        sides = [ours[0] if len(ours) == 3 else 1 for ours, _ in shapes]
        if sides != sorted(sides, reverse=True):
            raise ValueError("list its layers from shallow to deep")
        middle = min(512, shapes[-1][0][-1])
        self.reduce = nnx.List([layers.conv_norm(ours[-1], middle, 1, init) for ours, _ in shapes])
        self.gate = nnx.List([Linear(2 * middle, 2, init) for _ in shapes[:-1]])
        self.expand = nnx.List(
            [layers.conv_norm(middle, theirs[-1], 3, init) for _, theirs in shapes]
        )

    def __call__(self, pairs: Sequence[Pair]) -> list[Pair]:
        adapted: list[Pair] = []
        deeper = None
        for level in reversed(range(len(pairs))):
            student, teacher = (x[:, None, None] if x.ndim == 2 else x for x in pairs[level])
            fused = layers.chain(self.reduce[level], student)
            if deeper is not None:
                deeper = _upsample(deeper, fused.shape[1:3])
                gates = jax.nn.sigmoid(self.gate[level](jnp.concatenate([fused, deeper], -1)))
                fused = fused * gates[..., :1] + deeper * gates[..., 1:]
            deeper = fused
            adapted.insert(0, same_size(layers.chain(self.expand[level], fused), teacher))
        return adapted


def _upsample(maps: jax.Array, size: Shape) -> jax.Array:
    """To the nearest pixel, rounding down as PyTorch does."""
    for axis, new in enumerate(size, start=1):
        old = maps.shape[axis]
        if new % old == 0:
            maps = jnp.repeat(maps, new // old, axis)
        else:
            maps = jnp.take(maps, jnp.arange(new) * old // new, axis)
    return maps


def _require_maps(shapes: Sequence[Shape]) -> None:
    for shape in shapes:
        if len(shape) != 3:
            raise ValueError(f"it compares maps, not features of shape {shape}; name other layers")
