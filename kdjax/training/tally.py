"""Turns the metrics of steps into one row for each epoch."""

import dataclasses
from typing import Any

import numpy as np

from kdjax.losses.fused import TERMS
from kdjax.training.batch import Settings

EMA_DECAY = 0.99
LOSSES = ("loss", *TERMS)
EpochRow = dict[str, Any]


@dataclasses.dataclass
class Tally:
    """The host's side of a model's progress. It is saved with the state, as JSON."""

    step: int = 0
    seconds: float = 0
    history: list[EpochRow] = dataclasses.field(default_factory=list)
    first: dict[str, float] = dataclasses.field(default_factory=dict)
    """The losses of the very first step."""
    latest: dict[str, float] = dataclasses.field(default_factory=dict)
    """The settings of the latest step, and the losses' moving averages."""
    sums: dict[str, float] = dataclasses.field(default_factory=dict)
    """Over this epoch."""

    def add(
        self, metrics: EpochRow, settings: Settings, examples: np.ndarray, labelled: np.ndarray
    ) -> None:
        """Counts some steps; each argument has one value a step."""
        if not (steps := len(examples)):
            return
        self.first = self.first or {name: float(metrics[name][0]) for name in LOSSES}
        recency = (1 - EMA_DECAY) * EMA_DECAY ** np.arange(steps)[::-1]
        for name in LOSSES:
            before = self.latest.get(f"{name}_ema", self.first[name])
            self.latest[f"{name}_ema"] = EMA_DECAY**steps * before + float(recency @ metrics[name])
        shown = ("hard_weight", "soft_weight", "feature_weight", "temperature", "learning_rate")
        self.latest |= {name: float(str(getattr(settings, name)[-1])) for name in shown}

        totals = {"examples": examples, "labelled": labelled, "score": metrics["score"]}
        totals |= {name: examples * metrics[name] for name in LOSSES}
        for name, weight in zip(TERMS, settings.weights, strict=True):
            totals[f"{name}_weighted"] = totals[name] * weight
        if "loss_scale" in metrics:
            self.latest["loss_scale"] = float(metrics["loss_scale"][-1])
            totals["skipped_steps"] = metrics["skipped"]
        for name, values in totals.items():
            self.sums[name] = self.sums.get(name, 0) + float(values.sum(dtype=np.float64))
        self.step += steps

    def close_epoch(self, metric: str, held_out: dict[str, float]) -> EpochRow:
        """`metric` is the one that the steps' scores add up to."""
        sums, self.sums = self.sums, {}
        seconds = self.seconds - (self.history[-1]["seconds"] if self.history else 0)
        row: EpochRow = {"epoch": len(self.history) + 1, "step": self.step}
        row |= {name: total / sums["examples"] for name, total in sums.items() if "loss" in name}
        row |= self.latest
        row |= {f"train_{metric}": sums["score"] / sums["labelled"]} if sums["labelled"] else {}
        row |= {"skipped_steps": int(sums["skipped_steps"])} if "skipped_steps" in sums else {}
        row |= held_out | {"examples_per_second": sums["examples"] / max(seconds, 1e-9)}
        self.history.append(row | {"seconds": self.seconds})
        return self.history[-1]
