"""Any number of classes for each example."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from kdjax.config.loss import LossConfig
from kdjax.config.schema import TeacherConfig
from kdjax.errors import KdjaxError, abridge
from kdjax.losses.binary import binary_cross_entropy_loss, binary_kl_loss
from kdjax.tasks import class_labels, class_panels, columns, endings
from kdjax.tasks.display import Metric, Panel
from kdjax.tasks.endings import Ending
from kdjax.tasks.task import Loss, Names, Task


@dataclasses.dataclass(frozen=True)
class Multilabel(Task):
    """Labels and answers have a 0 or 1 for each class, and outputs a logit."""

    noun = "classes"
    metrics: ClassVar = {
        "macro_f1": Metric("macro-F1"),
        "micro_f1": Metric("micro-F1"),
        "accuracy": Metric("accuracy"),
    }
    training_metric = "accuracy"
    has_label_lists = True
    soft_losses: ClassVar = {"kl": binary_kl_loss}

    @classmethod
    def of(cls, given: np.ndarray, names: Names) -> Self:
        return cls(columns.name_columns(given[0].size, names))

    def encode(self, given: np.ndarray, origin: str, saved: Sequence[str] | None) -> np.ndarray:
        labels = columns.arrange(given, origin, saved, self.names)
        if not (good := ((labels == 0) | (labels == 1)).all(1)).all():
            raise KdjaxError(
                f"{origin} row {good.argmin()} is not all 0s and 1s; give one for each class"
            )
        return labels.astype(np.int8)

    def blank(self, count: int) -> np.ndarray:
        return np.full((count, len(self.names)), -1, np.int8)

    def is_labelled(self, labels: Any) -> Any:
        return labels[..., 0] >= 0

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Each example's rarest class, which most needs to be on both sides of a split."""
        by_rarity = np.argsort(labels.sum(0), kind="stable")
        return np.where(labels.any(1), by_rarity[labels[:, by_rarity].argmax(1)], -1)

    def describe(self, train: np.ndarray, test: np.ndarray) -> str:
        each = f"; {train.sum(1).mean():.2g} to an example"
        return class_labels.describe(self.names, train.sum(0), test.sum(0)) + each

    def label_weights(self, loss: LossConfig, labels: np.ndarray) -> tuple[float, ...]:
        """Of each class's positive examples, beside its negative ones."""
        if not loss.class_weights:
            return ()
        balanced = (labels == 0).sum(0).clip(1) / labels.sum(0).clip(1)
        return tuple(class_labels.weights(loss.class_weights, self.names, balanced).tolist())

    def hard_term(
        self, labels: jax.Array, mixed_with: Any, weights: tuple[float, ...], smoothing: float
    ) -> tuple[Loss, jax.Array]:
        shares = columns.blended(labels, mixed_with)
        loss = functools.partial(
            binary_cross_entropy_loss, positive_weight=np.array(weights or 1, np.float32)
        )
        return loss, shares + smoothing * (0.5 - shares)

    def row_scores(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return (self.answers(outputs) == labels).all(-1)

    @property
    def temperatures(self) -> Sequence[float]:
        return 1, 2, 3, 6

    def ending_of(self, scores: np.ndarray) -> Ending:
        return "sigmoid" if endings.are_probabilities(scores) else "logits"

    def outputs_from(self, scores: Any, ending: Ending) -> Any:
        return endings.undo(scores, ending)

    def answers(self, outputs: Any) -> Any:
        return outputs > 0

    def decode(self, outputs: np.ndarray) -> Iterator[dict[str, Any]]:
        for logits, shares in zip(outputs, _sigmoid(outputs), strict=True):
            found = np.argsort(-logits)[: np.count_nonzero(logits > 0)]
            yield {
                "classes": [self.names[index] for index in found],
                "probabilities": [round(share, 6) for share in shares[found].tolist()],
            }

    def measure(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Accuracy is of whole rows. A class that is never there nor named has no F1 to count."""
        twice_found, involved = _counts(answers, labels)
        each = twice_found[involved > 0] / involved[involved > 0]
        return {
            "macro_f1": float(each.mean()) if len(each) else 1.0,
            "micro_f1": float(twice_found.sum() / involved.sum()) if len(each) else 1.0,
            "accuracy": float((answers == labels).all(1).mean()),
        }

    def effective_size(self, metric: str, labels: np.ndarray) -> float:
        if metric == "accuracy" or not len(counts := labels.sum(0)[labels.any(0)]):
            return len(labels)
        firm_as = len(counts) ** 2 / (1 / counts).sum() if metric == "macro_f1" else counts.sum()
        return float(min(firm_as, len(labels)))

    def second_opinion(self, metric: str) -> str | None:
        return "macro_f1" if metric == "accuracy" else None

    def blind_spots(self, role: str, answers: np.ndarray, labels: np.ndarray) -> str:
        if not (missed := labels.any(0) & (_counts(answers, labels)[0] == 0)).any():
            return ""
        advice = " For rare classes, set loss.class_weights." * (role == "student")
        return f"The {role} never finds the class {abridge(np.array(self.names)[missed])}.{advice}"

    def panels(
        self, outputs: Mapping[str, np.ndarray], labels: np.ndarray, temperature: float
    ) -> list[Panel]:
        counts = {role: _counts(self.answers(values), labels) for role, values in outputs.items()}
        scores = {role: found / involved.clip(1) for role, (found, involved) in counts.items()}
        return [class_panels.by_class("F1", self.names, labels.sum(0), scores)]

    def estimate(self, estimator: Any) -> tuple[Callable[[Any], Any], tuple[str, ...] | None]:
        predict, _ = super().estimate(estimator)

        def probabilities(inputs: Any) -> Any:
            if not isinstance(found := predict(inputs), list):
                return found
            # Forests give an array for each class, with a column for each value that they saw.
            pairs = zip(found, estimator.classes_, strict=True)
            return np.stack([shares @ np.asarray(values) for shares, values in pairs], axis=1)

        return probabilities, None

    def misplaced(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
        return columns.misplaced(_sigmoid(outputs), labels)

    def check_skill(self, outputs: np.ndarray, labels: np.ndarray, teacher: TeacherConfig) -> None:
        """Each class is split at its median, as a rare one's logit may never pass 0."""
        mixed = labels.any(0) & ~labels.all(0)
        high, there = (outputs > np.median(outputs, 0))[:, mixed], labels[:, mixed] == 1
        if mixed.any():
            balanced = (np.mean(high, 0, where=there) + np.mean(~high, 0, where=~there)).mean() / 2
            class_labels.check_above_chance(balanced, 0.5, teacher.min_accuracy)


def _counts(answers: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The top and the bottom of each class's F1."""
    return 2 * (answers & (labels == 1)).sum(0), answers.sum(0) + labels.sum(0)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))
