"""What tasks share whose labels have a column for each output."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from kdjax.errors import KdjaxError, abridge
from kdjax.tasks.class_labels import are_numbers
from kdjax.tasks.endings import best_order
from kdjax.tasks.task import Names


def as_columns(given: np.ndarray, origin: str) -> np.ndarray:
    if given.dtype.kind not in "fiub" or given.ndim > 2:
        raise KdjaxError(
            f"{origin} is {given.dtype}{given.shape}; save a row of numbers for each example"
        )
    if not (finite := np.isfinite(columns := given.reshape(len(given), -1)).all(1)).all():
        raise KdjaxError(
            f"{origin} has NaN or infinity in row {finite.argmin()}; fill it in, or move the "
            "example to x_unlabelled"
        )
    return columns


def name_columns(count: int, given: Names) -> tuple[str, ...]:
    """`arrange` finds any mismatch with the labels."""
    if given is None or isinstance(given, int):
        return tuple(map(str, range(given or count)))
    if len(set(given)) < len(given):
        raise KdjaxError(f"the names {abridge(given)} are not all different; correct them")
    return tuple(given)


def arrange(
    given: np.ndarray, origin: str, saved: Sequence[str] | None, names: Sequence[str]
) -> np.ndarray:
    """The columns in the order of `names`, matched by name if both sides have any."""
    columns = as_columns(given, origin)
    by_name = saved and not are_numbers(names)
    if columns.shape[1] != len(names) or (by_name and sorted(saved or ()) != sorted(names)):
        raise KdjaxError(
            f"{origin} has shape {given.shape}; it needs a column for each of {abridge(names)}"
        )
    return columns[:, [saved.index(name) for name in names]] if saved and by_name else columns


def blended(labels: jax.Array, mixed_with: Any) -> jax.Array:
    if mixed_with is None:
        return labels
    second, share = mixed_with
    return labels + share[:, None] * (second - labels)


def misplaced(outputs: np.ndarray, labels: np.ndarray) -> np.ndarray | None:
    """By how each column of labels correlates with each output."""
    ours, theirs = (
        (x - x.mean(0)) / (x.std(0) + 1e-30) for x in (labels, outputs.clip(-1e15, 1e15))
    )
    best = best_order(ours.T @ theirs / len(labels), margin=0.2 + 3 / np.sqrt(len(labels)))
    return best if (best != np.arange(len(best))).any() else None
