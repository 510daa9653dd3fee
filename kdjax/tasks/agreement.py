"""Classification with no labels at all, where the teacher's answers stand in for the truth."""

import dataclasses
from typing import ClassVar

import numpy as np

from kdjax.config.schema import TeacherConfig
from kdjax.errors import abridge
from kdjax.tasks.classification import Classification
from kdjax.tasks.display import Metric


@dataclasses.dataclass(frozen=True)
class Agreement(Classification):
    """Its score is named for what it is, as the teacher's mistakes count as right."""

    metrics: ClassVar = {"agreement": Metric("agreement with the teacher")}
    training_metric = "agreement"

    def measure(self, answers: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        return {"agreement": float(np.mean(answers == labels))}

    def effective_size(self, metric: str, labels: np.ndarray) -> float:
        return len(labels)

    def describe(self, train: np.ndarray, test: np.ndarray) -> str:
        return f"{abridge(self.names, 10)}; the teacher's answers are the test labels"

    def blind_spots(self, role: str, answers: np.ndarray, labels: np.ndarray) -> str:
        return "With no labels, nothing shows how often the teacher is right." * (role == "student")

    def check_skill(self, outputs: np.ndarray, labels: np.ndarray, teacher: TeacherConfig) -> None:
        """There is nothing to check it against."""
