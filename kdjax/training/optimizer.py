"""Optimizers that update as their PyTorch namesakes do."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import optax

from kdjax.backends.mesh import Devices
from kdjax.config.training import TrainConfig
from kdjax.training.batch import Settings


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """An optimizer's form. Its numbers come with each step."""

    name: str
    nesterov: bool = False
    clip_norm: float | None = None
    beta2: float = 0.999
    decays_vectors: bool = True

    @classmethod
    def of(cls, config: TrainConfig) -> "Optimizer":
        return cls(
            config.optimizer,
            config.nesterov,
            config.clip_norm,
            config.beta2,
            config.weight_decay_on == "all",
        )

    @functools.partial(jax.jit, static_argnums=0)
    def init(self, params: optax.Params) -> optax.OptState:
        return self(Settings(learning_rate=0.0)).init(params)

    @functools.cache  # noqa: B019, as there are few optimizers
    def init_on(self, devices: Devices) -> Callable[[optax.Params], optax.OptState]:
        """`init`, with the state made where it belongs."""
        layout = None if devices.shards else devices.replicated
        return jax.jit(lambda params: devices.keep_layout(self.init(params)), out_shardings=layout)

    def __call__(self, settings: Settings) -> optax.GradientTransformation:
        clip = optax.clip_by_global_norm(self.clip_norm) if self.clip_norm else optax.identity()
        if self.name == "muon":
            return optax.chain(clip, self._muon(settings))
        matrices = functools.partial(jax.tree.map, lambda array: array.ndim > 1)
        decay = optax.add_decayed_weights(
            settings.weight_decay, None if self.decays_vectors else matrices
        )
        if self.name == "sgd":
            direction = optax.trace(settings.momentum, self.nesterov)
        else:
            direction = optax.scale_by_adam(settings.momentum, self.beta2)
        # Only AdamW keeps the decay out of the momentum.
        middle = (direction, decay) if self.name == "adamw" else (decay, direction)
        return optax.chain(clip, *middle, optax.scale(-settings.learning_rate))

    def _muon(self, settings: Settings) -> optax.GradientTransformation:
        """Muon for matrices and kernels, and AdamW for the rest.

        Optax's own `muon` would give AdamW Nesterov's momentum too.
        """

        def as_matrix(array: jax.Array) -> optax.contrib.MuonDimensionNumbers:
            return optax.contrib.MuonDimensionNumbers(tuple(range(array.ndim - 1)), array.ndim - 1)

        def to_adamws_size(update: jax.Array, _: object) -> jax.Array:
            """So that its rates carry over."""
            return update * 0.2 * max(math.prod(update.shape[:-1]), update.shape[-1]) ** 0.5

        muon = optax.chain(
            optax.contrib.scale_by_muon(
                beta=settings.momentum,
                weight_dimension_numbers=functools.partial(jax.tree.map, as_matrix),
            ),
            optax.stateless_with_tree_map(to_adamws_size),
            optax.add_decayed_weights(settings.weight_decay),
            optax.scale(-settings.learning_rate),
        )
        adamw = optax.adamw(
            settings.learning_rate,
            b2=self.beta2,
            weight_decay=settings.weight_decay * self.decays_vectors,
        )
        by_rank = functools.partial(
            jax.tree.map, lambda array: "muon" if array.ndim > 1 else "adam"
        )
        return optax.partition({"muon": muon, "adam": adamw}, by_rank)
