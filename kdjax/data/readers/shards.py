"""The types that every file format and dataset is read through."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

RECORD_BATCH_CELLS = 2**12


class Record(NamedTuple):
    """One example as it was saved."""

    fields: dict[str, Any]
    """Lists and objects are intact. A missing value is absent or None."""
    location: str
    """For error messages, such as `data/train.jsonl line 7`."""


class ColumnBatch(NamedTuple):
    """Consecutive records, by column."""

    columns: Sequence[tuple[str, list[Any]]]
    """Each name with its values. A file can repeat a name."""
    row_numbers: Sequence[int]
    class_names: Mapping[str, tuple[str, ...]] = {}
    """The names of each ClassLabel column in index order. Its values are those names, or None."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Shard(abc.ABC):
    """A file, or a split of a dataset. Nothing is read until it is iterated over."""

    origin: str
    """Its path or name, for messages."""
    split: str = "train"
    """`train`, `validation`, `test` or `unlabelled`."""
    directory: Path = Path()
    """What relative paths in its records start from."""

    row_noun: ClassVar[str] = "line"
    """What `row_numbers` count."""
    has_only_strings: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """`origin` without its directory."""
        return Path(self.origin).name

    @abc.abstractmethod
    def iterate_batches(self, max_cells: int | None = None) -> Iterator[ColumnBatch]:
        """Yields the records in order. Every batch has the same columns.

        Args:
            max_cells: the approximate size of a batch. With None, there is at most one batch.
        """

    def iterate_records(self) -> Iterator[Record]:
        """Yields the records in order, holding few of them in memory."""
        for batch in self.iterate_batches(RECORD_BATCH_CELLS):
            for index, row_number in enumerate(batch.row_numbers):
                fields = {name: values[index] for name, values in batch.columns}
                yield Record(fields, self.format_location(row_number))

    def format_location(self, row_number: int) -> str:
        return f"{self.origin} {self.row_noun} {row_number}"


@dataclasses.dataclass(frozen=True)
class RecordSource:
    """The shards of a data source."""

    shards: tuple[Shard, ...]
    has_named_splits: bool = False
    """False for a lone file or table. Its shard is `train`, and may have a `split` column."""
    skipped: tuple[str, ...] = ()
    """Each file or split that is not used, and why, for `Contents.passed_over`."""


def compute_batch_rows(max_cells: int | None, column_count: int) -> int | None:
    """Returns how many rows make a batch, or None for all of them."""
    if max_cells is None:
        return None
    return max(1, max_cells // max(column_count, 1))
