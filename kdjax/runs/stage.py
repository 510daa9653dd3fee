"""One model to train, checked before any training starts."""

import dataclasses
import functools
from typing import Any

import numpy as np

from kdjax import storage
from kdjax.backends.hosts import on_lead
from kdjax.backends.mesh import Devices
from kdjax.behaviour import environment
from kdjax.config.schema import Config, ModelConfig
from kdjax.config.training import AUTO, MAX_EPOCHS, TrainConfig
from kdjax.data.batching import steps_per_epoch
from kdjax.data.dataset import Dataset, Split
from kdjax.data.loader import Loader
from kdjax.errors import KdjaxError
from kdjax.formats.pretrained import open_model
from kdjax.models.pure_module import has_weights
from kdjax.runs.workdir import Inputs, Workdir
from kdjax.teachers.teacher import Teacher
from kdjax.training import memory
from kdjax.training.checkpoints import Checkpoints
from kdjax.training.learner import Learner
from kdjax.training.rehearsal import check_methods, rehearse
from kdjax.training.schedule import Timetable
from kdjax.training.step import Recipe
from kdjax.training.tally import EpochRow
from kdjax.training.vocabulary import Vocabulary

STEP_OVERHEAD = 2 * 10**6  # however small a step is, it takes as long as this many operations
ACTIVATION_OPERATIONS = 300  # likewise for each activation's trips through memory in a step


class Starts:
    """A model's starting point for each seed, shared by the stages that train it."""

    def __init__(
        self,
        config: ModelConfig,
        data: Dataset,
        given: Any = None,
        output_names: tuple[str, ...] | None = None,
    ) -> None:
        """`given` is the module, class or factory, if the model was passed as an object."""
        self.at = functools.cache(open_model(config, data, True, given, output_names))
        self.given = given
        self.rehearse = functools.cache(lambda one: rehearse(one, lambda: self.at(0).variables))


