"""What is known of the models of a finished run, read from its folder."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kdjax import storage
from kdjax.backends.hosts import lead_answers
from kdjax.config.schema import Config
from kdjax.data.dataset import Dataset, Split
from kdjax.reporting.metrics import read_rows
from kdjax.tasks.display import Metric
from kdjax.training.tally import EpochRow

HEAD_ONLY = "head_only"


@dataclasses.dataclass(frozen=True, eq=False)
class Outcome:
    """One model's entry in summary.json, its rows of metrics, and its outputs on the test set."""

    summary: dict[str, Any]
    rows: list[EpochRow]
    outputs: np.ndarray | None

    @classmethod
    @lead_answers
    def read(cls, folder: Path, role: str) -> "Outcome":
        entry = storage.read_json(folder / "summary.json")[role]
        is_scored = any(key.startswith("test_") and x is not None for key, x in entry.items())
        return cls(
            entry,
            [row for row in read_rows(folder) if row["stage"] == role],
            storage.read_array(folder / "predictions" / f"{role}.npy") if is_scored else None,
        )

    @property
    def held_out(self) -> str:
        """The split that was scored during training."""
        return (
            "validation" if any(key.startswith("validation_") for key in self.summary) else "test"
        )

    def curve(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The epochs that have a metric, and its values."""
        rows = [row for row in self.rows if name in row]
        return np.array([row["epoch"] for row in rows]), np.array([row[name] for row in rows])


def compute_score(outcomes: Sequence[Outcome], test: Split, key: str) -> float:
    """Returns the mean of the metric `key` over seeds."""
    task = test.task
    scores = [task.measure(task.answers(outcome.outputs), test.labels) for outcome in outcomes]
    return float(np.mean([score[key] for score in scores]))


def find_strongest(groups: Sequence[list[Outcome]], test: Split, key: str) -> list[Outcome]:
    """Returns the group of seeds that is best in the metric `key`; the first if some tie."""
    sign = test.task.metrics[key].sign
    return max(groups, key=lambda outcomes: sign * compute_score(outcomes, test, key))


class Setting(NamedTuple):
    """What the search behind a verdict varies."""

    rate: float
    steps: int

    def __str__(self) -> str:
        return f"a learning rate of {self.rate:g} for {self.steps:,} steps"


class Finalist(NamedTuple):
    """The student or the baseline at one setting, with an outcome for each seed."""

    setting: Setting
    outcomes: list[Outcome]


@dataclasses.dataclass(frozen=True)
class Search:
    """The evidence for a firm verdict. Each mapping is by role."""

    validation: dict[str, dict[Setting, float]]
    """The score at each setting; NaN where training diverged. An untuned student has none."""
    finalists: dict[str, list[Finalist]]
    """The best on validation data and, for a side that lost, any further settings that it got."""
    rate_limits: dict[str, tuple[float, float]]
    """The lowest and highest rates that a search may try; a better one may lie beyond them."""
    leading_student_rates: Sequence[float] = ()
    """Those that validation data could not tell from the student's best."""


@dataclasses.dataclass(frozen=True, eq=False)
class Comparison:
    """A student beside its teacher and baseline, with one outcome for each seed."""

    config: Config
    """The student's."""
    data: Dataset
    teacher: Outcome
    students: list[Outcome]
    baselines: list[Outcome]
    head_only: Outcome | None = None
    """A pretrained student with only a new head, which is a baseline too."""
    search: Search | None = None
    confirming: str = ""
    """Without a search: the command that would make one."""
    caveats: tuple[str, ...] = ()

    @property
    def labels(self) -> np.ndarray:
        return self.data.test.labels

    @property
    def metric_key(self) -> str:
        return self.data.task.metric_key(self.config.metric)

    @property
    def metric(self) -> Metric:
        return self.data.task.metrics[self.metric_key]

    @property
    def outputs(self) -> dict[str, np.ndarray]:
        """By role, of those that have any for the test set."""
        return {role: one.outputs for role, one in self.roles.items() if one.outputs is not None}

    @property
    def student(self) -> Outcome:
        return self.students[0]

    @property
    def baseline(self) -> Outcome | None:
        return self.baselines[0] if self.baselines else None

    @property
    def roles(self) -> dict[str, Outcome]:
        named = {
            "teacher": self.teacher,
            HEAD_ONLY: self.head_only,
            "baseline": self.baseline,
            "student": self.student,
        }
        return {role: outcome for role, outcome in named.items() if outcome}

    def seeds(self, role: str) -> list[Outcome]:
        trained = {"student": self.students, "baseline": self.baselines}
        return trained[role] if role in trained else [self.roles[role]]

    def finalist(self, role: str) -> Finalist:
        """Returns the strongest; only a side that lost has several."""
        assert self.search is not None
        return max(
            self.search.finalists[role], key=lambda one: self.metric.sign * self.score(one.outcomes)
        )

    def contestant(self, role: str) -> list[Outcome]:
        """The seeds that the verdict compares. Of two baselines, it takes the stronger."""
        is_searched = self.search and role in self.search.finalists
        rivals = [self.finalist(role).outcomes if is_searched else self.seeds(role)]
        rivals += [[self.head_only]] if role == "baseline" and self.head_only else []
        return find_strongest(rivals, self.data.test, self.metric_key)

    @property
    def head_only_leads(self) -> bool:
        return self.contestant("baseline")[0] is self.head_only

    def score(self, outcomes: Sequence[Outcome], key: str | None = None) -> float:
        """The mean on the test set, by default of the config's metric."""
        return compute_score(outcomes, self.data.test, key or self.metric_key)
