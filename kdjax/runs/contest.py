"""Trains what a firm verdict needs, and no more.

Whichever side loses must have been tuned. The baseline always is, which few labels make cheap. An
untuned student can only understate a win, so it is tuned only if it does not win as it is.

Validation data chooses each side's setting. Test scores only pick further settings for the side
that lost, and so can only shrink a win.
"""

import logging
import math
from collections.abc import Iterable, Sequence

import numpy as np

from kdjax.data.batching import steps_per_epoch
from kdjax.reporting.gaps import Gap, gap_between
from kdjax.reporting.outcome import (
    Finalist,
    Outcome,
    Search,
    Setting,
    compute_score,
    find_strongest,
)
from kdjax.runs.search import GridSearch, choose_initial_steps, list_step_counts
from kdjax.runs.stage import Stage
from kdjax.runs.trials import Trials, TrialUnavailable, read_entry

log = logging.getLogger(__name__)

SEED_COUNTS = (3, 5)  # for a gap near the noise
MAX_RETRIES = 3  # settings that the loser gets in place of those that collapsed
USUAL_TRIAL_COUNT = 7  # of the baseline's search, in trainings of its initial length
# Without seeds to measure their spread by, a gap must be twice the noise of a test set of at most
# this size: that spread does not shrink as the test set grows.
SINGLE_SEED_TEST_SIZE = 1000
SINGLE_SEED_MARGIN = 2


def estimate_search_operations(baseline: Stage) -> float:
    """Returns roughly what tuning this baseline takes."""
    fraction = _choose_initial_steps(baseline) / baseline.timetable.steps
    return USUAL_TRIAL_COUNT * fraction * baseline.operations


