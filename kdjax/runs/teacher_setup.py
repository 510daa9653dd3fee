"""Gets a run its teacher: opened, trained if it must be, and examined."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from kdjax import storage
from kdjax.backends.hosts import on_lead
from kdjax.backends.mesh import Devices
from kdjax.config.schema import Config, TeacherConfig
from kdjax.data.dataset import Dataset
from kdjax.data.loader import Loader
from kdjax.data.splitting import HELD_OUT
from kdjax.formats import hub
from kdjax.formats.model_folder import load
from kdjax.models.pure_module import has_weights
from kdjax.reporting.console import Progress
from kdjax.runs import results
from kdjax.runs.given import Given
from kdjax.runs.stage import Stage, Starts
from kdjax.runs.together import train_alone
from kdjax.runs.workdir import Inputs, Workdir
from kdjax.teachers.examination import check_order, examine
from kdjax.teachers.opening import open_teacher, trained_here
from kdjax.teachers.teacher import Teacher
from kdjax.training.memory import Taught, size_of

LARGEST_COPY = 2**29  # bytes of a given teacher that is copied into the run's folder


class TeacherSetup:
    """Making one checks the teacher's config; `ready` does the long work."""

    def __init__(self, config: Config, data: Dataset, given: Given) -> None:
        self.config, self.data, self.folder = config, data, Workdir(storage.path(config.workdir))
        section = config.teacher
        self.precision = config.teacher_precision
        self.stage: Stage | None = None
        self.teacher: Teacher
        if section.needs_training:
            alone = config.model_copy(update={"loss": config.loss.without_teacher()})
            starts = Starts(section, data, given.teacher)
            self.stage = Stage("teacher", alone, data, starts, section.train)
            self.teacher = trained_here(self.stage.start, section, self.precision)
        else:
            self.teacher = open_teacher(
                section, data, self.precision, given.teacher, given.framing(data), config.loss
            )

        contents = {"data": data.fingerprint}
        if section.weights or has_weights(given.teacher) or not section.needs_training:
            contents["teacher"] = self.teacher.fingerprint
        code = self.stage.code if self.stage else list(self.teacher.code)
        self.inputs = Inputs(contents, {"teacher's code": code} if code else {})

    @property
    def as_trained(self) -> TeacherConfig:
        """The teacher's section for another run that is to have this very teacher."""
        changes: dict[str, object] = {"precision": self.precision}
        if self.stage:
            changes |= {"weights": str(self.folder.path / "teacher"), "finetune": False}
        return self.config.teacher.model_copy(update=changes)

    @property
    def taught(self) -> Taught | None:
        model = self.teacher.on_devices
        return Taught(model, self.precision) if model else None

    @property
    def devices(self) -> Devices:
        size = jnp.dtype(self.precision).itemsize * (self.teacher.parameters or 0)
        return Devices.first().for_model(self.config.train.sharding, size)

    @property
    def caveats(self) -> list[str]:
        """Returns what the report must say of the teacher's knowledge of the test examples."""
        test, section = self.data.test.as_given, self.config.teacher
        trained_on = self.teacher.trained_on
        seen_count = np.isin(test.identities, trained_on).sum()
        if seen_count:
            return [
                f"The teacher was trained on {seen_count:,} of the {len(test):,} test examples, "
                "which flatters it and may flatter the student."
            ]
        # A record that matches no training example may be of the same rows in other columns.
        is_recorded = np.isin(self.data.train.as_given.identities, trained_on).any()
        is_trained_elsewhere = not (section.needs_training or section.fits_head or is_recorded)
        if is_trained_elsewhere and test.origin == HELD_OUT and self.data.train.labelled.any():
            return [
                "The test examples were held out of the training data, so the teacher may have "
                "seen them, which would flatter it and the student. If it was trained on this "
                "data, add a test split that it never saw."
            ]
        return []

    def ready(self) -> Teacher:
        """The trained teacher, once its score has been shown and found to make sense."""
        if self.stage:
            train_alone(self.stage)
            own = self.stage.starts.given
            trained = load(
                self.folder.path / "teacher",
                trust=self.stage.start.model.name if own is None else own,
            )
            self.teacher = trained_here(trained, self.config.teacher, self.precision)
        with Progress("teacher") as progress:
            facts = self.teacher.prepare(self._loader("train"), progress.teaching)
        held_out = self._logits(self.teacher)
        if not self.folder.has("student"):
            # A file of logits may have them for the training split alone.
            name, outputs = next(iter((held_out or self._logits(self.teacher, "train")).items()))
            split = self.data.splits[name]
            for member in self.teacher.members:
                check_order(member.name, split, self._logits(member, name)[name])
            examine(self.config.teacher, name, split, outputs)
        on_lead(lambda: self._record(held_out, facts))
        return self.teacher

    def _logits(self, teacher: Teacher, *names: str) -> dict[str, np.ndarray]:
        """By split, for those that are named or else for those that are held out."""
        data, found = self.data, {}
        with Progress("teacher") as progress:
            for name in names or [name for name in data.splits if name != "train"]:
                found[name] = teacher.logits(self._loader(name), progress.teaching)
        return {name: logits for name, logits in found.items() if logits is not None}

    def _loader(self, split: str) -> Loader:
        data = self.data
        return Loader(data.splits[split], data.modality, self.devices, self.config.data.memory_gb)

    def _record(self, logits: dict[str, np.ndarray], fitted: dict[str, float]) -> None:
        if "teacher" not in self.folder.summary():
            facts: dict[str, Any] = {
                "parameters": self.teacher.parameters,
                "train_seconds": 0,
                **fitted,
            }
            facts |= hub.facts(self.config.teacher.weights)
            copy = self.teacher.predictor
            if copy and (size := size_of(copy.variables)) > LARGEST_COPY:
                copy, facts["size_bytes"] = None, size
            results.save(self.folder, "teacher", copy, self.data, logits, facts)
