"""One class for each example."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from kdjax.config.loss import LossConfig
from kdjax.config.schema import TeacherConfig
from kdjax.errors import KdjaxError, abridge
from kdjax.losses.dist import dist_loss
from kdjax.losses.divergences import jsd_loss, kl_div_loss, reverse_kl_loss
from kdjax.losses.dkd import dkd_loss
from kdjax.losses.hard import cross_entropy_loss
from kdjax.tasks import class_labels, class_panels, endings
from kdjax.tasks.display import Metric, Panel
from kdjax.tasks.endings import Ending
from kdjax.tasks.task import Loss, Names, Task

UNLABELLED = -1
MOST_MATCHED = 4000  # classes whose order is checked, as matching takes their cube


@dataclasses.dataclass(frozen=True)
class Classification(Task):
    """Labels and answers are class indices, and outputs are logits."""

    noun = "classes"
    metrics: ClassVar = {
        "accuracy": Metric("accuracy"),
        "balanced_accuracy": Metric("balanced accuracy"),
        "macro_f1": Metric("macro-F1"),
    }
    training_metric = "accuracy"
    has_numeric_labels = False
    soft_losses: ClassVar = {
        "kl": kl_div_loss,
        "reverse_kl": reverse_kl_loss,
        "jsd": jsd_loss,
        "dkd": dkd_loss,
        "dist": dist_loss,
    }

    @classmethod
    def of(cls, given: np.ndarray, names: Names) -> Self:
        one_hot_width = given.shape[-1] if given[0].size > 1 else None
        flat = class_labels.flatten(given, "y_train")
        return cls(class_labels.name_classes(flat, names or one_hot_width))

    @classmethod
    def of_groups(cls, found: Sequence[str], names: Names) -> Self:
        return cls(class_labels.name_classes(np.array(found), names))

    def encode(self, given: np.ndarray, origin: str, saved: Sequence[str] | None) -> np.ndarray:
        labels = class_labels.encode(
            class_labels.flatten(given, origin), saved or self.names, origin
        )
        return class_labels.reorder(labels, saved, self.names, origin) if saved else labels

    def blank(self, count: int) -> np.ndarray:
        return np.full(count, UNLABELLED, np.int32)

    def is_labelled(self, labels: Any) -> Any:
        return labels >= 0

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def describe(self, train: np.ndarray, test: np.ndarray) -> str:
        counts = (np.bincount(labels, minlength=len(self.names)) for labels in (train, test))
        return class_labels.describe(self.names, *counts)

    def label_weights(self, loss: LossConfig, labels: np.ndarray) -> tuple[float, ...]:
        """Scaled so that the labels' mean weight is 1."""
        if not loss.class_weights:
            return ()
        counts = np.bincount(labels, minlength=len(self.names))
        weights = class_labels.weights(loss.class_weights, self.names, 1 / counts.clip(1))
        if not weights @ counts:
            raise KdjaxError("loss.class_weights gives no training example any weight; raise one")
        return tuple((weights * counts.sum() / (weights @ counts)).tolist())

    def hard_term(
        self, labels: jax.Array, mixed_with: Any, weights: tuple[float, ...], smoothing: float
    ) -> tuple[Loss, jax.Array]:
        if mixed_with is None and not (weights or smoothing):
            return cross_entropy_loss, labels
        shares = jax.nn.one_hot(labels, len(self.names))
        if mixed_with is not None:
            second, share = mixed_with
            shares += share[:, None] * (jax.nn.one_hot(second, len(self.names)) - shares)
        if smoothing:
            shares += smoothing * (1 / len(self.names) - shares)
        return cross_entropy_loss, shares * jnp.array([weights]) if weights else shares

    def row_scores(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return outputs.argmax(-1) == labels

    @property
    def temperatures(self) -> Sequence[float]:
        if len(self.names) <= 10:
            return 1, 2, 3, 6
        return (2, 3, 5, 8) if len(self.names) <= 100 else (4, 8, 12, 20)

    def ending_of(self, scores: np.ndarray) -> Ending:
        if not endings.are_probabilities(scores):
            return "logits"
        sums = np.reshape(scores, (len(scores), -1)).sum(1, dtype=np.float32)
        add_up = np.size(scores) > len(scores) and not (np.abs(sums - 1) > 0.05).any()
        return "softmax" if add_up else "sigmoid"

    def outputs_from(self, scores: Any, ending: Ending) -> Any:
        """A lone score is that of the second of two classes."""
        logits, xp = endings.undo(scores, ending), scores.__array_namespace__()
        return (
            xp.concat([xp.zeros_like(logits), logits], axis=1)
            if logits.shape[1:] == (1,)
            else logits
        )

    def answers(self, outputs: Any) -> Any:
        return outputs.argmax(-1)

    def decode(self, outputs: np.ndarray) -> Iterator[dict[str, Any]]:
        shares = 1 / np.exp(outputs - outputs.max(1, keepdims=True)).sum(1)
        for index, share in zip(outputs.argmax(1).tolist(), shares.tolist(), strict=True):
            yield {"class": self.names[index], "probability": round(share, 6)}

    def measure(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """As scikit-learn defines them."""
        actual, named = (np.bincount(side, minlength=len(self.names)) for side in (labels, answers))
        found = np.bincount(labels, answers == labels, len(self.names))
        present, involved = actual > 0, actual + named > 0
        return {
            "accuracy": float(found.sum() / actual.sum()),
            "balanced_accuracy": float(np.mean(found[present] / actual[present])),
            "macro_f1": float(np.mean(2 * found[involved] / (actual + named)[involved])),
        }

    def effective_size(self, metric: str, labels: np.ndarray) -> float:
        """A mean over classes is only as firm as the smallest classes allow."""
        counts = np.unique(labels, return_counts=True)[1]
        return len(labels) if metric == "accuracy" else float(len(counts) ** 2 / (1 / counts).sum())

    def second_opinion(self, metric: str) -> str | None:
        return "balanced_accuracy" if metric == "accuracy" else None

    def blind_spots(self, role: str, answers: np.ndarray, labels: np.ndarray) -> str:
        counts = np.bincount(labels, minlength=len(self.names))
        missed = (counts > 0) & (np.bincount(labels, answers == labels, len(counts)) == 0)
        if not missed.any():
            return ""
        is_rare = role == "student" and counts[missed].max() < counts.max() / 2
        return (
            f"The {role} never finds the class {abridge(np.array(self.names, object)[missed])} "
            f"({counts[missed].sum():,} test examples), and its balanced accuracy is "
            f"{self.measure(answers, labels)['balanced_accuracy']:.2%}."
        ) + " For rare classes, set loss.class_weights and metric=balanced_accuracy." * int(is_rare)

    def panels(
        self, outputs: Mapping[str, np.ndarray], labels: np.ndarray, temperature: float
    ) -> list[Panel]:
        return class_panels.panels(self.names, outputs, labels, temperature)

    def estimate(self, estimator: Any) -> tuple[Callable[[Any], Any], tuple[str, ...] | None]:
        predict, _ = super().estimate(estimator)
        if not hasattr(estimator, "classes_"):
            return predict, None
        known = np.array(np.asarray(estimator.classes_).tolist())
        indices = self.encode(known, "the teacher's classes_", None)
        return predict, tuple(self.names[index] for index in indices)

    def misplaced(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
        if (count := len(self.names)) > MOST_MATCHED:
            return None
        counts = class_panels.confusion(outputs.argmax(-1), labels, np.arange(count))[:-1, :-1]
        best = endings.best_order(counts, margin=0.5)
        moved = best != np.arange(count)
        after, before = counts[moved, best[moved]].sum(), counts.diagonal()[moved].sum()
        is_plain = after > counts[moved].sum() / 2 and after - before > 3 * np.sqrt(after + before)
        return best if is_plain else None

    def check_skill(self, outputs: np.ndarray, labels: np.ndarray, teacher: TeacherConfig) -> None:
        """It goes by class, or always naming the commonest one could pass for skill."""
        balanced = self.measure(outputs.argmax(-1), labels)["balanced_accuracy"]
        class_labels.check_above_chance(balanced, 1 / len(self.names), teacher.min_accuracy)
