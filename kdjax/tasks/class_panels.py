"""The report's sections on a classifier."""

from collections.abc import Mapping, Sequence

import numpy as np

from kdjax.tasks.display import Cell, Panel, Table, percent

MOST_CLASSES = 30
MOST_CONFUSED = 12
TEMPERATURES = (1, 2, 4, 8)


def panels(
    names: Sequence[str], logits: Mapping[str, np.ndarray], labels: np.ndarray, temperature: float
) -> list[Panel]:
    answers = {role: values.argmax(-1) for role, values in logits.items()}
    counts = np.bincount(labels, minlength=len(names))
    recalls = {
        role: np.bincount(labels, answer == labels, len(names)) / counts.clip(1)
        for role, answer in answers.items()
    }
    found = [
        by_class("accuracy", names, counts, recalls),
        _confusions(names, answers["student"], labels),
    ]
    if "teacher" in logits:
        found.append(_agreement(answers, labels))
        found.append(_soft_targets(names, logits["teacher"], labels, temperature))
    return found


def by_class(
    metric: str, names: Sequence[str], counts: np.ndarray, scores: Mapping[str, np.ndarray]
) -> Panel:
    """Each role's score on each class. Of many, those that the student does worst on."""
    shown, note = np.flatnonzero(counts), ""
    if len(shown) > MOST_CLASSES:
        note = f"The {MOST_CLASSES} of {len(shown):,} classes that the student does worst on."
        shown = shown[np.argsort(scores["student"][shown])[:MOST_CLASSES]]
    rows: list[list[str | Cell]] = [["class", "examples", *scores]]
    rows += [
        [names[i], f"{counts[i]:,}", *(percent(score[i], role) for role, score in scores.items())]
        for i in shown.tolist()
    ]
    return Panel(f"Test {metric} by class, %", [Table(rows)], note)


def confusion(answers: np.ndarray, labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Counts by true and by answered class, for sorted `classes` and then all others as one."""
    size = len(classes) + 1
    actual, named = (
        np.where(np.isin(side, classes), np.searchsorted(classes, side), size - 1)
        for side in (labels, answers)
    )
    return np.bincount(actual * size + named, minlength=size * size).reshape(size, size)


def _confusions(names: Sequence[str], answers: np.ndarray, labels: np.ndarray) -> Panel:
    """Of many classes, those in the most errors."""
    wrong = answers != labels
    errors = np.bincount(np.r_[labels[wrong], answers[wrong]], minlength=len(names))
    shown = np.sort(np.argsort(-errors, kind="stable")[:MOST_CONFUSED])
    headings = [names[i] for i in shown] + ["all others"] * (len(shown) < len(names))
    counts = confusion(answers, labels, shown)[: len(headings), : len(headings)]
    rows: list[list[str | Cell]] = [["", *headings]]
    rows += [
        [name, *(Cell(f"{n or ''}", (n / max(row.sum(), 1)) ** 0.5, "student") for n in row)]
        for name, row in zip(headings, counts, strict=True)
    ]
    note = "Test examples by their true class (rows) and the student's answer (columns)."
    return Panel("The student's confusions", [Table(rows)], note, "shades")


def _agreement(answers: Mapping[str, np.ndarray], labels: np.ndarray) -> Panel:
    teacher = answers["teacher"]
    shared = f"same as one of the teacher's {(teacher != labels).sum():,} errors"
    rows = [["", "agrees with the teacher", "errors", shared]]
    for role in [role for role in answers if role != "teacher"]:
        agrees, wrong = answers[role] == teacher, answers[role] != labels
        rows.append(
            [role, f"{agrees.mean():.2%}", f"{wrong.sum():,}", f"{(wrong & agrees).sum():,}"]
        )
    note = (
        "The last column counts test examples on which a model gives the same wrong answer as the "
        "teacher. If the student has more of those than the baseline, it learned them."
    )
    return Panel("Agreement and inherited errors", [Table(rows)], note)


def _soft_targets(
    names: Sequence[str], logits: np.ndarray, labels: np.ndarray, temperature: float
) -> Panel:
    """The teacher's likeliest classes for an unsure, a typical and a sure example."""
    temperatures = sorted({*TEMPERATURES, temperature})
    top = np.partition(logits, -2, axis=-1)[:, -2:]
    by_margin = np.argsort(top[:, 1] - top[:, 0])
    tables = []
    for kind, quantile in (("unsure", 0.02), ("typical", 0.5), ("sure", 0.95)):
        row = by_margin[int(quantile * len(by_margin))]
        weights = np.exp((logits[row] - logits[row].max()) / np.array(temperatures)[:, None])
        shares = weights / weights.sum(1, keepdims=True)
        rows: list[list[str | Cell]] = [["class", *(f"T\u00a0{t:.3g}" for t in temperatures)]]
        rows += [
            [names[i], *(percent(share, "teacher") for share in shares[:, i])]
            for i in np.argsort(-logits[row])[:5]
        ]
        tables.append(Table(rows, f"{kind}: test row {row}, labelled {names[labels[row]]}"))
    return Panel("Soft targets: the teacher's probabilities, %", tables)