class Contest:
    """Decides from stored scores alone, so a second try takes the same path as the first."""

    def __init__(
        self, trials: Trials, students: Sequence[Stage], baseline: Stage, head_only: Outcome | None
    ) -> None:
        """Sets up a contest, and trains nothing yet.

        Args:
            trials: trains the variants of either side.
            students: the config's student, with each of its seeds.
            baseline: the config's student without a teacher. It need not be trained.
            head_only: a second baseline, if there is one.
        """
        self._trials, self._baseline, self._head_only = trials, baseline, head_only
        self._data = students[0].data
        self._metric_key = self._data.task.metric_key(students[0].config.metric)
        self._metric = self._data.task.metrics[self._metric_key]
        self._given_seeds = [stage.config.seed for stage in students]
        self._searches: dict[str, GridSearch] = {}
        self.tuned_baseline: Stage | None = None
        """The baseline at the setting that validation data chose, once `settle` has trained it."""

    def settle(self) -> Search | None:
        """Returns the evidence for a firm verdict, or None if the budget does not reach one."""
        try:
            self._tune("baseline")
            if not self._baseline.is_finished:
                self._trials.budget += self._baseline.operations  # the tuned one replaces it
            self.tuned_baseline = self._train_best("baseline", len(self._given_seeds))[1][0]
            finalists = self._compare()
            if self._measure_gap(finalists).sign <= 0:
                self._tune("student")
                finalists = self._compare()
        except TrialUnavailable:
            return None
        validation = {
            role: {setting: self._metric.sign * score for setting, score in search.scores.items()}
            for role, search in self._searches.items()
        }
        rate_limits = {role: search.rate_limits for role, search in self._searches.items()}
        leading_rates = [setting.rate for setting in self._rank("student")]
        return Search(validation, finalists, rate_limits, leading_rates)

    def _tune(self, role: str) -> None:
        search = self._searches[role] = self._create_search(role, "validation")
        if role == "baseline":
            search.search_rates(_choose_initial_steps(self._baseline), search.initial_rates)
            search.search_step_counts(list_step_counts(self._baseline.timetable.steps))
        else:
            search.search_rates(self._trials.get_default_setting(role).steps, search.initial_rates)

    def _compare(self) -> dict[str, list[Finalist]]:
        """Adds seeds while the gap is near the noise. The loser gets further settings."""
        given_count = len(self._given_seeds)
        for seed_count in [given_count, *(n for n in SEED_COUNTS if n > given_count)]:
            finalists = {
                role: [read_finalist(*self._train_best(role, seed_count))]
                for role in ("student", "baseline")
            }
            gap = self._measure_gap(finalists)
            if gap.value <= 0 and "student" not in self._searches:
                break  # no seeds are spent on a student that has yet to be tuned
            if gap.sign:
                loser = "baseline" if gap.sign > 0 else "student"
                finalists[loser] += self._train_challengers(loser, finalists[loser][0], seed_count)
                gap = self._measure_gap(finalists)
            if self._is_conclusive(gap, seed_count):
                break
        return finalists

    def _is_conclusive(self, gap: Gap, seed_count: int) -> bool:
        if seed_count >= SEED_COUNTS[0]:
            return not gap.noise / 2 < abs(gap.value) <= gap.noise
        size_ratio = max(1, len(self._data.test) / SINGLE_SEED_TEST_SIZE)
        return abs(gap.value) > SINGLE_SEED_MARGIN * math.sqrt(size_ratio) * gap.noise

    def _train_challengers(self, role: str, chosen: Finalist, seed_count: int) -> list[Finalist]:
        """Trains the loser at the settings that a small validation split may have overlooked."""
        validation_search = self._searches[role]
        search = self._create_search(role, "test")
        search.add(validation_search.scores)
        full_steps = self._trials.get_default_setting(role).steps
        step_counts = [next(iter(validation_search.scores)).steps]
        if seed_count >= SEED_COUNTS[0]:
            # Near the noise, a setting that is only a little better can decide.
            step_counts = sorted({full_steps, *(setting.steps for setting in search.scores)})
        for steps in step_counts:
            search.search_rates(steps, [(search.best or chosen.setting).rate])

        best = next(iter(search.rank()), chosen.setting)
        settings = {best, next(iter(search.rank(full_steps)), Setting(best.rate, full_steps))}
        if role == "baseline" and self._baseline.is_finished:
            settings.add(self._trials.get_default_setting(role))
        challengers = self._train_finalists(role, settings - {chosen.setting}, seed_count)

        # Training can collapse without diverging, above all near the highest stable rate. So the
        # loser also gets each setting whose trial, on fewer labels, clearly beat all of these.
        for _ in range(MAX_RETRIES):
            strongest = self._find_strongest(role, [chosen, *challengers])
            score = self._metric.sign * compute_score(strongest, self._data.test, self._metric_key)
            untried = search.find_clearly_above(score, settings | {chosen.setting})
            if not untried:
                break
            settings.add(untried[0])
            challengers += self._train_finalists(role, untried[:1], seed_count)
        return challengers

    def _train_finalists(
        self, role: str, settings: Iterable[Setting], seed_count: int
    ) -> list[Finalist]:
        """Trains on all labels, and returns the settings at which no seed diverges."""
        ordered = sorted(settings)
        groups = self._trials.run(role, ordered, self._list_seeds(seed_count))
        return [
            read_finalist(setting, stages)
            for setting, stages in zip(ordered, groups, strict=True)
            if all(stage.is_finished for stage in stages)
        ]

    def _train_best(self, role: str, seed_count: int) -> tuple[Setting, list[Stage]]:
        """Trains on all labels at the best setting at which no seed diverges."""
        for setting in self._rank(role):
            (stages,) = self._trials.run(role, [setting], self._list_seeds(seed_count))
            if all(stage.is_finished for stage in stages):
                return setting, stages
        log.warning(f"No learning rate trains the {role} with every seed, so no verdict is firm.")
        raise TrialUnavailable

    def _rank(self, role: str) -> list[Setting]:
        if role in self._searches:
            return self._searches[role].list_choices()
        return [self._trials.get_default_setting(role)]

    def _create_search(self, role: str, split: str) -> GridSearch:
        """Its scores are of trials that held a validation split out, on `split`."""
        sign, labels = self._metric.sign, np.empty(0)

        def evaluate(settings: Sequence[Setting]) -> list[float]:
            nonlocal labels
            groups = self._trials.run(role, settings, self._given_seeds, for_search=True)
            labels = groups[0][0].data.splits[split].labels
            return [sign * read_score(stages, f"{split}_{self._metric_key}") for stages in groups]

        def standard_error(score: float) -> float:
            return self._data.task.standard_error(self._metric_key, sign * score, labels)

        default_rate = self._trials.get_default_setting(role).rate
        return GridSearch(evaluate, standard_error, default_rate, self._trials.find_given_rates())

    def _measure_gap(self, finalists: dict[str, list[Finalist]]) -> Gap:
        """Returns the student's lead, with each side at its strongest."""
        students = self._find_strongest("student", finalists["student"])
        baselines = self._find_strongest("baseline", finalists["baseline"])
        return gap_between(students, baselines, self._data.test, self._metric_key)

    def _find_strongest(self, role: str, finalists: Sequence[Finalist]) -> list[Outcome]:
        groups = [finalist.outcomes for finalist in finalists]
        if role == "baseline" and self._head_only:
            groups.append([self._head_only])
        return find_strongest(groups, self._data.test, self._metric_key)

    def _list_seeds(self, count: int) -> list[int]:
        return extend_seeds(self._given_seeds, count)


def extend_seeds(seeds: Sequence[int], count: int) -> list[int]:
    """Returns `seeds`, and the next ones after them until there are `count`."""
    first = max(seeds) + 1
    return [*seeds, *(seed % 2**31 for seed in range(first, first + count - len(seeds)))]


def read_finalist(setting: Setting, stages: Sequence[Stage]) -> Finalist:
    return Finalist(setting, [Outcome.read(stage.folder.path, stage.role) for stage in stages])


def read_score(stages: Sequence[Stage], key: str) -> float:
    """Returns the mean of a summary's `key` over seeds, or NaN if one diverged."""
    return float(np.mean([read_entry(stage).get(key, np.nan) for stage in stages]))


def _choose_initial_steps(baseline: Stage) -> int:
    label_count = int(baseline.data.train.labelled.sum())
    steps_per_pass = steps_per_epoch(label_count, baseline.train.batch_size)
    return choose_initial_steps(list_step_counts(baseline.timetable.steps), steps_per_pass)
