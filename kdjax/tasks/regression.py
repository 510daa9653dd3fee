"""One or more numbers for each example."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from kdjax.config.loss import LossConfig
from kdjax.config.schema import TeacherConfig
from kdjax.errors import KdjaxError, abridge
from kdjax.losses.squared import squared_error_loss
from kdjax.tasks import columns, endings
from kdjax.tasks.display import Metric, Panel, Table
from kdjax.tasks.endings import Ending
from kdjax.tasks.task import Loss, Names, Task

MOST_SHOWN = 30


@dataclasses.dataclass(frozen=True)
class Regression(Task):
    """Labels, outputs and answers are all in the targets' own units.

    A network that is trained here predicts standardised targets, and both terms of the loss are
    errors in standard deviations, so that no setting depends on the units.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]

    noun = "targets"
    metrics: ClassVar = {
        "rmse": Metric("RMSE", is_share=False, sign=-1),
        "mae": Metric("MAE", is_share=False, sign=-1),
        "r2": Metric("R²", is_share=False),
    }
    training_metric = "mae"
    # Between Gaussians of one width, KL is the squared error.
    soft_losses: ClassVar = {"kl": squared_error_loss, "mse": squared_error_loss}
    own_ending = "standardised"

    @classmethod
    def of(cls, given: np.ndarray, names: Names) -> Self:
        values = columns.as_columns(given, "y_train").astype(np.float64)
        mean, std = values.mean(0), values.std(0)
        if (too_alike := std <= 1e-5 * np.abs(mean)).any():
            raise KdjaxError(
                f"column {too_alike.argmax()} of y_train hardly varies beside its mean of "
                f"{mean[too_alike][0]:g}; subtract that, or remove the column"
            )
        return cls(
            columns.name_columns(len(mean), names), tuple(mean.tolist()), tuple(std.tolist())
        )

    def fitted_to(self, labels: np.ndarray) -> Self:
        std = np.where(np.ptp(labels, 0) > 0, labels.std(0, np.float64), self.std)
        mean = labels.mean(0, np.float64)
        return dataclasses.replace(self, mean=tuple(mean.tolist()), std=tuple(std.tolist()))

    def encode(self, given: np.ndarray, origin: str, saved: Sequence[str] | None) -> np.ndarray:
        return columns.arrange(given, origin, saved, self.names).astype(np.float32)

    def blank(self, count: int) -> np.ndarray:
        return np.full((count, len(self.names)), np.nan, np.float32)

    def is_labelled(self, labels: Any) -> Any:
        return ~labels.__array_namespace__().isnan(labels[..., 0])

    def describe(self, train: np.ndarray, test: np.ndarray) -> str:
        each = map("{} (mean {:.4g}, deviation {:.4g})".format, self.names, self.mean, self.std)
        return f"{len(self.names):,}: {abridge(each)}"

    def label_weights(self, loss: LossConfig, labels: np.ndarray) -> tuple[float, ...]:
        if loss.class_weights or loss.label_smoothing or loss.standardize:
            raise KdjaxError(
                "regression has no classes or logits; remove loss.class_weights, "
                "loss.label_smoothing and loss.standardize"
            )
        return ()

    def hard_term(
        self, labels: jax.Array, mixed_with: Any, weights: tuple[float, ...], smoothing: float
    ) -> tuple[Loss, jax.Array]:
        return self.soft_term(squared_error_loss), columns.blended(labels, mixed_with)

    def soft_term(self, loss: Loss) -> Loss:
        is_ours = loss is squared_error_loss
        return functools.partial(loss, scale=np.array(self.std, np.float32)) if is_ours else loss

    def row_scores(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return abs(outputs - labels).mean(-1)

    @property
    def temperatures(self) -> Sequence[float]:
        return ()

    def ending_of(self, scores: np.ndarray) -> Ending:
        return "logits"

    def outputs_from(self, scores: Any, ending: Ending) -> Any:
        values = endings.undo(scores, ending)
        if ending != "standardised" or values.shape[1:] != (len(self.mean),):
            return values
        return values * np.array([self.std], np.float32) + np.array([self.mean], np.float32)

    def answers(self, outputs: Any) -> Any:
        return outputs

    def decode(self, outputs: np.ndarray) -> Iterator[dict[str, Any]]:
        for row in outputs.tolist():
            values = {name: float(f"{x:.7g}") for name, x in zip(self.names, row, strict=True)}
            yield {"values": values} if row[1:] else {"value": values[self.names[0]]}

    def measure(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Each is the mean over the targets, as in scikit-learn."""
        return {key: float(values.mean()) for key, values in _by_target(answers, labels).items()}

    def standard_error(self, metric: str, score: float, labels: np.ndarray) -> float:
        """As it would be for normal errors."""
        return abs(2 * (1 - score) if metric == "r2" else score) / np.sqrt(2 * len(labels))

    def second_opinion(self, metric: str) -> str | None:
        """Errors in the targets' own units are all but those of the one with the largest."""
        return "r2" if metric != "r2" and len(self.names) > 1 else None

    def panels(
        self, outputs: Mapping[str, np.ndarray], labels: np.ndarray, temperature: float
    ) -> list[Panel]:
        errors = {role: _by_target(values, labels)["rmse"] for role, values in outputs.items()}
        rows = [["target", "deviation", *errors]] + [
            [name, f"{labels[:, i].std():.4g}", *(f"{rmse[i]:.4g}" for rmse in errors.values())]
            for i, name in enumerate(self.names[:MOST_SHOWN])
        ]
        bands = [["true value", "examples", *outputs]]
        for band in np.array_split(np.argsort(labels[:, 0]), min(5, len(labels))):
            true = labels[band, 0]
            bias = (f"{(values[band, 0] - true).mean():+.4g}" for values in outputs.values())
            bands.append([f"{true.min():.4g} to {true.max():.4g}", f"{len(band):,}", *bias])
        return [
            Panel(
                "Test RMSE by target",
                [Table(rows)],
                "Always answering the mean gives the deviation.",
            ),
            Panel(f"Mean error in target {self.names[0]}, by its true value", [Table(bands)]),
        ]

    def estimate(self, estimator: Any) -> tuple[Callable[[Any], Any], tuple[str, ...] | None]:
        if not hasattr(estimator, "predict"):
            raise KdjaxError(
                "the teacher has no `predict`; pass a Flax or PyTorch module, or an estimator"
            )
        return estimator.predict, None

    def misplaced(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
        return columns.misplaced(outputs, labels)

    def check_skill(self, outputs: np.ndarray, labels: np.ndarray, teacher: TeacherConfig) -> None:
        if (r2 := self.measure(outputs, labels)["r2"]) < 0 and teacher.min_accuracy != 0:
            raise KdjaxError(
                f"the teacher's R² is {r2:.3g}, worse than always answering the mean; check that "
                "it predicts in the labels' own units, or set teacher.min_accuracy=0"
            )


def _by_target(answers: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
    errors = answers.astype(np.float64) - labels
    squared, variance = np.square(errors).mean(0), labels.var(0, np.float64)
    r2 = 1 - np.divide(squared, variance, out=np.ones_like(squared), where=variance > 0)
    return {"rmse": np.sqrt(squared), "mae": np.abs(errors).mean(0), "r2": r2}
