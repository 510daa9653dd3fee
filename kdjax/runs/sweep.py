"""A sweep: many settings on one teacher, ranked on validation data."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kdjax.backends.compilation import keep_compilations
from kdjax.backends.hosts import on_lead
from kdjax.config import grid
from kdjax.config.loading import override, to_yaml
from kdjax.config.schema import Config
from kdjax.errors import KdjaxError
from kdjax.reporting import ranking, tables
from kdjax.reporting.console import console, showing_notices
from kdjax.runs import dry_run, results
from kdjax.runs.conclusion import Conclusion
from kdjax.runs.members import GridPoint, budget, epochs_at, plan_points, train_members
from kdjax.runs.planner import Planner
from kdjax.runs.stage import Stage
from kdjax.runs.workdir import Inputs, Workdir

VALIDATION_SHARE = 0.1
RUNGS = (0.25, 0.5)  # the shares of a run after which the worse half is dropped


def sweep(config: Config) -> list[ranking.Entry]:
    """Trains every setting of `config.sweep`, and returns them best first."""
    planner = Planner(config)
    folder = planner.folder
    keep_compilations()
    with showing_notices():
        config, points, inputs = _plan(planner)
        with folder.locked():
            folder.claim("sweep", config, inputs, planner.version)
            for setup in planner.setups.values():
                setup.ready()
            for share in RUNGS if config.sweep.prune else ():
                _train(planner, points, share)
                _drop_worse_half(points, share)
            _train(planner, points, 1)

            entries = _entries(points)
            entries = ranking.rank(entries, points[0].metric) if config.sweep.choose else entries
            on_lead(lambda: folder.publish("ranking.csv", ranking.to_csv(entries)))
            tables.print_cells(tables.ranking_cells(entries, points[0].metric))
            if config.sweep.choose:
                if smallest := tables.smallest_student(entries, points[0].metric):
                    console().print(smallest)
                _conclude(planner, {point.name: point for point in points}, entries)
            return entries


def show_plan(config: Config, devices: int | None) -> None:
    """Checks a sweep, and prints what it would do on this many devices."""
    with showing_notices():
        config, points, inputs = _plan(planner := Planner(config))
        planner.folder.check("sweep", config, inputs)
        stages = {one.folder.path.name: one for point in points for one in point.stages}
        baselines = points[-1].stages if config.sweep.choose else []
        dry_run.print_plan(
            planner,
            stages,
            devices,
            Conclusion(planner, points[0].setup, points[0].stages, baselines),
        )


def _plan(planner: Planner) -> tuple[Config, list[GridPoint], Inputs]:
    """The config with its defaults filled in, and its points."""
    config = planner.config
    if config.sweep.choose and not config.data.validation:
        config = override(config, [("data.validation", VALIDATION_SHARE)])
    if not config.sweep.grid:
        chosen = grid.default_grid(config, planner.dataset(config.data).task.temperatures)
        prune = config.sweep.prune is not False
        config = override(config, [("sweep.grid", chosen), ("sweep.prune", prune)])
    points = plan_points(planner, config)
    if config.sweep.choose and any(one.stages[0].data.validation is None for one in points):
        raise KdjaxError("a sweep selects on validation data; keep data.validation above 0")
    return config, points, Inputs.of_all(one.setup.inputs | one.stages[0].inputs for one in points)


def _train(planner: Planner, points: Sequence[GridPoint], share: float) -> None:
    running = [one for one in points if not (one.dropped_after or one.failure)]
    members = [(stage, point.setup) for point in running for stage in point.stages]
    train_members(members, planner.version, "group", share)


def _drop_worse_half(points: Sequence[GridPoint], share: float) -> None:
    """Among the settings that share a baseline, since no baseline is ever dropped.

    It reads the scores at that very epoch, so a resumed sweep decides as the first try did.
    """
    rivals = collections.defaultdict(list)
    for point in points:
        if not (point.is_baseline or point.dropped_after or point.failure):
            rivals[budget(point)].append(point)
    for group in rivals.values():
        if (epoch := epochs_at(group[0].stages[0], share)) < group[0].stages[0].train.epochs:
            ranked = sorted(
                group, key=lambda point: -point.metric.sign * np.mean(point.validation(epoch))
            )
            for point in ranked[max(2, math.ceil(len(ranked) / 2)) :]:
                point.dropped_after = epoch


def _entries(points: Sequence[GridPoint]) -> list[ranking.Entry]:
    """With each one's size and latency, if they differ in their student."""
    entries = [point.entry() for point in points]
    students = {point.config.student.model_dump_json(): point.stages[0] for point in points}
    if len(students) == 1:
        return entries
    costs: dict[str, Any] = {}
    for key, stage in students.items():
        latency = results.latency_ms(
            functools.partial(stage.start.logits, stage.data.test.sample(1))
        )
        costs[key] = {
            "parameters": stage.start.model.parameters,
            "latency_ms": float(f"{latency:.3g}"),
        }
    return [
        dataclasses.replace(entry, **costs[point.config.student.model_dump_json()])
        for entry, point in zip(entries, points, strict=True)
    ]


def _conclude(planner: Planner, points: dict[str, GridPoint], entries: list[ranking.Entry]) -> None:
    if not (finished := [points[entry.name] for entry in entries if entry.finished]):
        raise KdjaxError("every member diverged; lower train.learning_rate or set train.clip_norm")
    student = next((one for one in finished if not one.is_baseline), finished[0])
    alike = [one for one in finished if one.config.data == student.config.data]
    baselines = next((one.stages for one in alike if one.is_baseline), [])
    conclusion = Conclusion(planner, student.setup, student.stages, baselines)

    reusable = [one for one in alike if one.is_baseline or one.setup is student.setup]
    search = conclusion.confirm([stage for one in reusable for stage in one.stages])

    score, sign = f"validation_{student.metric_key}", student.metric.sign
    best = max(
        finished[0].stages, key=lambda stage: sign * stage.folder.summary()["student"][score]
    )
    alone = {"workdir": f"{planner.folder.path}-best", "baseline": True}
    text = to_yaml(best.config.model_copy(update=alone))

    def publish() -> None:
        _keep_student(planner.folder, best)
        path = planner.folder.publish("best.yaml", text)
        conclusion.publish(search, best, text, entries)
        console().print(f"Best config: {path}")
        if finished[0].is_baseline:
            console().print(
                "The baseline won on validation data, so it is the model that was kept."
            )

    on_lead(publish)


def _keep_student(folder: Workdir, best: Stage) -> None:
    kept = folder.summary().get("student", {})
    is_there = kept.get("member") == best.folder.path.name and kept["epochs"] == best.train.epochs
    if not (is_there and folder.has_finished("student")):
        results.copy_model(best.folder, folder, "student")
