"""CSV and TSV as people and spreadsheets save them."""

import collections
import csv
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

from kdjax.data.readers import limits
from kdjax.data.readers.shards import ColumnBatch, compute_batch_rows
from kdjax.data.readers.text_files import TextFileShard
from kdjax.errors import KdjaxError

SAMPLE_ROWS = 200
MIN_MERGED_CSV_LINES = 8  # a shorter quoted cell can have a row's commas on each line by chance
_SEPARATOR_LINE = re.compile(r'\A"?sep=."?$', re.MULTILINE)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')

Row = tuple[int, list[str]]
"""The number of a row's first line, and its cells."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class DelimitedShard(TextFileShard):
    """Titles, a last row of totals, empty rows and columns with no heading are skipped."""

    has_only_strings: ClassVar[bool] = True

    def iterate_batches(self, max_cells: int | None = None) -> Iterator[ColumnBatch]:
        self.check_size()
        csv.field_size_limit(limits.MAX_CELL_LENGTH)
        delimiter, width = _detect_delimiter(self.iterate_lines)
        rows = (row for row in self.parse_rows(delimiter, width) if any(map(str.strip, row[1])))
        sample = list(itertools.islice(rows, SAMPLE_ROWS))
        filled_counts = [sum(bool(cell.strip()) for cell in cells) for _, cells in sample]
        title_count = next(
            (index for index, count in enumerate(filled_counts) if 2 * count > max(filled_counts)),
            0,
        )
        if len(sample) < title_count + 2:
            raise KdjaxError(f"{self.origin} needs a row of headings, and rows under it")
        headings = sample[title_count][1]
        indices = [index for index, heading in enumerate(headings) if heading.strip()]
        limits.check_column_count(self.origin, len(indices))
        body = self._iterate_body(itertools.chain(sample[title_count + 1 :], rows), headings)

        byte_count = 0
        while batch := list(itertools.islice(body, compute_batch_rows(max_cells, len(indices)))):
            # Short rows are padded, so a wide heading row can multiply the file's size.
            byte_count += len(batch) * len(indices) * limits.CELL_BYTES
            limits.check_decoded_size(self.origin, byte_count, self.size_limit)
            columns = [
                (headings[index], [row[index] if index < len(row) else "" for _, row in batch])
                for index in indices
            ]
            yield ColumnBatch(columns, [line_number for line_number, _ in batch])

    def parse_rows(self, delimiter: str | None, width: int) -> Iterator[Row]:
        """Yields every row. `delimiter` is None for one column; `width` is the usual cell count."""
        if delimiter == "\t":
            return self._parse_tsv(width)
        if delimiter is None and not self._is_quoted_column():
            return self.split_lines(None)
        return self.parse_csv(delimiter or ",", width)

    def iterate_lines(self) -> Iterator[str]:
        lines = super().iterate_lines()
        return itertools.chain([_SEPARATOR_LINE.sub("", next(lines))], lines)

    def split_lines(self, delimiter: str | None) -> Iterator[Row]:
        """Yields each line as a row, whatever quotes it has."""
        for line_number, line in enumerate(self.iterate_lines(), 1):
            yield line_number, self._split_line(line, delimiter, line_number)

    def parse_csv(self, delimiter: str, width: int | None) -> Iterator[Row]:
        """With `width`, refuses a quoted cell that appears to contain rows of that many cells."""
        reader = _create_reader(self.iterate_lines(), delimiter)
        line_number = 1
        try:
            for cells in reader:
                if width and reader.line_num - line_number + 1 >= MIN_MERGED_CSV_LINES:
                    lines = delimiter.join(cells).split("\n")
                    if all(_is_full_row(line, delimiter, width) for line in lines):
                        raise self._make_quote_error(line_number)
                yield line_number, cells
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise self._make_quote_error(line_number) from error

    def _parse_tsv(self, width: int) -> Iterator[Row]:
        """TSV is written both with and without quoting, so a quote may be part of a text."""
        lines = self.iterate_lines()
        pending: collections.deque[str] = collections.deque()
        line_number = 1
        while (line := pending.popleft() if pending else next(lines, None)) is not None:
            cells, line_count = self._split_line(line, "\t", line_number), 1
            if '"' in line:
                quoted_cells, consumed = _parse_quoted_row(line, pending, lines)
                is_complete = len(cells) == width
                has_other_rows = any(_is_full_row(other, "\t", width) for other in consumed[1:])
                if is_complete and (quoted_cells is None or len(consumed) == 1 or has_other_rows):
                    pending.extendleft(reversed(consumed[1:]))
                elif quoted_cells is None or _count_full_rows(consumed, width) > 1:
                    raise self._make_quote_error(line_number)
                else:
                    cells, line_count = quoted_cells, len(consumed)
            yield line_number, cells
            line_number += line_count

    def _split_line(self, line: str, delimiter: str | None, line_number: int) -> list[str]:
        line = line.removesuffix("\n")
        cells = line.split(delimiter) if delimiter else [line]
        if len(line) > limits.MAX_CELL_LENGTH:
            limits.check_cell_length(self.format_location(line_number), max(map(len, cells)))
        return [_unquote(cell) for cell in cells] if '"' in line else cells

    def _is_quoted_column(self) -> bool:
        """Whether a file of one column is valid CSV, in which a cell can span lines."""
        try:
            return all(len(cells) < 2 for cells in _create_reader(self.iterate_lines(), ","))
        except csv.Error:
            return False

    def _iterate_body(self, rows: Iterable[Row], headings: list[str]) -> Iterator[Row]:
        previous = None
        row_count = 0
        for row in rows:
            line_number, cells = row
            if len(cells) > len(headings) and any(map(str.strip, cells[len(headings) :])):
                raise KdjaxError(
                    f"{self.format_location(line_number)} has more cells than there are headings; "
                    "quote its text"
                )
            if cells == headings:  # concatenated files repeat them
                continue
            if previous is not None:
                yield previous
            previous = row
            row_count += 1
        if previous is None:
            return
        is_total = row_count > 1 and len(headings) > 2 and _TOTAL.fullmatch(previous[1][0].strip())
        if not is_total:
            yield previous

    def _make_quote_error(self, line_number: int) -> KdjaxError:
        return KdjaxError(
            f"{self.format_location(line_number)} has a stray quote, or a cell of over "
            f'{limits.MAX_CELL_LENGTH:,} characters; inside quotes, write a quote as ""'
        )


def _create_reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _parse_quoted_row(
    first_line: str, pending: collections.deque[str], lines: Iterator[str]
) -> tuple[list[str] | None, list[str]]:
    """Returns a TSV row's cells, or None if its quoting is invalid, and the lines consumed."""
    consumed = [first_line]

    def consume_lines() -> Iterator[str]:
        yield first_line
        while (line := pending.popleft() if pending else next(lines, None)) is not None:
            consumed.append(line)
            yield line

    try:
        return next(_create_reader(consume_lines(), "\t")), consumed
    except csv.Error:
        return None, consumed


