"""Reads the usual symptoms of a poor distillation from a run's own numbers."""

import shlex
from typing import NamedTuple

import numpy as np

from kdjax.reporting.outcome import Comparison, Outcome
from kdjax.reporting.verdict import Verdict

FEWEST_EPOCHS = 4  # shorter curves have no shape to read


class Finding(NamedTuple):
    symptom: str
    evidence: str
    cause: str
    override: str


def diagnose(comparison: Comparison, verdict: Verdict) -> list[Finding]:
    """Each symptom that the student shows, with an override to try."""
    last = comparison.student.rows[-1]
    has_labels = comparison.data.train.labelled.any()  # most advice is on their weight
    if not (has_labels and last["soft_weight"] + last["feature_weight"]):
        return []
    case = _Case(comparison, verdict)
    checks = [case.below_baseline, case.overfits, case.feature_scale]
    if len(case.scores) >= FEWEST_EPOCHS:
        checks += [case.stalls, *[case.loss_falls_alone, case.slow] * bool(case.task.temperatures)]
    return [finding for check in checks if (finding := check())]


class _Case:
    """One student's curves. Scores are signed here so that more is always better."""

    def __init__(self, comparison: Comparison, verdict: Verdict) -> None:
        self.comparison, self.verdict = comparison, verdict
        self.student, self.task = comparison.student, comparison.data.task
        self.key, self.split = self.task.training_metric, self.student.held_out
        self.metric = self.task.metrics[self.key]
        self.epochs, self.scores = self._curve(self.student)
        self.temperature = self.student.rows[-1]["temperature"]
        soft, hard = (self.student.curve(name)[1] for name in ("soft_weight", "hard_weight"))
        self.soft_share = soft / np.maximum(soft + hard, 1e-9)
        labels = comparison.data.splits[self.split].labels
        # One standard error: a smaller change means nothing.
        self.margin = self.task.standard_error(self.key, abs(self.scores[-1]), labels)

    def below_baseline(self) -> Finding | None:
        if self.verdict.gap.sign >= 0:
            return None
        soft = 0.3 if self.soft_share[-1] > 0.5 else 0.1
        return Finding(
            "The student is below its baseline",
            f"The gap is {self.verdict.gap}.",
            "It may inherit the teacher's errors, or be too small to follow it.",
            _weights(soft, 1 - soft),
        )

    def loss_falls_alone(self) -> Finding | None:
        scores, middle = self.scores, len(self.scores) // 4
        before, after = (self.student.rows[self.epochs[i] - 1]["loss"] for i in (middle, -1))
        is_flat = after <= 0.8 * before and scores[-1] <= scores[middle] + self.margin
        if self.temperature <= 4 or self.verdict.gap.sign > 0 or not is_flat:
            return None
        return Finding(
            f"The loss falls but {self.metric.name} does not rise",
            f"From epoch {self.epochs[middle]} the loss fell from {before:.3g} to {after:.3g}, "
            f"while {self.split} {self.metric.name} went {self._course(scores, middle)}.",
            f"A temperature of {self.temperature:g} may be too high.",
            "loss.temperature=3",
        )

    def slow(self) -> Finding | None:
        late = len(self.scores) - 1 - max(1, len(self.scores) // 3)
        is_rising = self.scores[-1] > self.scores[late] + 2 * self.margin
        is_level = self.verdict.answer and self.verdict.gap.sign <= 0
        if self.temperature >= 4 or not (is_rising and is_level):
            return None
        return Finding(
            "Slow convergence, no better than the baseline",
            f"After epoch {self.epochs[late]} it still went {self._course(self.scores, late)}, "
            f"and the gap to the baseline is {self.verdict.gap}.",
            f"A temperature of {self.temperature:g} may be too low.",
            "loss.temperature=7",
        )

    def overfits(self) -> Finding | None:
        sign, held_out = self.metric.sign, self.scores[-1]
        trained = sign * self.student.rows[-1][f"train_{self.key}"]
        teacher = self.comparison.teacher.summary.get(f"{self.split}_{self.key}")
        caught_up = teacher is not None and held_out >= sign * teacher - self.margin
        usual_lead = 0.05 if self.metric.is_share else abs(held_out) / 4
        is_ahead = trained - held_out > usual_lead + 2 * self.margin
        if not is_ahead or self.soft_share[-1] >= 0.7 or caught_up:
            return None
        return Finding(
            "The student overfits",
            f"Its {self.metric.name} is {self._show(trained)} on training data and "
            f"{self._show(held_out)} on {self.split} data.",
            "Too little soft weight.",
            _weights(0.8, 0.2),
        )

    def stalls(self) -> Finding | None:
        if self.comparison.baseline is None or self.soft_share[0] < 0.7:
            return None
        scores, margin, alone = self.scores, self.margin, self._curve(self.comparison.baseline)[1]
        early = int(np.argmax(scores >= scores[-1] - 2 * margin))  # where it levelled off
        if len(alone) != len(scores) or early > len(scores) / 3:
            return None
        if alone[-1] <= max(scores[-1] + margin, alone[early] + 2 * margin):
            return None
        return Finding(
            "A quick start, then a stall",
            f"From epoch {self.epochs[early]} it went {self._course(scores, early)}, while the "
            f"baseline went {self._course(alone, early)}.",
            "Too much soft weight early.",
            _weights(*(f"{{schedule: cosine, start: {start}, end: 0.5}}" for start in (0.1, 0.9))),
        )

    def feature_scale(self) -> Finding | None:
        first = self.student.summary["first_step"]["feature_loss"]
        if first <= 10 or self.student.rows[0]["feature_weight"] <= 0.01:
            return None
        return Finding(
            "The feature loss starts above 10",
            f"It was {first:.3g} at the first step.",
            "The features' scales differ; the `mse` loss normalises them.",
            "loss.feature_weight=0.01",
        )

    def _curve(self, outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
        epochs, scores = outcome.curve(f"{outcome.held_out}_{self.key}")
        return epochs, self.metric.sign * scores

    def _show(self, score: float) -> str:
        return self.metric.show(self.metric.sign * score)

    def _course(self, scores: np.ndarray, start: int) -> str:
        return f"from {self._show(scores[start])} to {self._show(scores[-1])}"


def _weights(soft: object, hard: object) -> str:
    """Both are spelled out, as `rest` would be negative beside a large feature weight."""
    return shlex.join([f"loss.soft_weight={soft}", f"loss.hard_weight={hard}"])
