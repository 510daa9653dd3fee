"""Named columns of text, from any file or object that holds a table."""

import collections
import contextlib
import dataclasses
import decimal
import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kdjax.data.readers.frames import FrameShard
from kdjax.data.readers.huggingface import is_dataset, wrap_dataset
from kdjax.data.readers.json_files import replace_surrogates
from kdjax.data.readers.shards import ColumnBatch, Shard
from kdjax.errors import KdjaxError, abridge, suggest

NESTED_TYPES = (list, tuple, dict, bytes, np.ndarray)


class FloatCell(str):
    """A cell that was given as a float and not as text, so its point is a decimal mark."""

    __slots__ = ()


@dataclasses.dataclass(frozen=True)
class Sheet:
    """Every cell is as it was typed, without the spaces around it. A missing one is empty."""

    origin: str
    columns: dict[str, list[str]]
    lines: Sequence[int]
    """Where the user would find each row."""
    folder: Path = Path()
    """Where any paths in it start from."""
    nested: Mapping[str, list[Any]] = dataclasses.field(default_factory=dict)
    """The columns that hold lists, objects or binary data, as they were saved."""
    class_names: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    """The names of each ClassLabel column in index order. Its cells hold those names."""
    row_noun: str = "line"

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, name: str) -> str | None:
        """The heading that `name` stands for in any letter case."""
        if name in self.columns:
            return name
        return next((one for one in self.columns if fold(one) == fold(name)), None)

    def named(self, name: str, purpose: str) -> str:
        if (found := self.find(name)) is None:
            raise KdjaxError(
                f"{self.origin} has no column {name}, for {purpose}; {suggest(name, self.columns)}"
            )
        return found

    def place(self, row: int) -> str:
        return f"{self.origin} {self.row_noun} {self.lines[row]}"


def fold(name: str) -> str:
    """Equal for names that differ only in case, spaces or the Unicode form of their letters."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def read_sheet(shard: Shard, keeps_nested: bool = True) -> Sheet:
    """Reads a whole shard.

    Args:
        shard: a file or a dataset's split.
        keeps_nested: if False, lists, objects and bytes become their `str`, as in 0.2.0.
    """
    (sheet,) = iterate_sheets(shard, None, keeps_nested)
    return sheet


def iterate_sheets(
    shard: Shard, max_cells: int | None, keeps_nested: bool = True
) -> Iterator[Sheet]:
    """Yields a shard's rows in sheets of about `max_cells` cells."""
    is_empty = True
    for batch in shard.iterate_batches(max_cells):
        is_empty = False
        yield _create_sheet(shard, batch, keeps_nested)
    if is_empty:
        raise KdjaxError(f"{shard.origin} has no rows; add some")


def as_sheet(table: Any, origin: str) -> Sheet:
    """From a data frame, a Dataset, a dict of columns or a list of dicts."""
    if not is_dataset(table):
        return read_sheet(FrameShard(origin=origin, table=table))
    if isinstance(table, Mapping):
        raise KdjaxError(f"{origin} is a DatasetDict; pass one of its splits, {abridge(table)}")
    return read_sheet(wrap_dataset(table, origin).shards[0])


def has_named_columns(value: Any) -> bool:
    is_records = isinstance(value, list | tuple) and value and isinstance(value[0], Mapping)
    is_table = hasattr(value, "columns") or isinstance(value, Mapping) or is_dataset(value)
    return bool(is_table or is_records)


def format_cell(value: Any) -> str:
    """Returns a scalar as it would be typed, or an empty string if it is missing."""
    if isinstance(value, str):
        return value.strip() if value.isascii() else replace_surrogates(value.strip())
    if isinstance(value, float):  # one missing value makes floats of a data frame's integers
        return "" if math.isnan(value) else FloatCell(str(float(value)).removesuffix(".0"))
    if isinstance(value, np.floating | decimal.Decimal):
        return FloatCell(value)
    return "" if value is None or type(value).__name__ in ("NAType", "NaTType") else str(value)


def _create_sheet(shard: Shard, batch: ColumnBatch, keeps_nested: bool) -> Sheet:
    name_counts = collections.Counter(fold(name) for name, _ in batch.columns)
    repeated_names = [name for name, count in name_counts.items() if count > 1]
    if repeated_names:
        raise KdjaxError(
            f"{shard.origin} has two columns named {abridge(repeated_names)}; rename one"
        )
    columns = {}
    nested = {}
    for name, values in batch.columns:
        if shard.has_only_strings:
            columns[name.strip()] = list(map(str.strip, values))
            continue
        if keeps_nested and _has_nested_values(values):
            values = _decode_binary_text(values)
            if _has_nested_values(values):
                nested[name.strip()] = values
                continue
        columns[name.strip()] = list(map(format_cell, values))
    class_names = {name.strip(): names for name, names in batch.class_names.items()}
    return Sheet(
        shard.origin,
        columns,
        batch.row_numbers,
        shard.directory,
        nested,
        class_names,
        shard.row_noun,
    )


def _has_nested_values(values: list[Any]) -> bool:
    return any(issubclass(value_type, NESTED_TYPES) for value_type in set(map(type, values)))


def _decode_binary_text(values: list[Any]) -> list[Any]:
    """Some Parquet writers store strings as bytes. Other bytes, such as images, are unchanged."""
    with contextlib.suppress(UnicodeDecodeError):
        return [value.decode() if isinstance(value, bytes) else value for value in values]
    return values
