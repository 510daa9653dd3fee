"""Examples and their labels, whatever their source."""

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from kdjax import storage
from kdjax.backends.mesh import aligned_empty
from kdjax.config.schema import RUN_FORMAT_VERSION
from kdjax.data.modality import Examples, Modality, Moments
from kdjax.tasks import Task


@dataclasses.dataclass(frozen=True)
class Stream:
    """Examples that are read one by one when they are needed, indexed like an array."""

    read: Callable[[int], np.ndarray]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        distinct, position = np.unique(rows, return_inverse=True)
        return np.stack([self.read(int(row)) for row in distinct])[position.reshape(rows.shape)]


def identify(content: bytes | np.ndarray) -> int:
    """A number that only copies of an example share."""
    data = content if isinstance(content, bytes) else content.tobytes()
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """Examples as they were given, before any are held out."""

    examples: Examples | Stream
    identities: np.ndarray
    """What `identify` gives for each."""
    fingerprint: str
    """Of all their contents."""

    @classmethod
    def of(cls, examples: Examples) -> "Source":
        arrays = jax.tree.leaves(examples)
        if arrays[0].dtype == object:  # strings
            texts = (json.dumps(row).encode() for row in examples.tolist())
            identities = np.fromiter(map(identify, texts), np.int64)
            return cls(examples, identities, storage.fingerprint("texts", identities))
        rows = (b"".join(map(np.ndarray.tobytes, row)) for row in zip(*arrays, strict=True))
        return cls(
            examples, np.fromiter(map(identify, rows), np.int64), storage.fingerprint(*arrays)
        )

    def __len__(self) -> int:
        return len(self.identities)


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Some rows of a source, and a label for each."""

    source: Source
    task: Task
    rows: np.ndarray
    labels: np.ndarray
    origin: str
    """Where the user would find it, such as `x_test`."""
    packed_from: "Split | None" = None
    """The documents, if its examples are rows of their tokens."""
    is_held_out: bool = False
    """For a saved model's evaluation: whether the source names it a test or validation split."""

    @classmethod
    def whole(cls, source: Source, task: Task, labels: np.ndarray, origin: str) -> "Split":
        return cls(source, task, np.arange(len(labels)), labels, origin)

    @property
    def labelled(self) -> np.ndarray:
        return self.task.is_labelled(self.labels)

    @property
    def as_given(self) -> "Split":
        """In the units that the user gave, which are what can recur in another source."""
        return self.packed_from or self

    @property
    def identities(self) -> np.ndarray:
        return self.source.identities[self.rows]

    def __len__(self) -> int:
        return len(self.rows)

    def read(self, indices: np.ndarray) -> Examples:
        """The examples at these positions, with the axes of `indices` in front."""
        examples, rows = self.source.examples, self.rows[indices]
        if isinstance(examples, Stream):
            return examples[rows]
        return jax.tree.map(functools.partial(_gather, rows), examples)

    def sample(self, count: int) -> Examples:
        """At most `count` examples, evenly spaced."""
        count = min(count, len(self))
        return self.read(np.arange(count) * len(self) // count)

    def subset(self, chosen: np.ndarray) -> "Split":
        return dataclasses.replace(self, rows=self.rows[chosen], labels=self.labels[chosen])

    @functools.cached_property
    def fingerprint(self) -> str:
        return storage.fingerprint(self.source.fingerprint, self.rows, self.labels)


class Contents(NamedTuple):
    """What a source gives, before anything is held out."""

    modality: Modality
    task: Task
    splits: dict[str, Split]
    """`train`, and `validation` and `test` if it has them."""
    passed_over: tuple[str, ...] = ()
    """Each part of the source that is not used, and why."""
    may_be_flattened: bool = False
    """The inputs were read as numbers, but could be images, and the config does not say."""
    as_given: Callable[[Any], np.ndarray] | None = None
    """For arrays: from examples back to the layout and scale that the user had them in."""


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """Splits with inputs of one kind and labels of one task."""

    modality: Modality
    task: Task
    train: Split
    test: Split
    validation: Split | None = None
    passed_over: tuple[str, ...] = ()
    may_be_flattened: bool = False
    as_given: Callable[[Any], np.ndarray] | None = None
    tokenizer: Any = None
    """For a language model: what made the rows, and so what every model must share."""
    run_version: int = RUN_FORMAT_VERSION
    """The format version that the run started in. It keeps that version's tokens and weights."""

    @property
    def splits(self) -> dict[str, Split]:
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in named.items() if split is not None}

    @property
    def fingerprint(self) -> str:
        splits = [(name, split.fingerprint) for name, split in self.splits.items()]
        return storage.fingerprint(splits, self.task.names)

    @property
    def sample(self) -> Examples:
        """Enough evenly spaced training examples to show what all are like."""
        return self.train.sample(max(128, 2**21 // math.prod(self.modality.shape)))

    @functools.cached_property
    def statistics(self) -> Moments:
        return self.modality.moments(self.sample)


def _gather(rows: np.ndarray, examples: np.ndarray) -> np.ndarray:
    if examples.dtype == object:
        return examples[rows]
    aligned = aligned_empty((*rows.shape, *examples.shape[1:]), examples.dtype)
    return examples.take(rows, axis=0, out=aligned, mode="clip")
