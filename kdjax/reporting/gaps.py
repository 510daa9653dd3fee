"""How far apart two groups of models are on the test set, and how far chance could put them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from kdjax.data.dataset import Split
from kdjax.reporting.outcome import Outcome
from kdjax.tasks.display import Metric

RESAMPLES = 400
MOST_RESAMPLED = 20_000  # a larger test set's noise is scaled down from that of this many
MOST_VALUES = 200_000  # likewise, where each example has many labels


class Gap(NamedTuple):
    value: float
    """Positive if the first group is the better, whichever way the metric runs."""
    noise: float
    """Half the width of its 95% interval."""
    metric: Metric

    @property
    def sign(self) -> int:
        """0 if it is within the noise."""
        return int(np.sign(self.value)) if abs(self.value) > self.noise else 0

    def __str__(self) -> str:
        value = f"{'+' * int(self.value >= 0)}{self.metric.number(self.value + 0.0)}"  # not −0
        meaning = ", where more is better" * (self.metric.sign < 0)
        return f"{value} ± {self.metric.difference(self.noise)}{meaning}"


def gap_between(first: Sequence[Outcome], second: Sequence[Outcome], test: Split, key: str) -> Gap:
    """Each group has one outcome for each seed, and `key` is the metric's."""
    task, labels, metric = test.task, test.labels, test.task.metrics[key]
    groups = [[task.answers(outcome.outputs) for outcome in group] for group in (first, second)]

    def scores(rows: np.ndarray | slice) -> list[np.ndarray]:
        return [np.array([task.measure(x[rows], labels[rows])[key] for x in one]) for one in groups]

    # Both groups are scored on each resampled test set, so that only their differences count.
    size = min(len(labels), MOST_RESAMPLED, max(1000, MOST_VALUES // labels[0].size))
    random = np.random.default_rng(0)
    resampled = (scores(random.integers(len(labels), size=size)) for _ in range(RESAMPLES))
    spread = np.std([ours.mean() - theirs.mean() for ours, theirs in resampled])

    ours, theirs = scores(slice(None))
    noise = np.hypot(1.96 * spread * np.sqrt(size / len(labels)), _from_seeds(ours, theirs))
    value = metric.sign * (ours.mean() - theirs.mean())
    # Resampling finds no noise where every example agrees, but three examples never show anything.
    least = 3 / task.effective_size(key, labels) * (1 if metric.is_share else abs(value))
    return Gap(float(value), float(max(noise, least)), metric)


def _from_seeds(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Welch's interval, as one side often varies far more than the other."""
    sides = [side for side in (ours, theirs) if len(side) > 1]
    variances = np.array([side.var(ddof=1) / len(side) for side in sides])
    if not variances.any():
        return 0
    freedom = variances.sum() ** 2 / (variances**2 / [len(side) - 1 for side in sides]).sum()
    return float(special.stdtrit(freedom, 0.975) * np.sqrt(variances.sum()))
