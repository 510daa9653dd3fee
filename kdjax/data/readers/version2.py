"""Finds and parses files as 0.2.0 did, for the runs that it started."""

import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path

from kdjax.data.images.layout import split_named_in_version_2
from kdjax.data.readers.delimited import DelimitedShard, Row
from kdjax.data.readers.layouts import get_format, list_data_files
from kdjax.data.readers.text_files import is_compressed

SIZE_LIMIT = sys.maxsize


def list_split_files(directory: Path) -> dict[Path, str]:
    """Returns the split of every file whose name has a split's word in it."""
    splits = {}
    for path in list_data_files(directory):
        split = split_named_in_version_2(path.stem)
        if split and get_format(path) != ".json" and not is_compressed(path):
            splits[path] = split
    return splits


@dataclasses.dataclass(frozen=True, kw_only=True)
class Version2DelimitedShard(DelimitedShard):
    """A TSV file is unquoted if all its lines have one cell count, and quoted otherwise."""

    def parse_rows(self, delimiter: str | None, width: int) -> Iterator[Row]:
        if delimiter is None:
            return super().parse_rows(delimiter, width)
        lines = (line for line in self.iterate_lines() if line not in ("", "\n"))
        if delimiter == "\t" and len({line.count("\t") for line in lines}) == 1:
            return self.split_lines(delimiter)
        return self.parse_csv(delimiter, width=None)
