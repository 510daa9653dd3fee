"""Brings a split's examples to the devices, augmented, many batches at a time."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NamedTuple

import jax
import numpy as np

from kdjax import backends
from kdjax.backends.mesh import Devices, own_share
from kdjax.backends.threads import THREADS, map_ahead
from kdjax.config.training import AugmentConfig
from kdjax.data.augment import apply_view
from kdjax.data.dataset import Source, Split, Stream
from kdjax.data.modality import Examples, Modality
from kdjax.data.views import View, draw_view

NO_AUGMENTATION = AugmentConfig()
# One copy of a source serves every split that is held out of it.
_RESIDENT: MutableMapping[Source, dict[Any, jax.Array]] = weakref.WeakKeyDictionary()


class Request(NamedTuple):
    """Some global batches of one view."""

    view: int
    indices: np.ndarray
    """(batches, batch size) positions in the split."""


class Loader:
    """Gathers from a copy on the device if the split fits there, and streams it otherwise."""

    def __init__(
        self,
        split: Split,
        modality: Modality,
        devices: Devices,
        memory_gb: float,
        augment: AugmentConfig = NO_AUGMENTATION,
        seed: int = 0,
    ) -> None:
        modality.check_augment(augment)
        self.split, self.modality, self.devices, self.augment = split, modality, devices, augment
        self._memory_gb, self._seed, source = memory_gb, seed, split.source.examples
        self.streams = isinstance(source, Stream) or (
            sum(array.nbytes for array in jax.tree.leaves(source)) > memory_gb * 2**30
        )
        labelled = split.labelled
        self.view: Callable[[int], View] = functools.lru_cache(maxsize=2)(
            lambda number: draw_view(augment, seed, number, labelled, modality.shape)
        )

    def of(self, split: Split) -> "Loader":
        return Loader(split, self.modality, self.devices, self._memory_gb, self.augment, self._seed)

    def with_augment(self, augment: AugmentConfig) -> "Loader":
        if augment == self.augment:
            return self
        return Loader(self.split, self.modality, self.devices, self._memory_gb, augment, self._seed)

    @functools.cached_property
    def _resident(self) -> jax.Array | None:
        # Where memory is shared, NumPy gathers from the split itself while a step runs.
        on_host = self.modality.is_tokenised or self.augment.edits
        if self.streams or on_host or backends.current().shares_host_memory:
            return None
        copies = _RESIDENT.setdefault(self.split.source, {})
        if (mesh := self.devices.mesh) not in copies:
            copies[mesh] = self.devices.replicate(self.split.source.examples)
        return copies[mesh]

    def load(self, request: Callable[[int], Request], numbers: range) -> Iterator[Examples]:
        """For each numbered request, its inputs of shape (batches, batch size, ...).

        Texts stay on the host, and every host gets them all.
        """
        if self.modality.is_tokenised:
            for number, indices in map(request, numbers):
                yield self._read(self.view(number).of(indices))[:, :, 0]
            return
        resident = self._resident

        def read(position: int) -> tuple[np.ndarray | None, View]:
            number, indices = request(numbers[position])
            view = self.view(number).of(own_share(indices))
            if resident is None:
                return self._read(view), view
            return None, view._replace(rows=self.split.rows[view.rows].astype(np.int32))

        parts: Iterable = map(read, range(len(numbers)))
        if self.streams and numbers:
            parts = map_ahead(read, range(len(numbers)), 2 * THREADS)
        for images, view in parts:
            if images is not None and not (self.augment.moves or self.augment.mixes):
                yield self.devices.shard(jax.tree.map(lambda x: x[:, :, 0], images), axis=1)
            else:
                images, view = self.devices.shard((images, view), axis=1)
                yield _assemble(resident, images, view, self.augment.shift, self.devices)

    def _read(self, view: View) -> Examples:
        examples = self.split.read(view.rows)
        if view.edits is None:
            return examples
        rows = examples.reshape(-1, *self.modality.shape)
        return self.modality.edit(rows, view.edits.reshape(-1, 3), self._pool).reshape(
            examples.shape
        )

    @functools.cached_property
    def _pool(self) -> Examples:
        return self.split.sample(100_000)

    def in_order(self, batch_size: int, view: int = 0) -> Iterator[tuple[slice, Examples]]:
        """Every example once: which they are, and a batch that ends in padding if it is short."""
        count, devices = len(self.split), self.devices.count
        batches = -(-count // batch_size)
        size = -(-count // (batches * devices)) * devices
        starts = range(0, count, size)

        def request(start: int) -> Request:
            return Request(view, np.arange(start, start + size).clip(max=count - 1)[None])

        for start, inputs in zip(starts, self.load(request, starts), strict=True):
            yield slice(start, min(start + size, count)), inputs


@functools.partial(jax.jit, static_argnums=(3, 4))
def _assemble(
    resident: jax.Array | None, images: jax.Array, view: View, padding: int, devices: Devices
) -> jax.Array:
    if resident is not None:
        images = jax.tree.map(lambda x: x.at[view.rows].get(mode="clip"), resident)
    shown = jax.vmap(jax.vmap(functools.partial(apply_view, padding=padding)))
    inputs = jax.tree.map(lambda x: shown(x, view), images)
    return jax.lax.with_sharding_constraint(inputs, devices.split(axis=1))
