"""What all layers share."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from kdjax import backends
from kdjax.backends.backend import PORTABLE, Backend
from kdjax.backends.mesh import Devices
from kdjax.losses.rows import AxisName


class Outputs(NamedTuple):
    """What a model computes, and what a student learns from."""

    logits: Any
    """Shape (..., outputs). For regression they are the predictions themselves."""
    features: dict[str, Any]
    """Activations by name, channels last."""


class Init:
    """Draws initial weights with NumPy, which needs no compiling and is alike on every backend.

    With no seed it gives placeholders that take no memory, for a model about to be loaded.
    """

    def __init__(self, seed: int | None) -> None:
        self._random = None if seed is None else np.random.default_rng(seed)

    def constant(self, shape: tuple[int, ...], value: float) -> np.ndarray:
        return np.broadcast_to(np.float32(value), shape)

    def uniform(self, shape: tuple[int, ...], bound: float) -> np.ndarray:
        if self._random is None:
            return self.constant(shape, 0)
        return (2 * self._random.random(shape, np.float32) - 1) * np.float32(bound)

    def normal(self, shape: tuple[int, ...], std: float) -> np.ndarray:
        if self._random is None:
            return self.constant(shape, 0)
        return self._random.standard_normal(shape, np.float32) * np.float32(std)


@dataclasses.dataclass(frozen=True, eq=False)
class Context:
    """What layers need to know of a call, beside its inputs."""

    mask: jax.Array | None = None
    """Which rows of the batch are real."""
    axis_name: AxisName = None
    """The named axis that the batch is split over."""
    backend: Backend = dataclasses.field(default_factory=lambda: backends.current())
    devices: Devices | None = None
    """Those that share the batch under `jit`, for a layer that must say where its arrays lie."""
    rematerialize: bool = False
    """Whether a layer that can should compute its activations again, and not keep them."""


class Layer(nnx.Module):
    """A module that is handed the `Context` of each call, wherever in a model it sits."""

    context = Context(backend=PORTABLE)
