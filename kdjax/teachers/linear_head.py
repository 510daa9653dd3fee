"""Fits a linear head to features, with its penalty and its scale chosen by cross-validation."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

from kdjax.data.dataset import Split
from kdjax.tasks import Task

FOLDS = 5
PENALTIES = 10.0 ** np.arange(1, -5, -1)  # beside a summed loss, for features of length 1
MOST_VALIDATED = 5000  # examples; the best penalty hardly moves with more
MOST_ITERATIONS = 200
SCALES = 0.25, 32


class Head(NamedTuple):
    weight: np.ndarray
    """Shape (outputs, features)."""
    bias: np.ndarray
    facts: dict[str, float]
    """The penalty, and each metric on examples that were left out in turn."""


def fit_head(features: np.ndarray, split: Split, task: Task, weights: tuple[float, ...]) -> Head:
    """Minimises the task's own loss.

    Args:
        features: a row for each example of the split.
        split: labelled examples.
        task: what the head is to give, as a network that is trained here would.
        weights: of the labels, from `Task.label_weights`.

    Returns:
        A head whose confidence suits examples that it has not seen.
    """
    centre = features.mean(0)
    length = np.sqrt(np.square(features - centre).sum(1).mean()) or 1
    x = ((features - centre) / length).astype(np.float32)
    rows, folds = _folds(split, task)
    inside = folds != np.arange(FOLDS)[:, None]
    problem, start, trials = _Problem(task, weights), None, []
    for penalty in PENALTIES:
        start = problem.solve(x[rows], split.labels[rows], inside, penalty, start)
        unseen = np.asarray(_scores(start, x[rows]))[folds, np.arange(len(rows))]
        trials.append((*problem.calibrate(unseen, split.labels[rows]), penalty, unseen))
    _, scale, penalty, unseen = min(trials, key=lambda trial: trial[0])

    (solved,) = scale * problem.solve(x, split.labels, np.ones((1, len(x)), bool), penalty, None)
    weight = solved[:, 1:] / length
    outputs = task.outputs_from(scale * unseen, task.own_ending)
    facts = task.scores("cross_validated", outputs, split.labels[rows]) | {
        "head_penalty": float(penalty)
    }
    return Head(
        weight.astype(np.float32), (solved[:, 0] - weight @ centre).astype(np.float32), facts
    )


def _folds(split: Split, task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Examples without their copies, and a fold for each. Each stratum is spread evenly."""
    rows = np.unique(split.identities, return_index=True)[1][:MOST_VALIDATED]
    rows = rows[np.argsort(task.strata(split.labels[rows]), kind="stable")]
    return rows, np.arange(len(rows)) % FOLDS


def _scores(heads: Any, x: Any) -> jax.Array:
    """Of shape (heads, examples, outputs). A head's first column is its bias."""
    return jnp.einsum("nf,hof->hno", x, heads[..., 1:], precision="highest") + heads[:, None, :, 0]


class _Problem:
    def __init__(self, task: Task, weights: tuple[float, ...]) -> None:
        def mean_loss(scores: Any, labels: Any, where: Any, smoothing: float) -> jax.Array:
            loss, truth = task.hard_term(labels, None, weights, smoothing)
            return loss(task.outputs_from(scores, task.own_ending), truth, where=where)

        def penalised(heads: Any, x: Any, labels: Any, inside: Any, penalty: float) -> jax.Array:
            means = jax.vmap(lambda scores, where: mean_loss(scores, labels, where, 0))(
                _scores(heads, x), inside
            )
            return (
                (means * inside.sum(1)).sum() + penalty / 2 * jnp.square(heads[..., 1:]).sum()
            ) / len(x)

        self._outputs, self._gradient = len(task.names), jax.jit(jax.value_and_grad(penalised))
        # Smoothed as by Platt, since a few right answers do not prove that none will be wrong.
        self._loss = jax.jit(
            lambda scores, labels: mean_loss(scores, labels, None, 1 / (len(labels) + 2))
        )

    def solve(
        self,
        x: np.ndarray,
        labels: np.ndarray,
        inside: np.ndarray,
        penalty: float,
        start: np.ndarray | None,
    ) -> np.ndarray:
        """A head for each row of `inside`, which marks the examples that it may learn from."""
        shape = (len(inside), self._outputs, 1 + x.shape[1])
        given = jax.device_put((x, labels, inside))

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            value, gradient = self._gradient(
                flat.reshape(shape).astype(np.float32), *given, penalty
            )
            return float(value), np.asarray(gradient, np.float64).ravel()

        first = np.ravel(np.zeros(shape) if start is None else start)
        options = {"maxiter": MOST_ITERATIONS, "gtol": 1e-7}
        found = optimize.minimize(objective, first, jac=True, method="L-BFGS-B", options=options)
        return found.x.reshape(shape).astype(np.float32)

    def calibrate(self, scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
        """The least loss that any multiple of these scores has, and that multiple."""
        found = optimize.minimize_scalar(
            lambda scale: float(self._loss(np.float32(scale) * scores, labels)), bounds=SCALES
        )
        return float(found.fun), float(found.x)
