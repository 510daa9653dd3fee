"""Labels as people save them, brought to class indices and names."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kdjax.errors import KdjaxError, abridge, quoted

Classes = int | Sequence[str] | None
MAX_CLASSES = 1_000_000
MAX_NAME_LENGTH = 1000  # characters; a NumPy array of labels pads each to the longest


def flatten(labels: np.ndarray, name: str) -> np.ndarray:
    """One integer or string per row, from a column, one-hot rows, floats or bytes."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim == 2 and labels.dtype.kind in "fiub":
        one_hot = ((labels == 1).sum(1) == 1) & ((labels != 0).sum(1) == 1)
        _require(one_hot, labels, name, "which is not one-hot; give each example one class")
        return labels.argmax(1)
    if labels.ndim != 1 or labels.dtype.kind not in "fiubSU":
        raise KdjaxError(f"{name} is {labels.dtype}{labels.shape}; save one label for each example")
    if labels.dtype.kind in "SU":
        return np.char.decode(labels, "utf-8") if labels.dtype.kind == "S" else labels
    whole = (np.abs(labels) < 2.0**31) & (labels == np.rint(labels))
    _require(whole, labels, name, "which is not a class index; correct or remove the row")
    return labels.astype(np.int64)


def name_classes(train: np.ndarray, given: Classes) -> tuple[str, ...]:
    """The class names: those given, or else what the flattened training labels show."""
    if isinstance(given, int):
        if given > MAX_CLASSES:
            raise KdjaxError(f"data.classes is over the limit of {MAX_CLASSES:,}")
        names = tuple(map(str, range(given)))
    elif given is not None:
        names = tuple(given)
    elif train.dtype.kind == "U":
        names = tuple(np.unique(train).tolist())  # sorted, as by PyTorch's ImageFolder
    else:
        present = np.unique(train[train >= 0])
        first = 1 if present[:1].tolist() == [1] else 0
        count = int((present == np.arange(len(present)) + first).sum())
        _require(
            (train >= 0) & (train < count + first),
            train,
            "y_train",
            f"outside the {count} consecutive classes that the other rows show; correct it, or "
            "set data.classes (unlabelled examples go in x_unlabelled)",
        )
        names = tuple(map(str, range(first, count + first)))
    if len(names) > MAX_CLASSES:
        raise KdjaxError(f"there are {len(names):,} classes, over the limit of {MAX_CLASSES:,}")
    if len(names) < 2 or len(set(names)) < len(names):
        raise KdjaxError(f"there must be two or more different classes, not [{abridge(names)}]")
    return names


def distinct(typed: Iterable[str]) -> list[str]:
    """Labels that people typed, in order. Two that differ only in case or spaces are refused."""
    names = sorted(set(typed))
    seen: dict[str, str] = {}
    for name in names:
        if (other := seen.setdefault(squeezed(name), name)) != name:
            raise KdjaxError(
                f"the labels {quoted(other)} and {quoted(name)} look like one class; make them one"
            )
    return sorted(names, key=int) if are_numbers(names) else names


def match_names(
    labels: Iterable[str], class_names: Sequence[str], saved_names: Sequence[str] = ()
) -> dict[str, int]:
    """Returns the class index of each distinct label, or -1 if it has none.

    Args:
        labels: as they were typed. They match a class name whatever their case and spaces.
        class_names: the task's.
        saved_names: the names that the file gives its class indices. If `class_names` are only
            numbers, a label stands for its index among these.
    """
    indices = {name: index for index, name in enumerate(class_names)}
    if are_numbers(class_names) and not are_numbers(saved_names):
        indices = {name: indices.get(str(index), -1) for index, name in enumerate(saved_names)}
    by_spelling = {squeezed(name): index for name, index in indices.items()}
    return {
        label: indices.get(label, by_spelling.get(squeezed(label), -1))
        for label in dict.fromkeys(labels)
    }


def make_length_error(location: str, length: int) -> KdjaxError:
    return KdjaxError(
        f"{location} has a label of {length:,} characters, over the limit of "
        f"{MAX_NAME_LENGTH:,}; check that a text has not moved into the labels"
    )


def squeezed(name: str) -> str:
    """Without case, spaces, or the zero decimals that a spreadsheet gives whole numbers."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", "".join(name.casefold().split()))


def are_numbers(class_names: Sequence[str]) -> bool:
    return all(name.removeprefix("-").isdecimal() for name in class_names)


def reorder(
    indices: np.ndarray, saved: Sequence[str], class_names: Sequence[str], name: str
) -> np.ndarray:
    """Indices into the class names that were saved with some data, as indices into `class_names`.

    They are matched by name, unless `class_names` knows its classes only by number.
    """
    by_number = are_numbers(class_names) and not are_numbers(saved)
    if by_number:
        return encode(indices, class_names, name)
    # As objects, each row holds a reference and not a copy of the longest name.
    return encode(np.array(saved, object)[indices], class_names, name)


def encode(labels: np.ndarray, class_names: Sequence[str], name: str) -> np.ndarray:
    """The class index of each flattened label. Integers are names if the names are integers."""
    distinct, position = np.unique(labels, return_inverse=True)
    by_name = labels.dtype.kind in "UO" or are_numbers(class_names)
    index = {known if by_name else str(i): i for i, known in enumerate(class_names)}
    indices = np.array([index.get(str(label), -1) for label in distinct], np.int32)[position]
    problem = f"outside the {len(class_names)} classes ({abridge(index)})"
    _require(indices >= 0, labels, name, f"{problem}; correct it, or set data.classes")
    return indices


def weights(given: Any, names: Sequence[str], balanced: np.ndarray) -> np.ndarray:
    """`loss.class_weights` as a number for each class."""
    if isinstance(given, dict):
        for name in given.keys() - set(names):
            raise KdjaxError(f"loss.class_weights has no class {name}; use {abridge(names)}")
        given = [given.get(name, 1) for name in names]
    if given != "balanced" and len(given) != len(names):
        raise KdjaxError(f"loss.class_weights needs {len(names)} numbers, one for each class")
    return balanced if given == "balanced" else np.array(given, float)


def describe(names: Sequence[str], train: np.ndarray, test: np.ndarray) -> str:
    """From each class's count of examples in the two splits."""
    each = f"{train.min():,}" + f" to {train.max():,}" * int(train.max() > train.min())
    phrase = f"{len(names):,} ({abridge(names, 10)}), with {each} training labels each"
    for counts, lack in ((train, "to train on"), (test, "to test on")):
        if not counts.all():
            phrase += f"; none of {abridge(np.array(names, object)[counts == 0])} {lack}"
    return phrase


def check_above_chance(balanced: float, chance: float, least: float | None) -> None:
    least = min(2 * chance, chance + 0.1 * (1 - chance)) if least is None else least
    if balanced < least:
        raise KdjaxError(
            f"the teacher gets {balanced:.1%} of each class right on average, where chance is "
            f"{chance:.1%} and teacher.min_accuracy {least:.1%}; check its weights, mean and std, "
            "train it for longer, or for uneven classes set loss.class_weights=balanced"
        )


def _require(good: np.ndarray, labels: np.ndarray, name: str, problem: str) -> None:
    if not good.all():
        row = int(np.argmin(good))
        raise KdjaxError(
            f"{name} row {row} has label {quoted(labels[row : row + 1].tolist()[0])}, {problem}"
        )
