"""The next token, at each place in a text."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from kdjax.config.loss import LossConfig
from kdjax.config.schema import TeacherConfig
from kdjax.errors import KdjaxError
from kdjax.losses.divergences import jsd_loss, kl_div_loss, reverse_kl_loss
from kdjax.losses.hard import cross_entropy_loss
from kdjax.losses.linear import map_logits
from kdjax.tasks.display import Metric, Panel
from kdjax.tasks.endings import Ending
from kdjax.tasks.task import Loss, Names, Task

TARGETS, IGNORED = 2, -1  # where an example has each token's successor, and what marks none
TOKEN_SPREAD = 3  # about the standard deviation of a token's cross-entropy


@dataclasses.dataclass(frozen=True)
class LanguageModelling(Task):
    """Its names are the tokens. An example is a row of them, which holds its own targets.

    So a label is only how many targets the row has, and an answer is their summed cross-entropy.
    """

    noun = "tokens"
    metrics: ClassVar = {
        "perplexity": Metric("perplexity", is_share=False, sign=-1),
        "cross_entropy": Metric("cross-entropy", is_share=False, sign=-1),
    }
    beside_teacher: ClassVar = {
        "kl": Metric("KL to teacher", is_share=False, sign=-1),
        "agreement": Metric("top-1 agreement"),
    }
    training_metric = "cross_entropy"
    soft_losses: ClassVar = {"kl": kl_div_loss, "reverse_kl": reverse_kl_loss, "jsd": jsd_loss}

    @classmethod
    def of(cls, given: np.ndarray, names: Names) -> Self:
        raise KdjaxError("a language model learns from text; name a .txt or .jsonl file")

    def encode(self, given: np.ndarray, origin: str, saved: Sequence[str] | None) -> np.ndarray:
        return given

    def blank(self, count: int) -> np.ndarray:
        return np.zeros(count, np.int32)

    def is_labelled(self, labels: Any) -> Any:
        return labels > 0

    def sizes(self, labels: Any) -> Any:
        return labels

    def describe(self, train: np.ndarray, test: np.ndarray) -> str:
        counts = f"{train.sum():,} to train on and {test.sum():,} to test on"
        return f"{counts}, from a vocabulary of {len(self.names):,}"

    def label_weights(self, loss: LossConfig, labels: np.ndarray) -> tuple[float, ...]:
        return ()

    def hard_term(
        self, labels: jax.Array, mixed_with: Any, weights: tuple[float, ...], smoothing: float
    ) -> tuple[Loss, jax.Array]:
        return cross_entropy_loss, labels

    def row_scores(self, outputs: jax.Array, labels: jax.Array) -> jax.Array:
        return self.answers(outputs)

    @property
    def temperatures(self) -> Sequence[float]:
        return ()  # perplexity is measured at 1, and so is best taught there

    def ending_of(self, scores: np.ndarray) -> Ending:
        return "logits"

    def outputs_from(self, scores: Any, ending: Ending) -> Any:
        return scores

    def condensed(self, logits: Any, inputs: Any, devices: int) -> jax.Array:
        def surprise(logits: jax.Array, targets: jax.Array) -> jax.Array:
            return cross_entropy_loss(logits, targets, where=targets != IGNORED, reduction="none")

        found = map_logits(surprise, [logits], inputs[:, TARGETS], devices=devices)
        return found.sum(1, keepdims=True)

    def likeness(self, ours: Any, theirs: Any, inputs: Any, devices: int) -> dict[str, jax.Array]:
        def compare(student: jax.Array, teacher: jax.Array, real: jax.Array) -> Any:
            return {
                "kl": kl_div_loss(student, teacher, 1.0, where=real, reduction="none"),
                "agreement": real & (student.argmax(-1) == teacher.argmax(-1)),
            }

        found = map_logits(compare, [ours, theirs], inputs[:, TARGETS] != IGNORED, devices=devices)
        return {key: values.sum(1, dtype=jnp.float32) for key, values in found.items()}

    def answers(self, outputs: Any) -> Any:
        return outputs[:, 0]

    def decode(self, outputs: np.ndarray) -> Iterator[dict[str, Any]]:
        return ({"token": self.names[index]} for index in outputs.argmax(1))

    def measure(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        mean = float(answers.sum(dtype=np.float64) / labels.sum())
        return {"perplexity": float(np.exp(min(mean, 700))), "cross_entropy": mean}

    def standard_error(self, metric: str, score: float, labels: np.ndarray) -> float:
        return (
            TOKEN_SPREAD / float(np.sqrt(labels.sum())) * (score if metric == "perplexity" else 1)
        )

    def panels(
        self, outputs: Mapping[str, np.ndarray], labels: np.ndarray, temperature: float
    ) -> list[Panel]:
        return []

    def misplaced(self, outputs: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
        return None

    def check_skill(self, outputs: np.ndarray, labels: np.ndarray, teacher: TeacherConfig) -> None:
        found = self.measure(self.answers(outputs), labels)["perplexity"]
        if teacher.min_accuracy != 0 and not found < len(self.names):
            raise KdjaxError(
                f"the teacher's perplexity of {found:.4g} is no better than guessing; check its "
                "weights, or set teacher.min_accuracy=0 to go on"
            )