def _is_full_row(line: str, delimiter: str, width: int) -> bool:
    """An indented line, or one that ends in a comma, is more likely part of a text."""
    if width < 2 or line.count(delimiter) != width - 1:
        return False
    return not line.startswith(delimiter) and not line.rstrip().endswith(delimiter)


def _count_full_rows(lines: list[str], width: int) -> int:
    return sum(_is_full_row(line, "\t", width) for line in lines)


def _unquote(cell: str) -> str:
    match = _QUOTED.fullmatch(cell)
    return match[1].replace('""', '"') if match else cell


def _detect_delimiter(iterate_lines: Callable[[], Iterator[str]]) -> tuple[str | None, int]:
    """Returns the delimiter that gives most of the first rows one cell count, and that count.

    The delimiter is None for a file of one column.
    """
    best_delimiter, best_width, best_score = None, 1, 0
    for delimiter in "\t;,|":
        lines = _truncate_lines(iterate_lines(), limits.MAX_CELL_LENGTH - 1)
        quoting: Any = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
        rows = filter(None, csv.reader(lines, delimiter=delimiter, quoting=quoting))
        widths = [len(cells) for cells in itertools.islice(rows, SAMPLE_ROWS)]
        counts = collections.Counter(width for width in widths if width > 1)
        if not counts:
            continue
        width, score = counts.most_common(1)[0]
        if widths[0] == width:
            score += SAMPLE_ROWS
        elif delimiter == "\t" and widths[0] > 1:  # quoted line breaks make short lines
            width = max(width, widths[0])
        elif min(widths[widths.index(width) :][:20]) < width:
            continue  # texts with commas under one heading, and not a table under a title
        if score > best_score:
            best_delimiter, best_width, best_score = delimiter, width, score
    return best_delimiter, best_width


def _truncate_lines(lines: Iterable[str], character_count: int) -> Iterator[str]:
    for line in lines:
        yield line[:character_count]
        character_count -= len(line)
        if character_count <= 0:
            return
