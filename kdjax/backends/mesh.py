"""The devices that share a batch."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from kdjax import backends
from kdjax.backends import allocator
from kdjax.errors import KdjaxError


@dataclasses.dataclass(frozen=True)
class Devices:
    """A mesh with one axis, along which batches are split."""

    mesh: Mesh
    shards: bool = False
    """Whether weights and their optimizer's state are split too (FSDP), and not replicated."""

    @classmethod
    def first(cls, count: int | None = None) -> "Devices":
        """The first `count` devices, or all. Each host's are adjacent, and so are its rows."""
        ordered = sorted(jax.devices(), key=lambda device: device.process_index)
        return cls(Mesh(np.array(ordered[:count]), ("batch",)))

    @classmethod
    def for_batch(cls, size: int) -> "Devices":
        """As many devices as divide a batch of `size` examples evenly."""
        available = jax.device_count()
        count = max(count for count in range(1, available + 1) if size % count == 0)
        if count < available and jax.process_count() > 1:
            raise KdjaxError(uneven(size))
        return cls.first(count)

    @property
    def count(self) -> int:
        return self.mesh.size

    @property
    def takes_threads(self) -> bool:
        """Whether calls from several threads run side by side, with no collectives to mix up."""
        return backends.current().takes_threads and self.count == 1

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def split(self, axis: int = 0) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axis, "batch"))

    def sharding(self, shards: bool) -> "Devices":
        return Devices(self.mesh, shards and self.count > 1)

    def for_model(self, setting: str, size: int) -> "Devices":
        """To run a model of `size` bytes forward, given `train.sharding`."""
        is_large = size > (backends.current().memory() or math.inf) / 2
        return self.sharding(setting == "fsdp" or (setting == "auto" and is_large))

    def layout(self, weights: Any) -> Any:
        """Where each array of a model or its state belongs."""

        def of(array: Any) -> NamedSharding:
            axis = split_axis(np.shape(array), self.count) if self.shards else None
            return self.replicated if axis is None else self.split(axis)

        return jax.tree.map(of, weights)

    def place(self, weights: Any, dtype: DTypeLike | None = None) -> Any:
        """Copies weights to their `layout`, with floats in `dtype` if one is given.

        Each host reads only its own devices' parts, so a mapped file need not fit in its memory.
        """

        def one(array: Any, sharding: NamedSharding) -> jax.Array:
            if isinstance(array, jax.Array) and array.sharding == sharding and not dtype:
                return array
            array = np.asarray(fetch(array))
            kind = dtype if dtype and jnp.issubdtype(array.dtype, jnp.floating) else array.dtype
            part = functools.partial(_aligned_copy, array, kind)
            placed = jax.make_array_from_callback(array.shape, sharding, part)
            allocator.unload(array)
            return placed

        return jax.tree.map(one, weights, self.layout(weights))

    def keep_layout(self, weights: Any) -> Any:
        """Under `jit`, holds weights or their gradients to their `layout`."""
        if not self.shards:
            return weights
        return jax.lax.with_sharding_constraint(weights, self.layout(weights))

    def not_before(self, rows: jax.Array, weights: Any) -> tuple[jax.Array, Any]:
        """Both as they were. Without this, XLA may gather every layer's weights at the start."""
        rows, weights = jax.lax.optimization_barrier((rows, weights))
        return jax.lax.with_sharding_constraint(rows, self.split()), self.keep_layout(weights)

    def replicate(self, tree: Any) -> Any:
        """Puts host arrays, which every host must have alike, on all devices."""
        return _place(self.replicated, tree)

    def shard(self, share: Any, axis: int = 0) -> Any:
        """Makes global arrays from each host's `own_share` of them."""
        return _place(self.split(axis), share)

    def distribute(self, whole: Any, axis: int = 0) -> Any:
        """As `shard`, for arrays that every host has all of."""
        return self.shard(jax.tree.map(lambda x: own_share(x, axis), whole), axis)


def split_axis(shape: tuple[int, ...], count: int) -> int | None:
    """The one rule of sharding: split the longest axis that the devices divide."""
    axes = [axis for axis, size in enumerate(shape) if size % count == 0]
    return max(axes, key=shape.__getitem__, default=None)


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """JAX adopts memory that is aligned to 64 bytes, where it would copy any other."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _aligned_copy(array: np.ndarray, dtype: DTypeLike, index: Any) -> np.ndarray:
    copy = aligned_empty(array[index].shape, dtype)
    copy[...] = array[index]
    return copy


def uneven(size: int, count: int | None = None) -> str:
    """Why a batch of this size cannot use every device, and which can."""
    count = count or jax.device_count()
    nearest = " or ".join(str(n * count) for n in (size // count, size // count + 1) if n)
    return f"{size} rows do not divide among {count} devices; make batch_size/accumulate {nearest}"


def _place(sharding: NamedSharding, tree: Any) -> Any:
    if jax.process_count() == 1:
        return jax.device_put(tree, sharding)

    def place(array: Any) -> jax.Array:
        if isinstance(array, jax.Array) and not array.is_fully_addressable:
            return array
        return jax.make_array_from_process_local_data(sharding, np.asarray(array))

    return jax.tree.map(place, tree)


def fetch(tree: Any) -> Any:
    """Whole arrays on every host, from arrays that may be split among hosts."""
    if jax.process_count() == 1:
        return jax.device_get(tree)

    def whole(array: Any) -> Any:
        is_split = isinstance(array, jax.Array) and not array.is_fully_replicated
        return (
            multihost_utils.process_allgather(array, tiled=True) if is_split else np.asarray(array)
        )

    return jax.tree.map(whole, tree)


def own_share(rows: np.ndarray, axis: int = -1) -> np.ndarray:
    """This host's part of a global batch."""
    return np.split(rows, jax.process_count(), axis)[jax.process_index()]
