"""report.html: one page that needs no script and no network."""

from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np

from kdjax.losses.fused import TERMS
from kdjax.reporting import charts, ranking, tables
from kdjax.reporting.diagnosis import diagnose
from kdjax.reporting.outcome import Comparison
from kdjax.reporting.verdict import Verdict


def render(template: str, **values: Any) -> str:
    """One of our templates, in which users' text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kdjax.reporting"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(template).render(values)


def render_report(
    name: str,
    comparison: Comparison,
    verdict: Verdict,
    config: str,
    entries: Sequence[ranking.Entry] = (),
) -> str:
    """A run's report or, with ranked `entries`, a sweep's."""
    search, metric = comparison.search, comparison.metric
    temperature = comparison.student.rows[-1]["temperature"]
    return render(
        "report.html",
        name=name,
        verdict=verdict,
        confirming=comparison.confirming,
        metric=metric,
        models=tables.model_cells(comparison),
        savings=tables.savings(comparison),
        setup=tables.setup(comparison),
        search=tables.search_cells(comparison, search) if search else None,
        findings=diagnose(comparison, verdict),
        ranking=tables.ranking_cells(entries, metric) if entries else None,
        heat=_heat_map(entries, metric.sign),
        smallest=tables.smallest_student(entries, metric),
        spread=ranking.spread,
        charts=[chart for chart in _curves(comparison) if chart],
        size=(charts.WIDTH, charts.HEIGHT),
        panels=comparison.data.task.panels(comparison.outputs, comparison.labels, temperature),
        config=config,
    )


def _curves(comparison: Comparison) -> list[charts.Chart | None]:
    student, task = comparison.student, comparison.data.task
    trained = {
        role: outcome
        for role, outcome in comparison.roles.items()
        if role in ("baseline", "student")
    }

    def scores(split: str, key: str, title: str) -> charts.Chart | None:
        metric = task.metrics[key]
        curves = {role: outcome.curve(f"{split}_{key}") for role, outcome in trained.items()}
        scaled = {role: (x, y * (100 if metric.is_share else 1)) for role, (x, y) in curves.items()}
        return charts.line_chart(f"{title} {metric.name}{', %' * metric.is_share}", scaled)

    def by_term(suffix: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {
            name: student.curve(name + suffix) for name in (t.removesuffix("_loss") for t in TERMS)
        }

    return [
        scores(student.held_out, comparison.metric_key, student.held_out),
        scores("train", task.training_metric, "training"),
        *(
            charts.line_chart(f"{name} loss", {name: curve})
            for name, curve in by_term("_loss").items()
        ),
        charts.line_chart("weighted terms", by_term("_loss_weighted")),
        charts.line_chart("weights", by_term("_weight")),
        charts.line_chart(
            "temperature", {"student": student.curve("temperature")} if task.temperatures else {}
        ),
        charts.line_chart("learning rate", {"student": student.curve("learning_rate")}),
    ]


def _heat_map(entries: Sequence[ranking.Entry], sign: int) -> dict[str, Any] | None:
    """The best entry for each pair of values of the first two keys that vary."""
    distilled = [entry for entry in entries if not entry.is_baseline]
    keys = ranking.varied_keys(distilled)[:2]
    if not keys or not (means := [sign * np.mean(e.validation) for e in distilled if e.finished]):
        return None
    down, across = keys if len(keys) == 2 else ("", keys[0])
    cells: dict[tuple[str, str], tuple[ranking.Entry, float]] = {}
    for entry in distilled:  # best first
        heat = (sign * np.mean(entry.validation or [0]) - min(means)) / (np.ptp(means) or 1)
        cells.setdefault((entry.shown(down), entry.shown(across)), (entry, float(heat)))
    in_order = sorted(distilled, key=lambda entry: entry.name)
    rows, columns = (list(dict.fromkeys(e.shown(key) for e in in_order)) for key in (down, across))
    return {"down": down, "across": across, "rows": rows, "columns": columns, "cells": cells}