@dataclasses.dataclass(eq=False)
class Stage:
    """Making one raises whatever error its training would, so make them all before any starts."""

    role: str
    config: Config
    data: Dataset
    starts: Starts
    train: TrainConfig
    teacher_features: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    taught: memory.Taught | None = None

    def __post_init__(self) -> None:
        train, data, self.loss = self.train, self.data, self.config.loss
        if not (self.loss.uses_teacher or data.train.labelled.any()):
            raise KdjaxError("with no labels, only a trained teacher can teach; add labels")
        self.folder = Workdir(storage.path(self.config.workdir))
        self.start = self.starts.at(self.config.seed)
        recipe = Recipe.of(self.start.model, train, self.loss, self.teacher_features, data.train)
        check_methods(recipe, train)
        self.recipe, self.code = self.starts.rehearse(recipe)
        if self.start.model.is_own_code:
            self.code = self.code + self.starts.at(0).code
        per_epoch = steps_per_epoch(len(data.train), train.batch_size)
        if self.role == "teacher" and train.epochs == AUTO and not train.steps:
            labels = int(data.train.labelled.sum())  # it learns nothing from the other examples
            steps = train.epochs_for(labels) * steps_per_epoch(labels, train.batch_size)
            train = train.model_copy(update={"steps": steps})
        self.train = train = _with_epochs(train, train.epochs_for(len(data.train)))
        if train.augment.student_only and any(
            len(theirs) > 1 for *_, theirs in recipe.objective.pairs
        ):
            raise KdjaxError(
                "the teacher's features would not line up with the student's view; match only "
                "`pooled` features, or set train.augment.student_only=false"
            )
        if train.keep == "best" and data.validation is None:
            raise KdjaxError(
                f"the {self.role}'s best epoch is chosen on validation data; set data.validation"
            )
        self.timetable = Timetable(train, self.loss, per_epoch)
        devices = Devices.for_batch(train.batch_size // train.accumulate)
        self.taught = self.taught if self.loss.uses_teacher else None
        self.recipe = memory.arranged(self.recipe, train, self.taught, devices)
        self.devices = self.recipe.devices or devices
        self.loader()
        self.failure: str | None = None
        self.trained = self.reused = False

    @property
    def split(self) -> Split:
        """With no teacher, the labelled examples recur to fill an epoch, each in a new view."""
        if self.loss.uses_teacher:
            return self.data.train
        rows = np.flatnonzero(self.data.train.labelled)
        return self.data.train.subset(np.tile(rows, -(-len(self.data.train) // len(rows))))

    @property
    def inputs(self) -> Inputs:
        """Those of a student, beside its teacher's."""
        contents = {"data": self.data.fingerprint}
        if self.config.student.origin or has_weights(self.starts.given):
            contents["student's starting point"] = self.start.fingerprint
        return Inputs(contents, {"code of the student or loss": self.code} if self.code else {})

    @property
    def operations(self) -> int:
        """Roughly, of all its steps."""
        model, train = self.start.model, self.train
        example = 3 * model.cost.flops + ACTIVATION_OPERATIONS * model.cost.activation_count
        step = example * train.batch_size + 20 * model.parameters + STEP_OVERHEAD
        return step * self.timetable.steps

    @property
    def reuses_targets(self) -> bool:
        """Whether the teacher's outputs are cached, so that other stages get them for free."""
        views = self.train.augment.for_teacher.distinct_views
        return views is not None and not self.loss.active_features

    def count_teacher_operations(self, teacher: Teacher) -> int:
        """Returns roughly what the teacher's passes over its training split take."""
        passes = self.train.epochs
        if self.reuses_targets:
            passes = min(passes, self.train.augment.for_teacher.distinct_views or passes)
        return teacher.flops * len(self.split) * passes

    @property
    def is_finished(self) -> bool:
        """Not if its config now asks for more epochs than it has had."""
        entry = self.folder.summary().get(self.role, {})
        is_own = "member" not in entry  # and not a copy of a tuned trial
        has_epochs = entry.get("epochs") == self.train.epochs
        return is_own and has_epochs and self.folder.has_finished(self.role)

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder.path / "checkpoints" / self.role)

    @functools.cached_property
    def cache_key(self) -> str | None:
        """Covers all that its training depends on. One with a teacher or shards is not shared."""
        if self.loss.uses_teacher or self.devices.shards:
            return None
        config, model = self.config, self.start.model
        seeds = config.seed, config.data.seed
        start = self.start.fingerprint, model.task, model.ending, self.code
        course = self.train, self.loss, self.loader().augment, self.devices.count
        choice = self.data.task.metric_key(config.metric) if self.train.keep == "best" else None
        return storage.fingerprint(
            environment(), self.data.fingerprint, seeds, start, course, choice
        )

    def loader(self) -> Loader:
        augment, options = self.train.augment, self.config.data
        if self.role != "teacher" and not self.loss.uses_teacher:
            augment = augment.model_copy(update={"views": None})  # the limit only spares a teacher
        return Loader(
            self.split, self.data.modality, self.devices, options.memory_gb, augment, options.seed
        )

    def resume(self, vocabulary: Vocabulary) -> Learner:
        fresh = self.recipe.init(vocabulary.narrow(self.start.variables), self.config.seed)
        if self.cache_key:
            self.reused = on_lead(functools.partial(self.checkpoints.adopt, self.cache_key))
        merit = self._merit if self.train.keep == "best" else None
        return Learner(self.recipe, self.timetable, fresh, self.checkpoints, self.devices, merit)

    def _merit(self, row: EpochRow) -> float | None:
        task = self.data.task
        score = row.get(f"validation_{(key := task.metric_key(self.config.metric))}")
        return None if score is None else task.metrics[key].sign * score


def _with_epochs(train: TrainConfig, epochs: int) -> TrainConfig:
    if epochs > MAX_EPOCHS:
        raise KdjaxError(
            f"{train.steps:,} steps are over the limit of {MAX_EPOCHS:,} epochs; lower them"
        )
    return train.model_copy(update={"epochs": epochs})
