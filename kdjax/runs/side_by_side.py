"""Finished runs and sweeps in one table and one page."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import filesize

from kdjax import storage
from kdjax.config import text
from kdjax.errors import KdjaxError, abridge, local_path
from kdjax.reporting.console import console
from kdjax.reporting.gaps import Gap
from kdjax.reporting.report import render
from kdjax.reporting.tables import Cells, print_cells
from kdjax.runs.workdir import Workdir, deciding_values
from kdjax.tasks import find_task
from kdjax.tasks.display import Metric

_SEAL = "\n<!-- {} -->\n"  # a digest of the rest, which tells our own page from a user's


def compare(locations: Sequence[str], output: str | None) -> None:
    """Prints the table, and writes the page to `output`, by default compare.html."""
    paths = dict.fromkeys(storage.path(location).resolve() for location in locations)
    shared = len(Path(os.path.commonpath([Path(*path.parent.parts) for path in paths])).parts)
    runs = {"/".join(path.parts[shared:]): Workdir(path) for path in paths}
    configs = {name: run.config() for name, run in runs.items()}
    if len(tasks := {config.task for config in configs.values()}) > 1:
        raise KdjaxError(
            f"these runs are of different tasks ({abridge(sorted(tasks))}); name those of one"
        )
    first = next(iter(configs.values()))
    metrics = find_task(first.task).metrics
    key = first.metric or next(iter(metrics))

    roles = [f"{role}{metrics[key].unit}" for role in ("teacher", "baseline", "student")]
    results = [["run", *roles, "verdict", "gap", "parameters", "size", "latency"]]
    for name, run in runs.items():
        own_metric = metrics[configs[name].metric or next(iter(metrics))]
        results.append([name, *_results(run.summary(), key, metrics[key], own_metric)])
    settings = _differences({name: deciding_values(one, "sweep") for name, one in configs.items()})
    notes = [f"Scores are test {metrics[key].name}. To choose among settings, use a sweep."]
    if len({run.data_fingerprint for run in runs.values()}) > 1:
        notes.insert(0, "These runs had different data or splits, so their scores may not compare.")

    path = local_path(output or "compare.html")
    _write(path, render("compare.html", results=results, settings=settings, notes=notes))
    for cells in (results, settings):
        if cells[1:]:
            print_cells(cells)
    console().print(*notes, f"Page: {path}", sep="\n")


def _results(summary: dict[str, Any], key: str, metric: Metric, own_metric: Metric) -> list[str]:
    scores = [
        summary.get(role, {}).get(f"test_{key}") for role in ("teacher", "baseline", "student")
    ]
    student = summary.get("student", {})
    gap = Gap(student["gap"], student["noise"], own_metric) if "gap" in student else None
    shown = [
        *(score is not None and metric.number(score) for score in scores),
        student.get("verdict") if student else "unfinished",
        gap and f"{gap}{f' of {own_metric.name}' * (own_metric != metric)}",
        "parameters" in student and f"{student['parameters']:,}",
        "size_bytes" in student and filesize.decimal(student["size_bytes"]),
        "latency_ms" in student and f"{student['latency_ms']:.3g} ms",
    ]
    return [cell or "–" for cell in shown]


def _differences(values: dict[str, dict[str, Any]]) -> Cells:
    keys = dict.fromkeys(key for own in values.values() for key in own)
    rows = [[key, *(text.inline(own.get(key)) for own in values.values())] for key in keys]
    return [["what differs", *values], *(row for row in rows if len(set(row[1:])) > 1)]


def _write(path: Path, page: str) -> None:
    def sealed(content: str) -> str:
        return content + _SEAL.format(storage.fingerprint(content))

    before = path.read_bytes().decode(errors="replace") if path.exists() else sealed("")
    if before != sealed(before[: -len(sealed(""))]):
        raise KdjaxError(f"{path} is not a page that kdjax wrote as it is; choose another --output")
    storage.write_text(path, sealed(page))
