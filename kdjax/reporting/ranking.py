"""A sweep's settings in order of their validation scores, and that table as CSV."""

import csv
import dataclasses
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from kdjax.config import text
from kdjax.tasks.display import Metric


@dataclasses.dataclass(frozen=True)
class Entry:
    """One setting, over its seeds."""

    name: str
    changes: dict[str, Any]
    is_baseline: bool
    status: str
    """`finished`, or why it was not."""
    validation: list[float]
    """For a setting that was dropped, as it stood then."""
    test: list[float]
    parameters: int | None = None
    latency_ms: float | None = None
    """These two are given only where a sweep has several students."""

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    def shown(self, key: str) -> str:
        return text.inline(self.changes[key]) if key in self.changes else ""


def spread(scores: Sequence[float], metric: Metric) -> str:
    """The mean and standard deviation."""
    deviation = f" ± {metric.number(float(np.std(scores, ddof=1)))}" if len(scores) > 1 else ""
    return f"{metric.number(float(np.mean(scores)))}{deviation}" if scores else ""


def rank(entries: Sequence[Entry], metric: Metric) -> list[Entry]:
    """The test set plays no part. A tie goes to the baseline, which needs no teacher."""

    def place(entry: Entry) -> tuple[bool, float, bool]:
        score = metric.sign * float(np.mean(entry.validation)) if entry.validation else -np.inf
        return not entry.finished, -score, not entry.is_baseline

    return sorted(entries, key=place)


def smallest_near_best(entries: Sequence[Entry], metric: Metric) -> Entry | None:
    """Of ranked students, on validation data. Near is within a point, or else within 1%."""
    sized = [entry for entry in entries if entry.finished and entry.parameters and entry.validation]
    if not sized:
        return None
    best = np.mean(sized[0].validation)
    margin = 0.01 * (1 if metric.is_share else abs(best)) + 1e-9
    near = (entry for entry in sized if abs(np.mean(entry.validation) - best) <= margin)
    return min(near, key=lambda entry: entry.parameters or 0)


def varied_keys(entries: Sequence[Entry]) -> list[str]:
    keys = dict.fromkeys(key for entry in entries for key in entry.changes)
    values = {key: {entry.shown(key) for entry in entries} - {""} for key in keys}
    return [key for key in keys if len(values[key]) > 1] or list(keys)


def to_csv(entries: Sequence[Entry]) -> str:
    keys = list(dict.fromkeys(key for entry in entries for key in entry.changes))
    scores = [f"{split}_{what}" for split in ("validation", "test") for what in ("mean", "std")]
    costs = ["parameters", "latency_ms"] * any(entry.parameters for entry in entries)
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(
        map(_as_text, ["rank", "member", "baseline", *keys, *scores, "seeds", "status", *costs])
    )
    for position, entry in enumerate(entries, start=1):
        row = [position, entry.name, entry.is_baseline, *(_cell(entry, key) for key in keys)]
        for values in (entry.validation, entry.test):
            row.append(float(f"{np.mean(values):.6g}") if values else "")
            row.append(float(f"{np.std(values, ddof=1):.6g}") if len(values) > 1 else "")
        writer.writerow(
            [
                *row,
                len(entry.validation or entry.test),
                entry.status,
                *(getattr(entry, cost) for cost in costs),
            ]
        )
    return output.getvalue()


def _cell(entry: Entry, key: str) -> Any:
    value = entry.changes.get(key)
    if isinstance(value, int | float):
        return value
    return _as_text(value if isinstance(value, str) else entry.shown(key))


def _as_text(cell: str) -> str:
    """Spreadsheets run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
