"""The members of a sweep: each is an ordinary run, in a folder and with a config of its own."""

import collections
import dataclasses
import math
from collections.abc import Iterable
from typing import Any

from kdjax.config import grid
from kdjax.config.loss import OF_THE_LABELS
from kdjax.config.schema import Config
from kdjax.config.training import AugmentConfig
from kdjax.data.dataset import Dataset
from kdjax.reporting.metrics import read_rows
from kdjax.reporting.ranking import Entry
from kdjax.runs.planner import Planner
from kdjax.runs.stage import Stage
from kdjax.runs.teacher_setup import TeacherSetup
from kdjax.runs.together import train_together
from kdjax.tasks.display import Metric

GROUP_BYTES = 2**30  # of the states that are trained together


@dataclasses.dataclass(eq=False)
class GridPoint:
    """One point of the grid, with a stage for each seed."""

    name: str
    changes: dict[str, Any]
    config: Config
    setup: TeacherSetup
    stages: list[Stage]
    dropped_after: int | None = None

    @property
    def is_baseline(self) -> bool:
        return not self.config.loss.uses_teacher

    @property
    def failure(self) -> str | None:
        return next((stage.failure for stage in self.stages if stage.failure), None)

    @property
    def metric_key(self) -> str:
        return self.stages[0].data.task.metric_key(self.config.metric)

    @property
    def metric(self) -> Metric:
        return self.stages[0].data.task.metrics[self.metric_key]

    def validation(self, epoch: int) -> list[float]:
        """Each seed's score after an epoch."""
        key = f"validation_{self.metric_key}"
        return [read_rows(stage.folder.path)[epoch - 1][key] for stage in self.stages]

    def entry(self) -> Entry:
        status, validation, test = "finished", [], []
        if self.failure:
            status = f"diverged: {self.failure}"
        elif self.dropped_after:
            status = f"dropped after epoch {self.dropped_after}"
            validation = self.validation(self.dropped_after)
        else:
            found = [stage.folder.summary()["student"] for stage in self.stages]
            validation, test = (
                [one[key] for one in found if key in one]
                for key in (f"validation_{self.metric_key}", f"test_{self.metric_key}")
            )
        return Entry(self.name, self.changes, self.is_baseline, status, validation, test)


def baseline_of(config: Config, data: Dataset) -> Config:
    """With no teacher to label them afresh, edits that change the meaning would only weaken it."""
    train = config.train
    if train.augment.edits and not data.modality.edits_keep_labels:
        train = train.model_copy(update={"augment": AugmentConfig()})
    return config.model_copy(update={"loss": config.loss.without_teacher(), "train": train})


def budget(point: GridPoint) -> str:
    """Equal for settings that share a baseline."""
    alone = baseline_of(point.config, point.setup.data)
    return alone.model_dump_json(include={"data", "student", "loss", "train"})


def plan_points(planner: Planner, config: Config) -> list[GridPoint]:
    """The grid's, and a baseline for each way of training the student that it holds."""
    root, seeds = planner.folder.path, dict.fromkeys(config.sweep.seeds or [config.seed])

    def point(name: str, changes: dict[str, Any], member: Config) -> GridPoint:
        setup = planner.setup(member, root / "teachers" / str(len(planner.setups) + 1))
        stages = [
            planner.member(member, setup, seed, root / "members" / f"{name}-seed{seed}")
            for seed in seeds
        ]
        return GridPoint(name, changes, member, setup, stages)

    variants = grid.expand(config)
    baselines: dict[str, tuple[dict[str, Any], Config]] = {}
    width = len(str(len(variants)))
    points = [point(f"{n:0{width}}", *one) for n, one in enumerate(variants, start=1)]
    for one in points:
        alone = baseline_of(one.config, one.setup.data)
        skipped = "train.augment" if alone.train != one.config.train else ()
        own = {
            key: value
            for key, value in one.changes.items()
            if _shapes_the_baseline(key) and not key.startswith(skipped)
        }
        baselines.setdefault(budget(one), (own, alone))
    return points + [
        point(f"baseline-{n}" if len(baselines) > 1 else "baseline", *one)
        for n, one in enumerate(baselines.values(), start=1)
    ]


def _shapes_the_baseline(key: str) -> bool:
    return key.removeprefix("loss.").startswith(OF_THE_LABELS) or not key.startswith(
        ("loss", "teacher")
    )


def epochs_at(stage: Stage, share: float) -> int:
    """The first epoch past this share of the run after which the stage is evaluated."""
    train = stage.train
    return min(
        train.epochs, train.evaluate_every * math.ceil(share * train.epochs / train.evaluate_every)
    )


def train_members(
    members: Iterable[tuple[Stage, TeacherSetup]], version: int, title: str, share: float = 1
) -> None:
    """Takes those that are unfinished to a share of their epochs, sharing their batches."""
    groups = collections.defaultdict(list)
    for stage, setup in members:
        if not stage.is_finished:
            stage.folder.claim("run", stage.config, stage.inputs | setup.inputs, version)
            train, config = stage.train, stage.config
            batches = (
                config.seed,
                config.data,
                train.batch_size,
                train.augment,
                stage.timetable.steps,
            )
            alike = stage.loss.uses_teacher, stage.devices, stage.recipe.model
            groups[setup, *batches, *alike, epochs_at(stage, share)].append(stage)

    parts = []
    for (setup, *_), stages in groups.items():
        size = max(1, GROUP_BYTES // (16 * stages[0].recipe.model.parameters))
        parts += [(setup, stages[start : start + size]) for start in range(0, len(stages), size)]
    sharers = sum(stages[0].loss.uses_teacher for _, stages in parts)
    for number, (setup, stages) in enumerate(parts, start=1):
        name = f"{title} {number}/{len(parts)} ({len(stages)} at once)"
        train_together(stages, setup.teacher, name, epochs_at(stages[0], share), sharers)
