"""What the rest of the package needs to know of labels and of what is predicted."""

import abc
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import numpy as np

from kdjax.config.loss import LossConfig
from kdjax.config.schema import TeacherConfig
from kdjax.errors import KdjaxError, abridge, suggest
from kdjax.tasks.display import Metric, Panel
from kdjax.tasks.endings import Ending

Loss = Callable[..., jax.Array]
Names = int | Sequence[str] | None
"""How many outputs there are or their names, if the user has said."""


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """One kind of prediction, for one data set's labels.

    Three forms of array meet here, each with a row for each example. *Labels* are the truth as
    `encode` gives it. *Outputs* are what a model computes, such as logits, with a column for each
    of `names`. *Answers* are outputs brought to the labels' form.
    """

    names: tuple[str, ...]

    noun: ClassVar[str]
    """What `names` are called, in the plural."""
    metrics: ClassVar[Mapping[str, Metric]]
    """By key. The first is the default."""
    beside_teacher: ClassVar[Mapping[str, Metric]] = {}
    """Those that compare a model with its teacher, by their keys in `likeness`."""
    training_metric: ClassVar[str]
    """The one that is the mean of `row_scores`."""
    soft_losses: ClassVar[Mapping[str, Loss]]
    """By their names in a config."""
    own_ending: ClassVar[Ending] = "logits"
    """What a network that is trained here ends in."""
    has_numeric_labels: ClassVar[bool] = True
    """Whether a table's labels are read as numbers, and not kept as they were typed."""
    has_label_lists: ClassVar[bool] = False
    """Whether a list in a table's label cell names classes, and is not a vector of numbers."""

    # Labels

    @classmethod
    @abc.abstractmethod
    def of(cls, given: np.ndarray, names: Names) -> Self:
        """The task that some training labels pose, given as the user saved them."""

    @classmethod
    def of_groups(cls, found: Sequence[str], names: Names) -> Self:
        """Likewise for a source that sorts its examples into named groups, as folders do."""
        raise KdjaxError("folders and TFDS sets are for classification; give arrays or a .npz file")

    def fitted_to(self, labels: np.ndarray) -> Self:
        """With any statistics taken from the labels that are left once some are held out."""
        return self

    @abc.abstractmethod
    def encode(self, given: np.ndarray, origin: str, saved: Sequence[str] | None) -> np.ndarray:
        """Labels from what the user saved.

        Args:
            given: one split's.
            origin: what errors call them.
            saved: any names that were saved with them, perhaps in another order than ours.
        """

    @abc.abstractmethod
    def blank(self, count: int) -> np.ndarray:
        """The labels of examples that have none."""

    @abc.abstractmethod
    def is_labelled(self, labels: Any) -> Any:
        """For NumPy or JAX labels with any leading axes."""

    def sizes(self, labels: Any) -> Any:
        """How many predictions each example holds, and so how much it counts in a mean."""
        return 1

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """For each example, a group that splits should keep in proportion."""
        return np.zeros(len(labels), np.int32)

    @abc.abstractmethod
    def describe(self, train: np.ndarray, test: np.ndarray) -> str:
        """A phrase on the labels of the two splits."""

    # The objective

    @abc.abstractmethod
    def label_weights(self, loss: LossConfig, labels: np.ndarray) -> tuple[float, ...]:
        """The weights that the config asks for in the hard term, given the training labels."""

    @abc.abstractmethod
    def hard_term(
        self, labels: jax.Array, mixed_with: Any, weights: tuple[float, ...], smoothing: float
    ) -> tuple[Loss, jax.Array]:
        """The loss on labels, and what it compares the outputs with.

        Args:
            labels: of a batch. Rows that have none are masked later.
            mixed_with: under mixing, the second example's labels and its share; otherwise None.
            weights: from `label_weights`.
            smoothing: how far labels are moved towards no knowledge.
        """

    def soft_term(self, loss: Loss) -> Loss:
        """One of `soft_losses`, or the user's own, as the step calls it."""
        return loss

    def completed(self, labels: jax.Array, teacher: jax.Array) -> jax.Array:
        """For a soft loss that needs labels: the teacher's answer where there is none."""
        known = self.is_labelled(labels).reshape(-1, *[1] * (labels.ndim - 1))
        return jax.numpy.where(known, labels, self.answers(teacher))

    @abc.abstractmethod
    def row_scores(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        """Each example's part in `training_metric`."""

    @property
    @abc.abstractmethod
    def temperatures(self) -> Sequence[float]:
        """Four that are worth trying, or none if there is nothing to choose."""

    # Outputs

    @abc.abstractmethod
    def ending_of(self, scores: np.ndarray) -> Ending:
        """What a network that was trained elsewhere ends in, from its scores for some examples."""

    @abc.abstractmethod
    def outputs_from(self, scores: Any, ending: Ending) -> Any:
        """From a network's float32 scores, in NumPy or JAX."""

    def condensed(self, logits: Any, inputs: Any, devices: int) -> Any:
        """The outputs, from what a model gave for a batch on so many devices."""
        return logits

    def likeness(self, ours: Any, theirs: Any, inputs: Any, devices: int) -> dict[str, jax.Array]:
        """Each example's sum for each metric of `beside_teacher`, from both models' logits."""
        return {}

    @abc.abstractmethod
    def answers(self, outputs: Any) -> Any:
        """In NumPy or JAX."""

    @abc.abstractmethod
    def decode(self, outputs: np.ndarray) -> Iterator[dict[str, Any]]:
        """Each example's outputs, as `kdjax predict` prints them."""

    # Metrics

    def metric_key(self, given: str | None) -> str:
        if given is not None and given not in self.metrics:
            raise KdjaxError(f"this task has no metric {given}; {suggest(given, self.metrics)}")
        return given or next(iter(self.metrics))

    @abc.abstractmethod
    def measure(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Every metric."""

    def scores(self, split: str, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Every metric as summaries hold it, such as `test_macro_f1`."""
        found = self.measure(self.answers(outputs), labels)
        return {f"{split}_{key}": value for key, value in found.items()}

    def effective_size(self, metric: str, labels: np.ndarray) -> float:
        """How many examples a metric is as firm as."""
        return len(labels)

    def standard_error(self, metric: str, score: float, labels: np.ndarray) -> float:
        """Of one model's score. It is never 0, as a perfect score on few examples proves little."""
        size = self.effective_size(metric, labels)
        likely = (score * size + 1) / (size + 2)
        return float(np.sqrt(likely * (1 - likely) / size))

    # The verdict and the report

    def second_opinion(self, metric: str) -> str | None:
        """Another metric, which must not contradict a win in this one."""
        return None

    def blind_spots(self, role: str, answers: np.ndarray, labels: np.ndarray) -> str:
        """A sentence on any failure that a metric would hide."""
        return ""

    @abc.abstractmethod
    def panels(
        self, outputs: Mapping[str, np.ndarray], labels: np.ndarray, temperature: float
    ) -> list[Panel]:
        """The report's sections on the test set, from each role's outputs."""

    # Teachers

    def estimate(self, estimator: Any) -> tuple[Callable[[Any], Any], tuple[str, ...] | None]:
        """What gives the scores of an estimator like scikit-learn's, and their names if known."""
        if not hasattr(estimator, "predict_proba"):
            raise KdjaxError(
                f"the teacher is a {type(estimator).__name__}, which has no predict_proba; pass a "
                "Flax or PyTorch module, or an estimator that gives probabilities"
            )
        return estimator.predict_proba, None

    def order_of(self, output_names: Sequence[str] | None) -> tuple[int, ...]:
        """Which of a teacher's outputs each of ours is; empty if they are in order."""
        if output_names is None:
            return ()
        if sorted(output_names) != sorted(self.names):
            # A checkpoint's NEUTRAL is a dataset's neutral.
            spellings = {name.casefold(): name for name in self.names}
            output_names = [spellings.get(name.casefold(), name) for name in output_names]
        if tuple(output_names) == self.names:
            return ()
        if sorted(output_names) != sorted(self.names):
            raise KdjaxError(
                f"the teacher has the {self.noun} {abridge(output_names)}, and the data has "
                f"{abridge(self.names)}; list the data's in teacher.classes, in the teacher's order"
            )
        position = {name: index for index, name in enumerate(output_names)}
        return tuple(position[name] for name in self.names)

    @abc.abstractmethod
    def misplaced(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
        """For each of our names, the output that plainly stands for it, if that is another."""

    @abc.abstractmethod
    def check_skill(self, outputs: np.ndarray, labels: np.ndarray, teacher: TeacherConfig) -> None:
        """Refuses a teacher that has next to none, as a broken one would."""
