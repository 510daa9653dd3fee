"""Tells whether a user's code still computes what it did, whatever its name."""

import functools
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import numpy as np
import pydantic

from kdjax import backends, storage


class Behaviour(pydantic.BaseModel, frozen=True):
    """A function's exact program, and its values for where other versions trace it otherwise."""

    environment: str
    program: str
    values: list[float]

    @classmethod
    def of(
        cls, function: Callable[..., Any], *arguments: Any, part: Callable[[Any], Any] = lambda x: x
    ) -> "Behaviour":
        """Only a `part` of the outputs is computed, but the program is that of them all."""
        traced = jax.jit(lambda *given: function(*given))  # a new function, so no stale trace
        with jax.default_matmul_precision("highest"):
            program = storage.fingerprint(traced.lower(*arguments).as_text())
            outputs = jax.jit(lambda *given: part(traced(*given)))(*arguments)
        return cls(environment=environment(), program=program, values=summarise(outputs))

    def matches(self, other: "Behaviour") -> bool:
        exact = self.environment != other.environment or self.program == other.program
        return exact and agree(self.values, other.values)


def summarise(outputs: Any) -> list[float]:
    """A few values from each array."""
    flat = [np.asarray(array, np.float32).ravel() for array in jax.tree.leaves(outputs)]
    return np.nan_to_num(np.concatenate([x[:: len(x) // 32 + 1] for x in flat])).tolist()


def agree(first: Sequence[float], second: Sequence[float]) -> bool:
    """To within what another device or half precision inside the model can change."""
    margin = 1e-2 * np.abs(first).max()
    return len(first) == len(second) and np.allclose(first, second, rtol=0, atol=margin)


def environment() -> str:
    """Changes with kdjax's own code, the libraries under it, the devices and their precision."""
    settings = [
        jax.config.values[f"jax_{name}"] for name in ("default_matmul_precision", "enable_x64")
    ]
    return storage.fingerprint(_software(), backends.current(), jax.device_count(), settings)


@functools.cache
def _software() -> str:
    code = [file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))]
    versions = [metadata.version(name) for name in ("jax", "flax", "optax")]
    return storage.fingerprint(code, versions)
