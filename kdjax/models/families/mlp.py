"""A multilayer perceptron."""

import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx

from kdjax.config.fields import Count, Fraction
from kdjax.config.schema import CutConfig
from kdjax.errors import KdjaxError
from kdjax.models.families.family import Family, keep_units, most_active
from kdjax.models.layers import Init, Linear, Outputs


class MLP(nnx.Module):
    """ReLU layers `fc1`, `fc2` and so on. Its features are `hidden1`, `hidden2` and so on."""

    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        init: Init,
        hidden: pydantic.conlist(Count, max_length=1000) = (256, 256),  # type: ignore[valid-type]
        dropout: Fraction = 0,
    ) -> None:
        widths = [math.prod(input_shape), *hidden, num_classes]
        for number, (inputs, outputs) in enumerate(itertools.pairwise(widths), start=1):
            setattr(self, f"fc{number}", Linear(inputs, outputs, init))
        self.depth = len(widths) - 1
        self.dropout = nnx.Dropout(dropout)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None = None) -> Outputs:
        if x.ndim == 4:  # flatten as PyTorch does, so that its weights carry over
            x = jnp.moveaxis(x, -1, 1)
        x = x.reshape(x.shape[0], -1)
        features = {}
        for number in range(1, self.depth):
            x = features[f"hidden{number}"] = jax.nn.relu(getattr(self, f"fc{number}")(x))
            x = self.dropout(x, rngs=rngs)
        return Outputs(getattr(self, f"fc{self.depth}")(x), features)


class MLPs(Family):
    examples = ("mlp",)

    def factory(self, name: str) -> Callable[..., nnx.Module] | None:
        return MLP if name == "mlp" else None

    def cut(
        self,
        arrays: Mapping[str, Any],
        options: Mapping[str, Any],
        wanted: CutConfig,
        activity: Callable[[str], np.ndarray],
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """Nothing fixes a ReLU unit's scale, so it counts by what it sends to the next layer."""
        if wanted.layers or wanted.heads or not wanted.hidden:
            raise KdjaxError("an MLP is cut by from_teacher.hidden alone; set that key")
        kept, widths = dict(arrays), []
        for number in range(1, len(arrays) // 2):
            first, second = f"fc{number}", f"fc{number + 1}"
            sent = activity(f"hidden{number}") * np.square(arrays[f"{second}.weight"]).sum(0)
            units = most_active(sent, wanted.hidden)
            keep_units(kept, {first: units}, second, units)
            widths.append(len(units))
        return kept, dict(options) | {"hidden": widths}
