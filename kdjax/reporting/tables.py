"""The closing tables and sentences, for the terminal and the report alike."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from rich import box, filesize
from rich.table import Table

from kdjax.config import text
from kdjax.config.schema import ModelConfig, TeacherConfig
from kdjax.data.dataset import Dataset
from kdjax.data.description import describe
from kdjax.reporting import ranking
from kdjax.reporting.console import console
from kdjax.reporting.diagnosis import diagnose
from kdjax.reporting.outcome import Comparison, Search
from kdjax.reporting.verdict import Verdict
from kdjax.tasks.display import Metric

Cells = list[list[str]]
"""A heading row, then the others."""


def model_cells(comparison: Comparison) -> Cells:
    metrics = comparison.data.task.metrics
    scores = [f"{'test ' * (not n)}{metric.name}" for n, metric in enumerate(metrics.values())]
    likeness = comparison.data.task.beside_teacher
    scores += [metric.name for metric in likeness.values()]
    cells = [["", *scores, "parameters", "size", "latency", "training"]]
    for role, outcome in comparison.roles.items():
        entry = outcome.summary
        size = entry.get("size_bytes")
        shown = [
            metric.show(comparison.score(comparison.seeds(role), key))
            if role in comparison.outputs
            else "–"
            for key, metric in metrics.items()
        ]
        found = {metric: entry.get(f"test_{key}") for key, metric in likeness.items()}
        shown += ["–" if value is None else metric.show(value) for metric, value in found.items()]
        values = [
            (entry["parameters"], "{:,}"),
            (size and filesize.decimal(size), "{}"),
            (entry.get("latency_ms"), "{:.3g} ms"),
            (entry["train_seconds"] or None, "{:,.1f} s"),
        ]
        cells.append([role, *shown, *("–" if v is None else form.format(v) for v, form in values)])
    return cells


def savings(comparison: Comparison) -> str:
    """How much smaller and faster than its teacher the student is."""
    teacher, student = comparison.teacher.summary, comparison.student.summary
    phrases = []
    for key, less, more in (
        ("parameters", "has {} fewer parameters", "has {} more parameters"),
        ("operations", "needs {} fewer operations", "needs {} more operations"),
        ("latency_ms", "answers one example {} faster", "answers one example {} slower"),
    ):
        if teacher.get(key) and student.get(key):
            ratio = teacher[key] / student[key]
            phrases.append((less if ratio >= 1 else more).format(f"{max(ratio, 1 / ratio):,.1f}×"))
    listed = " and ".join(filter(None, [", ".join(phrases[:-1]), *phrases[-1:]]))
    return f"Beside its teacher, the student {listed}." if phrases else ""


def setup(comparison: Comparison) -> dict[str, str]:
    """What was trained, and on what."""
    config = comparison.config
    start = f"from the same weights ({Path(config.student.origin or '').name}), with no teacher"
    carried = "; what those weights had learned, even from a teacher, counts as the baseline's"
    alone = start + carried if config.student.origin else "on the labels alone"
    return {
        "data": Path(config.data.source).name,
        **describe(comparison.data),
        "teacher": _model(config.teacher),
        "student": _model(config.student),
    } | ({"baseline": f"the student, trained {alone}"} if comparison.baselines else {})


def _model(section: ModelConfig) -> str:
    if isinstance(section, TeacherConfig):
        if section.ensemble:
            return f"an ensemble of {' and '.join(map(_model, section.ensemble))}"
        if section.logits:
            return f"the logits in {Path(section.logits).name}"
    weights = getattr(section, "origin", section.weights) or ""
    origin = weights if weights.startswith("hf:") else "/".join(Path(weights).parts[-2:])
    parts = [section.model, section.options and text.inline(section.options)]
    return " ".join(str(part) for part in [*parts, origin and f"from {origin}"] if part)


def search_cells(comparison: Comparison, search: Search) -> Cells:
    metric = comparison.metric
    cells = [["", "learning rate", "steps", f"validation{metric.unit}", f"test{metric.unit}"]]
    for role in ("baseline", "student"):
        scores, finalists = search.validation.get(role, {}), dict(search.finalists[role])
        for setting in sorted({*scores, *finalists}, key=lambda one: (one.steps, one.rate)):
            validation = ""
            if setting in scores:
                score = scores[setting]
                validation = "diverged" if np.isnan(score) else metric.number(score)
            test_scores = [comparison.score([seed]) for seed in finalists.get(setting, ())]
            test = ranking.spread(test_scores, metric)
            cells.append([role, f"{setting.rate:g}", f"{setting.steps:,}", validation, test])
    return cells


def ranking_cells(entries: Sequence[ranking.Entry], metric: Metric) -> Cells:
    keys, costs = ranking.varied_keys(entries), any(entry.parameters for entry in entries)
    cells = [
        [
            "member",
            *keys,
            f"validation{metric.unit}",
            f"test{metric.unit}",
            *["parameters", "latency"] * costs,
            "",
        ]
    ]
    for entry in entries:
        shown = [ranking.spread(entry.validation, metric), ranking.spread(entry.test, metric)]
        shown += [f"{entry.parameters:,}", f"{entry.latency_ms:.3g} ms"] if costs else []
        cells.append(
            [entry.name, *map(entry.shown, keys), *shown, "" if entry.finished else entry.status]
        )
    return cells


def smallest_student(entries: Sequence[ranking.Entry], metric: Metric) -> str:
    """A sentence, if the sweep has several students."""
    if not (entry := ranking.smallest_near_best(entries, metric)):
        return ""
    return (
        f"The smallest model within {'a point' if metric.is_share else '1%'} of the best on "
        f"validation data is member {entry.name}, with {entry.parameters:,} parameters."
    )


def print_data(source: str, data: Dataset) -> None:
    lines = [f"  {name:<12}{phrase}" for name, phrase in describe(data).items()]
    console().print(f"Read {source}:", *lines, sep="\n")


def print_cells(cells: Cells) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for position, heading in enumerate(cells[0]):
        table.add_column(heading, justify="right" if position else "left", overflow="fold")
    for row in cells[1:]:
        table.add_row(*row)
    console().print(table, soft_wrap=False)


def print_comparison(comparison: Comparison, verdict: Verdict) -> None:
    screen = console()
    if verdict.warning:
        screen.print(f"\n{verdict.warning}")
    print_cells(model_cells(comparison))
    lines = [f"{verdict.headline}. {verdict.detail}", *verdict.notes, savings(comparison)]
    screen.print(*filter(None, lines), sep="\n")
    if comparison.config.student.origin and comparison.baselines:
        screen.print(f"The baseline is {setup(comparison)['baseline']}.")
    if verdict.answer == "unconfirmed" and comparison.confirming:
        screen.print(f"To confirm it, keeping what is finished:\n  {comparison.confirming}")
    for finding in diagnose(comparison, verdict):
        screen.print(
            f"\n{finding.symptom}. {finding.evidence} {finding.cause}\n  Try: {finding.override}"
        )
