"""The numbers of each step, worked out on the host from the config."""

import dataclasses
from typing import Any

import numpy as np

from kdjax.config.loss import WEIGHTS, LossConfig, Schedule
from kdjax.config.training import TrainConfig
from kdjax.errors import KdjaxError
from kdjax.losses.schedules import ramp
from kdjax.training.batch import Settings


@dataclasses.dataclass(frozen=True)
class Timetable:
    train: TrainConfig
    loss: LossConfig
    steps_per_epoch: int

    def __post_init__(self) -> None:
        steps = np.linspace(0, self.steps - 1, 10_000).round()
        for name, values in self._weights(steps / self.steps_per_epoch).items():
            if values.min() < -1e-9:
                raise KdjaxError(
                    f"loss.{name} is `rest`, which comes to {values.min():.3g} as the other "
                    "weights add up to more than 1; give it a number"
                )

    @property
    def steps(self) -> int:
        return self.train.steps or self.train.epochs * self.steps_per_epoch

    def __call__(self, steps: np.ndarray, active: np.ndarray) -> Settings:
        epochs, train = steps / self.steps_per_epoch, self.train
        default_decay = 0.01 if train.optimizer == "adamw" else 0
        numbers = {name: values.clip(0) for name, values in self._weights(epochs).items()} | {
            "learning_rate": self._learning_rate(steps),
            "temperature": self._value(self.loss.temperature, epochs),
            "weight_decay": default_decay if train.weight_decay is None else train.weight_decay,
            "momentum": train.momentum,
        }
        full = {name: np.full(steps.shape, value, np.float32) for name, value in numbers.items()}
        return Settings(**full, active=active)

    def _learning_rate(self, steps: np.ndarray) -> np.ndarray:
        train, factor = self.train, np.ones(steps.shape)
        warmup = train.warmup_steps or train.warmup_epochs * self.steps_per_epoch
        if train.schedule == "cosine" or train.schedule == "linear":
            remaining = max(self.steps - warmup, 1)
            factor = ramp((steps - warmup) / remaining, 1, 0, train.schedule)
        elif train.schedule == "step":
            passed = steps[:, None] >= np.array(train.milestones) * self.steps_per_epoch
            factor = train.decay ** passed.sum(1)
        return train.learning_rate * factor * ramp((steps + 1) / max(warmup, 1), 0, 1)

    def _weights(self, epochs: np.ndarray) -> dict[str, np.ndarray]:
        given = {name: getattr(self.loss, name) for name in WEIGHTS}
        fixed = {
            name: self._value(value, epochs) for name, value in given.items() if value != "rest"
        }
        return {name: fixed.get(name, 1 - np.sum([*fixed.values()], axis=0)) for name in WEIGHTS}

    def _value(self, value: Any, epochs: np.ndarray) -> np.ndarray:
        if not isinstance(value, Schedule):
            return np.full(epochs.shape, value, float)
        if value.end is None:
            return self._value(max(value.start, value.floor), epochs)
        elapsed = np.floor(epochs) if value.per == "epoch" else epochs
        progress = elapsed / (value.epochs or self.steps / self.steps_per_epoch)
        return np.maximum(ramp(progress, value.start, value.end, value.schedule), value.floor)
