"""Parquet files and Hugging Face datasets, both of which are read as Arrow tables."""

import contextlib
import dataclasses
import json
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from kdjax.data.readers import limits
from kdjax.data.readers.features import Features, create_decoder, get_class_names
from kdjax.data.readers.shards import ColumnBatch, Shard, compute_batch_rows
from kdjax.data.readers.text_files import FileShard
from kdjax.errors import KdjaxError, first_line

ARROW_BATCH_ROWS = 2**16
DELTA_BATCH_ROWS = 16  # each prefix-encoded string can be as long as its whole page


@dataclasses.dataclass(frozen=True, kw_only=True)
class ParquetShard(FileShard):
    """Rows are numbered from 1."""

    decodes_features: bool = True
    """False for runs that 0.2.0 started, which keep ClassLabel indices."""

    row_noun: ClassVar[str] = "row"

    def iterate_batches(self, max_cells: int | None = None) -> Iterator[ColumnBatch]:
        with _report_arrow_errors(self.origin), pyarrow.parquet.ParquetFile(self.path) as file:
            cells_per_row = self._check_size(file.metadata)
            batch_rows = compute_batch_rows(max_cells, cells_per_row)
            tables = [file.read()] if batch_rows is None else file.iter_batches(batch_rows)
            features = self._read_features(file.schema_arrow) if self.decodes_features else {}
            yield from _convert_tables(self, tables, features, 1)

    def _read_features(self, schema: pyarrow.Schema) -> Features:
        metadata = (schema.metadata or {}).get(b"huggingface", b"{}")
        try:
            return dict(json.loads(metadata).get("info", {}).get("features") or {})
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise KdjaxError(
                f"{self.origin} has invalid `huggingface` metadata ({first_line(error)}); save it "
                "again"
            ) from error

    def _check_size(self, metadata: pyarrow.parquet.FileMetaData) -> int:
        """Refuses a file that decodes past the limits. Returns the mean values in a row."""
        limits.check_row_count(self.origin, metadata.num_rows)
        limits.check_column_count(self.origin, metadata.num_columns)
        value_count = 0
        byte_count = 0
        dictionary_paths = set()
        delta_paths = set()
        for group_index in range(metadata.num_row_groups):
            group = metadata.row_group(group_index)
            for column_index in range(group.num_columns):
                chunk = group.column(column_index)
                value_bytes = max(limits.CELL_BYTES, metadata.schema.column(column_index).length)
                value_count += chunk.num_values
                byte_count += max(chunk.total_uncompressed_size, chunk.num_values * value_bytes)
                if "DELTA_BYTE_ARRAY" in chunk.encodings:
                    delta_paths.add(chunk.path_in_schema)
                elif chunk.physical_type == "BYTE_ARRAY":
                    dictionary_paths.add(chunk.path_in_schema)
        limits.check_decoded_size(self.origin, byte_count, self.size_limit)
        self._check_strings(sorted(dictionary_paths - delta_paths), sorted(delta_paths))
        return value_count // max(metadata.num_rows, 1)

    def _check_strings(self, dictionary_paths: list[str], delta_paths: list[str]) -> None:
        """Measures the strings without expanding them, since a file stores repeated ones once."""
        byte_count = 0
        with pyarrow.parquet.ParquetFile(self.path, read_dictionary=dictionary_paths) as file:
            for paths, batch_rows in (
                (dictionary_paths, ARROW_BATCH_ROWS),
                (delta_paths, DELTA_BATCH_ROWS),
            ):
                for group_index in range(file.num_row_groups if paths else 0):
                    for batch in file.iter_batches(batch_rows, [group_index], paths):
                        for name, column in zip(batch.column_names, batch.columns, strict=True):
                            byte_count += _measure_strings(column, f"{self.origin} column {name}")
                        limits.check_decoded_size(self.origin, byte_count, self.size_limit)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DatasetShard(Shard):
    """A `datasets.Dataset`. Rows are numbered from 0, as it indexes them."""

    dataset: Any

    row_noun: ClassVar[str] = "row"

    def iterate_batches(self, max_cells: int | None = None) -> Iterator[ColumnBatch]:
        limits.check_row_count(self.origin, self.dataset.num_rows)
        limits.check_column_count(self.origin, self.dataset.num_columns)
        batch_rows = compute_batch_rows(max_cells, self.dataset.num_columns)
        with _report_arrow_errors(self.origin):
            tables = self.dataset.with_format("arrow").iter(batch_rows or len(self.dataset) + 1)
            checked_tables = map(self._check_cells, tables)
            yield from _convert_tables(self, checked_tables, self.dataset.features.to_dict(), 0)

    def _check_cells(self, table: pyarrow.Table) -> pyarrow.Table:
        for name, column in zip(table.column_names, table.columns, strict=True):
            for chunk in column.chunks:
                _measure_strings(chunk, f"{self.origin} column {name}")
        return table


def _convert_tables(
    shard: Shard, tables: Iterable[pyarrow.Table], features: Features, first_row_number: int
) -> Iterator[ColumnBatch]:
    candidates = {name: get_class_names(feature) for name, feature in features.items()}
    class_names = {name: names for name, names in candidates.items() if names}
    decoders = {name: create_decoder(feature) for name, feature in features.items()}
    for table in tables:
        row_numbers = range(first_row_number, first_row_number + table.num_rows)
        first_row_number += table.num_rows
        columns = []
        for name, column in zip(table.column_names, table.columns, strict=True):
            if name.startswith("__index_level_"):  # a pandas index
                continue
            values = column.to_pylist()
            decode = decoders.get(name)
            try:
                for index, value in enumerate(values if decode else ()):
                    values[index] = decode(value)  # type: ignore[misc]
            except (ValueError, RecursionError) as error:
                raise KdjaxError(
                    f"{shard.format_location(row_numbers[index])} has an invalid {name} "
                    f"({first_line(error)}); correct it"
                ) from error
            columns.append((name, values))
        if row_numbers:
            yield ColumnBatch(columns, row_numbers, class_names)


def _measure_strings(array: pyarrow.Array, location: str) -> int:
    """Returns the bytes of the strings at any depth in `array`, and refuses one that is too long.

    Binary values, such as images, count towards the total but have no limit of their own.
    """
    if isinstance(array, pyarrow.ExtensionArray):
        return _measure_strings(array.storage, location)
    if isinstance(array, pyarrow.StructArray):
        return sum(_measure_strings(field, location) for field in array.flatten())
    if isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray | pyarrow.FixedSizeListArray):
        is_map = isinstance(array, pyarrow.MapArray)
        return _measure_strings(array.values if is_map else array.flatten(), location)
    is_dictionary = isinstance(array, pyarrow.DictionaryArray)
    values = array.dictionary if is_dictionary else array
    if values.type in (pyarrow.string(), pyarrow.large_string()):
        longest = pyarrow.compute.max(pyarrow.compute.utf8_length(values)).as_py()
        limits.check_cell_length(location, longest or 0)
    elif values.type not in (pyarrow.binary(), pyarrow.large_binary()):
        return 0
    lengths = pyarrow.compute.binary_length(values)
    if is_dictionary:
        lengths = lengths.take(array.indices)
    return pyarrow.compute.sum(lengths).as_py() or 0


@contextlib.contextmanager
def _report_arrow_errors(origin: str) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise KdjaxError(f"cannot read {origin} ({first_line(error)}); save it again") from error
