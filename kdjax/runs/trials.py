"""The extra trainings behind a verdict: ordinary runs in `confirm/`, within a budget."""

import functools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from kdjax.backends.hosts import on_lead
from kdjax.config.loading import override
from kdjax.config.schema import Config
from kdjax.config.training import MAX_EPOCHS, TrainConfig
from kdjax.errors import KdjaxError
from kdjax.reporting.outcome import Setting
from kdjax.runs.members import train_members
from kdjax.runs.planner import Planner
from kdjax.runs.stage import Stage
from kdjax.runs.teacher_setup import TeacherSetup

log = logging.getLogger(__name__)

VALIDATION_FRACTION = 0.2  # of the labels, held out for the search if there is no validation split


class TrialUnavailable(Exception):
    """A trial is needed that is not stored and cannot be trained."""


class Trials:
    """Trains variants of the student and the baseline, or finds them stored.

    A stored trial counts against the budget too, so a resumed run decides as the first try did.
    """

    def __init__(
        self,
        planner: Planner,
        setup: TeacherSetup,
        templates: Mapping[str, Stage],
        finished: Iterable[Stage],
        budget: float,
    ) -> None:
        """Sets up the trials, and trains nothing yet.

        Args:
            planner: of the run or sweep.
            setup: the student's teacher.
            templates: by role, the stage whose learning rate, length and seed the trials vary.
            finished: stages that need not be trained again.
            budget: the operations that the trials may take in all.
        """
        self._planner, self._setup, self._templates = planner, setup, templates
        self.budget = budget
        self._spent = 0.0
        # The models of version 1 had other batches than new ones would.
        self._stages = {_get_key(stage.config): stage for stage in finished if planner.version > 1}
        self._given = set(self._stages.values())
        self._charged = set(self._given)
        self._taught_splits = {templates["student"].config.data}

    def get_default_setting(self, role: str) -> Setting:
        """Returns the config's own learning rate and steps."""
        template = self._templates[role]
        return Setting(template.train.learning_rate, template.timetable.steps)

    def find_given_rates(self) -> set[float]:
        """Returns the rates at which the run or sweep itself trained either side."""
        given_keys = {_get_key(stage.config) for stage in self._given}
        return {
            rate
            for rate in {stage.train.learning_rate for stage in self._given}
            for template in self._templates.values()
            if _get_key(override(template.config, [("train.learning_rate", rate)])) in given_keys
        }

    def run(
        self, role: str, settings: Sequence[Setting], seeds: Sequence[int], for_search: bool = False
    ) -> list[list[Stage]]:
        """Returns for each setting a stage for each seed, which has finished or diverged.

        Args:
            role: `student` or `baseline`.
            settings: what to train.
            seeds: for each setting.
            for_search: whether they need a validation split, even at the cost of some labels.

        Raises:
            TrialUnavailable: if that would exceed the budget.
        """
        groups = [
            [self._plan(role, setting, seed, for_search) for seed in seeds] for setting in settings
        ]
        stages = [stage for group in groups for stage in group]
        for stage in stages:
            self._charge(stage)
        pending = [stage for stage in stages if not (stage.failure or read_entry(stage))]
        if pending and self._spent > self.budget:
            raise TrialUnavailable
        title = f"confirming: {role} {'search' if for_search else 'on all labels'}"
        train_members([(stage, self._setup) for stage in pending], self._planner.version, title)
        for stage in pending:
            if stage.failure:
                entry = {"diverged": stage.failure}
                on_lead(functools.partial(stage.folder.record, "student", entry))
        return groups

    def find_stored(
        self, role: str, setting: Setting, seeds: Sequence[int], for_search: bool = False
    ) -> list[Stage]:
        """Like `run` for one setting, but returns no stages if any would have to be trained."""
        budget, self.budget = self.budget, 0
        try:
            return self.run(role, [setting], seeds, for_search)[0]
        except TrialUnavailable:
            return []
        finally:
            self.budget = budget

    @functools.cached_property
    def _validation_changes(self) -> dict[str, Any]:
        """The overrides that give the search a validation split."""
        student = self._templates["student"]
        if student.data.validation is not None:
            return {}
        train = student.data.train
        count = max(1, round(VALIDATION_FRACTION * len(set(train.identities[train.labelled]))))
        # A count would be of documents, which packed rows are not.
        changes = {"data.validation": VALIDATION_FRACTION if train.packed_from else count}
        try:
            self._planner.dataset(override(student.config, changes.items()).data)
        except KdjaxError:
            log.warning("There are too few labels to choose a learning rate, so none is firm.")
            raise TrialUnavailable from None
        return changes

    def _plan(self, role: str, setting: Setting, seed: int, for_search: bool) -> Stage:
        template = self._templates[role]
        changes: dict[str, Any] = {"seed": seed, "train.learning_rate": setting.rate}
        name = f"{role}-rate{setting.rate!r}"
        if template.train.keep == "last":
            changes["train.evaluate_every"] = MAX_EPOCHS  # the last epoch is always scored
        if setting.steps < template.timetable.steps:
            changes |= _shorten(template.train, setting.steps, template.timetable.steps)
            name += f"-steps{setting.steps}of{template.timetable.steps}"
        holds_out = for_search and template.data.validation is None
        name += f"-seed{seed}-search" if holds_out else f"-seed{seed}"

        config = override(template.config, changes.items())
        is_known = not holds_out and _get_key(config) in self._stages
        if not (is_known or self.budget or self._planner.folder.has(f"confirm/{name}")):
            raise TrialUnavailable
        if holds_out:
            config = override(config, self._validation_changes.items())
        key = _get_key(config)
        if key not in self._stages:
            directory = self._planner.folder.path / "confirm" / name
            self._stages[key] = self._planner.member(config, self._setup, seed, directory)
        return self._stages[key]

    def _charge(self, stage: Stage) -> None:
        if stage in self._charged:
            return
        self._charged.add(stage)
        self._spent += stage.operations
        is_new_split = stage.config.data not in self._taught_splits
        if stage.loss.uses_teacher and (is_new_split or not stage.reuses_targets):
            self._taught_splits.add(stage.config.data)
            self._spent += stage.count_teacher_operations(self._setup.teacher)


def read_entry(stage: Stage) -> dict[str, Any]:
    """Returns its entry in summary.json, which is empty until it has finished or diverged."""
    entry = stage.folder.summary().get(stage.role, {})
    return entry if stage.is_finished or "diverged" in entry else {}


def _shorten(train: TrainConfig, steps: int, full_steps: int) -> dict[str, Any]:
    """Returns the overrides that compress the whole schedule into `steps`."""
    fraction = steps / full_steps
    return {
        "train.steps": steps,
        "train.warmup_epochs": train.warmup_epochs * fraction,
        "train.warmup_steps": math.ceil(train.warmup_steps * fraction),
        "train.milestones": [epoch * fraction for epoch in train.milestones],
        "train.average": train.average ** (1 / fraction),
    }


def _get_key(config: Config) -> str:
    """Returns a key that is equal for configs that give one model from one teacher."""
    included = {"seed", "data", "student", "loss", "train"}
    return config.model_dump_json(include=included, exclude={"train": {"evaluate_every"}})
