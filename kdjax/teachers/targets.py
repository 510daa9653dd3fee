"""Targets that are computed live or looked up; the step cannot tell which."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Protocol

import jax
import numpy as np

from kdjax import cache, storage
from kdjax.backends.hosts import largest_across_hosts
from kdjax.backends.mesh import Devices, own_share
from kdjax.data.loader import Loader, Request
from kdjax.errors import KdjaxError
from kdjax.models.inference import Forward, outputs_in_order
from kdjax.models.layers import Outputs

Pause = Callable[[float], None]
"""Called during long work with the share that is done; it may raise to stop that work."""


class TargetSource(Protocol):
    @property
    def most_examples(self) -> int:
        """How many to ask for at once."""

    @property
    def head(self) -> jax.Array | None:
        """What turns them into logits, if they are a language model's hidden states."""

    def __call__(self, request: Request, inputs: jax.Array, pause: Pause) -> Outputs: ...


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one example's logits and features lie side by side in a row of a table."""

    outputs: int
    features: dict[str, tuple[int, ...]]

    @property
    def width(self) -> int:
        return self.outputs + sum(map(math.prod, self.features.values()))

    def pack(self, targets: Outputs) -> np.ndarray:
        parts = [targets.logits, *(targets.features[name] for name in self.features)]
        return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)

    def unpack(self, rows: np.ndarray) -> Outputs:
        start, features = self.outputs, {}
        for name, shape in self.features.items():
            features[name] = rows[..., start : start + math.prod(shape)].reshape(
                *rows.shape[:-1], *shape
            )
            start += math.prod(shape)
        return Outputs(rows[..., : self.outputs], features)


@dataclasses.dataclass(frozen=True)
class LiveTargets:
    run: Forward
    most_examples: int
    head: jax.Array | None = None

    def __call__(self, request: Request, inputs: jax.Array, pause: Pause) -> Outputs:
        return self.run(inputs)


class StoredTargets:
    """Looks examples up in one table for each view."""

    head = None

    def __init__(
        self,
        table: Callable[[int, Pause], np.ndarray],
        layout: Layout,
        devices: Devices,
        unpack: Callable[[np.ndarray], Outputs] | None = None,
    ) -> None:
        """`unpack` is for targets that are computed from the rows."""
        self.table, self.layout, self._devices = table, layout, devices
        self.most_examples, self.unpack = 2**23 // layout.width, unpack or layout.unpack
        self._current: dict[int, np.ndarray] = {}

    def __call__(self, request: Request, inputs: jax.Array, pause: Pause) -> Outputs:
        if request.view not in self._current:
            self._current = {request.view: self.table(request.view, pause)}
        rows = self._current[request.view].take(own_share(request.indices), axis=0)
        return self._devices.shard(self.unpack(rows), axis=1)


@dataclasses.dataclass(frozen=True)
class Unaugmented:
    """The targets of the examples themselves, whatever view the student has of them."""

    source: TargetSource
    loader: Loader
    head = None

    @property
    def most_examples(self) -> int:
        return self.source.most_examples

    def __call__(self, request: Request, inputs: jax.Array, pause: Pause) -> Outputs:
        request = request._replace(view=0)
        if not isinstance(self.source, StoredTargets):
            (inputs,) = self.loader.load(lambda _: request, range(1))
        return self.source(request, inputs, pause)


def cached_table(
    teacher: str,
    start: Callable[[], Forward],
    batch_size: int,
    loader: Loader,
    view: int,
    layout: Layout,
    pause: Pause,
) -> np.ndarray:
    """The targets for one view of a split, computed now unless they are on disk.

    The key holds the very shifts, flips and partners that were drawn, not just their seed.
    `start` gives the teacher's pass, and is called only if that must run.
    """
    split, shape = loader.split, (len(loader.split), layout.width)
    inputs = split.source.fingerprint, split.rows, *loader.view(view), loader.augment.shift
    key = storage.fingerprint(teacher, layout, *inputs)

    def computed() -> Iterator[np.ndarray]:
        for rows, targets in outputs_in_order(start(), loader, batch_size, view):
            if np.isnan(packed := layout.pack(targets)).any():
                raise KdjaxError(
                    "the teacher's outputs hold NaN; check its weights, mean and std, or set "
                    "teacher.precision=float32"
                )
            yield packed
            pause(rows.stop / len(split))

    table = cache.read(key)
    if largest_across_hosts(int(table is None or table.shape != shape)) or table is None:
        return cache.write(key, shape, np.float32, computed(), jointly=jax.process_count() > 1)
    return table
