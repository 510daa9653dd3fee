"""The end of a run or a sweep: the verdict, the summary, the report and the closing table."""

import dataclasses
import functools
import math
import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from kdjax.reporting import tables
from kdjax.reporting.console import console
from kdjax.reporting.outcome import HEAD_ONLY, Comparison, Outcome, Search
from kdjax.reporting.ranking import Entry
from kdjax.reporting.report import render, render_report
from kdjax.reporting.verdict import judge
from kdjax.runs import head_only, results, version1, version2_verdict
from kdjax.runs.contest import Contest, estimate_search_operations
from kdjax.runs.planner import Planner
from kdjax.runs.stage import Stage
from kdjax.runs.teacher_setup import TeacherSetup
from kdjax.runs.trials import Trials

_OF_THE_VERDICT = ("verdict", "gap", "noise", "share_of_lead", "best_learning_rates")


AUTO_COST_FRACTION = 0.5  # of the run's own operations, which `confirm: auto` may add
AUTO_MIN_OPERATIONS = 5e12  # two cores do this many in about a minute


@dataclasses.dataclass
class Conclusion:
    planner: Planner
    setup: TeacherSetup
    students: Sequence[Stage]
    """One for each seed."""
    baselines: Sequence[Stage]

    def confirm(self, finished: Iterable[Stage]) -> Search | None:
        """Fits any second baseline, and trains what a firm verdict needs if the budget allows.

        If the config's own baseline is not trained yet, the tuned one takes its place.
        """
        student = self.students[0]
        if not (self.baselines and student.loss.uses_teacher):
            return None
        second_baseline = None
        if self._has_head_only:
            head_only.fit(student, self.planner.folder)
            second_baseline = Outcome.read(self.planner.folder.path, HEAD_ONLY)
        templates = {"student": student, "baseline": self.baselines[0]}
        trials = Trials(self.planner, self.setup, templates, finished, self.budget)
        if search := version2_verdict.restore_search(self.planner.folder, trials, self.students):
            return search
        contest = Contest(trials, self.students, self.baselines[0], second_baseline)
        search = contest.settle()
        if contest.tuned_baseline and not self.baselines[0].is_finished:
            self.baselines = [contest.tuned_baseline]
        return search

    @functools.cached_property
    def _has_head_only(self) -> bool:
        is_contest = self.baselines and self.students[0].loss.uses_teacher
        return bool(is_contest) and head_only.suits(self.students[0])

    @property
    def budget(self) -> float:
        """The operations that confirming may take. They are counted, so any machine agrees."""
        config, student = self.planner.config, self.students[0]
        if config.confirm is True:
            return math.inf
        if not (config.confirm and config.baseline and self.planner.version > 1):
            return 0
        teacher = self.setup.teacher
        held_out_count = sum(map(len, student.data.splits.values())) - len(student.data.train)
        run_cost = student.count_teacher_operations(teacher) + teacher.flops * held_out_count
        own_stages = [*self.students, *self.baselines, self.setup.stage]
        run_cost += sum(stage.operations for stage in own_stages if stage)
        budget = max(AUTO_COST_FRACTION * run_cost, AUTO_MIN_OPERATIONS)
        # A search that cannot finish is not begun.
        search_cost = len(self.students) * estimate_search_operations(self.baselines[0])
        return budget if search_cost <= budget else 0

    def publish(
        self, search: Search | None, kept: Stage, config: str, entries: Sequence[Entry] = ()
    ) -> str:
        """Writes summary.json and report.html, and prints the result. For the lead host only.

        Args:
            search: what `confirm` gave.
            kept: the stage whose model is the folder's `student/`.
            config: its config, for the report.
            entries: a sweep's ranking.

        Returns:
            The result as a notebook shows it.
        """
        folder = self.planner.folder
        comparison = self._compare(search, "sweep" if entries else "train")
        verdict = judge(comparison)
        summary = {role: outcome.summary for role, outcome in comparison.roles.items()}
        if entries:
            summary["student"] = self._read(kept, "student").summary | {
                "member": kept.folder.path.name
            }
        elif self.baselines and self.baselines[0].folder != folder:
            results.copy_trial(self.baselines[0].folder, folder, "baseline")
            summary["baseline"]["member"] = self.baselines[0].folder.path.name
        own = {key: x for key, x in summary["student"].items() if key not in _OF_THE_VERDICT}
        for role, entry in (summary | {"student": own | verdict.facts}).items():
            folder.record(role, entry)
        report = folder.publish(
            "report.html", render_report(folder.path.name, comparison, verdict, config, entries)
        )

        tables.print_comparison(comparison, verdict)
        if not any(stage.trained or stage.reused for stage in self.planner.stages):
            console().print("\nThis had finished already, so nothing was trained.")
        console().print(f"\nModel: {folder.path / 'student'}\nReport: {report}")
        return render("notebook.html", verdict=verdict, models=tables.model_cells(comparison))

    def _compare(self, search: Search | None, command: str) -> Comparison:
        teacher, student = self.setup.teacher, self.students[0]
        taught = Outcome.read(self.setup.folder.path, "teacher")
        taught.summary.update(self._costs("teacher", teacher.answer, teacher.flops))
        folder = self.planner.folder
        typed = shlex.join(["kdjax", command, "--config", str(folder.config_file), "confirm=true"])
        again = f"kdjax.distill(..., workdir={str(folder.path)!r}, confirm=True)"
        is_unfair = (
            self.planner.version == 1 and not search and not student.data.train.labelled.all()
        )
        return Comparison(
            config=student.config.model_copy(update={"teacher": self.setup.config.teacher}),
            data=student.data,
            teacher=taught,
            students=[self._read(stage, "student") for stage in self.students],
            baselines=[self._read(stage, "baseline") for stage in self.baselines],
            head_only=Outcome.read(folder.path, HEAD_ONLY) if self._has_head_only else None,
            search=search,
            confirming=again if self.planner.given else typed,
            caveats=(*self.setup.caveats, *[version1.CAVEAT] * is_unfair),
        )

    def _read(self, stage: Stage, role: str) -> Outcome:
        outcome = Outcome.read(stage.folder.path, stage.role)
        # One architecture has one latency, whatever its weights.
        is_students = stage.start.model is self.students[0].start.model
        start = self.students[0].start if is_students else stage.start
        timed = "student" if is_students else role
        outcome.summary.update(self._costs(timed, start.logits, start.model.cost.flops))
        return outcome

    @functools.cached_property
    def _latencies(self) -> dict[str, float | None]:
        """By role. Those of an earlier try are kept."""
        summary = self.planner.folder.summary()
        return {role: one["latency_ms"] for role, one in summary.items() if "latency_ms" in one}

    def _costs(
        self, role: str, answer: Callable[[np.ndarray], object], flops: int
    ) -> dict[str, Any]:
        if role not in self._latencies:
            example = self.students[0].data.test.sample(1)
            is_sharded = self.students[0].devices.shards or self.setup.devices.shards
            call = functools.partial(answer, example)  # on one device, where it may not fit
            self._latencies[role] = None if is_sharded else results.latency_ms(call)
        costs = {"operations": flops, "latency_ms": self._latencies[role]}
        return {name: value for name, value in costs.items() if value}
