"""Tables that are passed from Python."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from kdjax.data.readers import limits
from kdjax.data.readers.shards import ColumnBatch, Shard
from kdjax.errors import KdjaxError


@dataclasses.dataclass(frozen=True, kw_only=True)
class FrameShard(Shard):
    """A data frame, a dict of columns or a list of dicts. Rows are numbered from 0."""

    table: Any

    row_noun: ClassVar[str] = "row"

    def iterate_batches(self, max_cells: int | None = None) -> Iterator[ColumnBatch]:
        """Yields one batch, since the table is in memory already."""
        table = self.table
        if hasattr(table, "columns"):
            columns = [(name, table[name]) for name in table.columns]
        elif isinstance(table, Mapping):
            columns = list(table.items())
        else:
            names = {name: None for record in table for name in record}
            limits.check_column_count(self.origin, len(names))
            columns = [(name, [record.get(name) for record in table]) for name in names]
        limits.check_column_count(self.origin, len(columns))
        lengths = {len(values) for _, values in columns}
        if len(lengths) != 1:
            raise KdjaxError(f"{self.origin} needs columns that are all of one length")
        row_numbers = range(lengths.pop())
        if row_numbers:
            yield ColumnBatch([(str(name), list(values)) for name, values in columns], row_numbers)
