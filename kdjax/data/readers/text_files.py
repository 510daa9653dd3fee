"""Files of text, which may be compressed with gzip."""

import contextlib
import dataclasses
import gzip
import itertools
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, ClassVar

from kdjax.data.readers import limits
from kdjax.data.readers.shards import ColumnBatch, Shard, compute_batch_rows
from kdjax.errors import KdjaxError, first_line

CHUNK_BYTES = 2**20
BYTE_ORDER_MARK = "\ufeff"


@dataclasses.dataclass(frozen=True, kw_only=True)
class FileShard(Shard):
    path: Path
    size_limit: int
    """How many bytes it may decode to."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextFileShard(FileShard):
    encoding: str

    def check_size(self) -> None:
        """Refuses a file that is past the limits, without keeping or parsing its contents."""
        byte_count = 0
        line_count = 0
        with self._open("rb", None) as file:
            while chunk := file.read(CHUNK_BYTES):
                byte_count += len(chunk)
                line_count += chunk.count(b"\n")
                limits.check_row_count(self.origin, line_count)
                # Compared with the bytes read so far, so that a large bomb is refused early too.
                stored_bytes = os.lseek(file.fileno(), 0, os.SEEK_CUR)
                size_limit = limits.compute_size_limit(stored_bytes)
                limits.check_decoded_size(self.origin, byte_count, size_limit)
                if byte_count > limits.MAX_FILE_BYTES:
                    raise KdjaxError(
                        f"{self.origin} decompresses to over the limit of 2 GB; split it into "
                        "shards"
                    )

    def read_text(self) -> str:
        """Returns the whole file, with `\\n` for every line ending."""
        self.check_size()
        return self.read_prefix(-1)

    def read_prefix(self, character_count: int) -> str:
        with self._open("rt", self.encoding) as file:
            return file.read(character_count).lstrip(BYTE_ORDER_MARK)

    def iterate_lines(self) -> Iterator[str]:
        """Yields each line with its `\\n`. Call `check_size` first."""
        with self._open("rt", self.encoding) as file:
            yield file.readline().lstrip(BYTE_ORDER_MARK)
            yield from file

    @contextlib.contextmanager
    def _open(self, mode: str, encoding: str | None) -> Iterator[IO]:
        open_file = gzip.open if is_compressed(self.path) else open
        try:
            with open_file(self.path, mode, encoding=encoding) as file:
                yield file  # type: ignore[misc]
        except (UnicodeError, LookupError) as error:
            raise KdjaxError(
                f"{self.origin} is not {self.encoding} text; save it as UTF-8, or set data.encoding"
            ) from error
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise KdjaxError(
                f"cannot decompress {self.origin} ({first_line(error)}); copy or compress it again"
            ) from error


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlainTextShard(TextFileShard):
    """A .txt file. Each line that is not blank is a record with the field `text`."""

    has_only_strings: ClassVar[bool] = True

    def iterate_batches(self, max_cells: int | None = None) -> Iterator[ColumnBatch]:
        self.check_size()
        numbered_lines = enumerate(self.iterate_lines(), 1)
        rows = ((number, line) for number, line in numbered_lines if line.strip())
        while batch := list(itertools.islice(rows, compute_batch_rows(max_cells, 1))):
            number, longest = max(batch, key=lambda row: len(row[1]))
            limits.check_cell_length(self.format_location(number), len(longest))
            texts = [line.removesuffix("\n") for _, line in batch]
            yield ColumnBatch([("text", texts)], [number for number, _ in batch])


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
