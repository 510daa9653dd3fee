"""JSON Lines, and JSON files that hold an array of objects."""

import dataclasses
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from kdjax.data.readers import limits
from kdjax.data.readers.shards import ColumnBatch, Record, compute_batch_rows
from kdjax.data.readers.text_files import TextFileShard
from kdjax.errors import KdjaxError, first_line

_WHITESPACE = re.compile(r"\s*")
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_PREFIX_LENGTH = 2**12

_Row = tuple[int, dict[str, Any]]
"""A line number, and the object that starts on that line."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class JsonShard(TextFileShard):
    """The contents decide the form, since `Dataset.to_json` writes JSON Lines to .json files."""

    def iterate_records(self) -> Iterator[Record]:
        for line_number, fields in self._iterate_rows():
            yield Record(fields, self.format_location(line_number))

    def iterate_batches(self, max_cells: int | None = None) -> Iterator[ColumnBatch]:
        if max_cells is None:
            all_rows = list(self._iterate_rows())
            names = self._collect_keys(all_rows)
            rows = iter(all_rows)
        else:
            names = self._collect_keys(self._iterate_rows())
            rows = self._iterate_rows()
        while batch := list(itertools.islice(rows, compute_batch_rows(max_cells, len(names)))):
            columns = [(name, [fields.get(name) for _, fields in batch]) for name in names]
            yield ColumnBatch(columns, [line_number for line_number, _ in batch])

    def _collect_keys(self, rows: Iterable[_Row]) -> list[str]:
        keys: dict[str, Any] = {}
        row_count = 0
        for _, fields in rows:
            keys.update(fields)
            row_count += 1
            limits.check_column_count(self.origin, len(keys))
        byte_count = row_count * len(keys) * limits.CELL_BYTES
        limits.check_decoded_size(self.origin, byte_count, self.size_limit)
        return list(keys)

    def _iterate_rows(self) -> Iterator[_Row]:
        self.check_size()
        if self.read_prefix(_PREFIX_LENGTH).lstrip().startswith("["):
            return self._iterate_array()
        return self._iterate_json_lines()

    def _iterate_json_lines(self) -> Iterator[_Row]:
        for line_number, line in enumerate(self.iterate_lines(), 1):
            if not line.strip():
                continue
            try:
                value = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise self._make_error(line_number, error) from error
            yield line_number, self._validate_object(value, line, line_number)

    def _iterate_array(self) -> Iterator[_Row]:
        """Decodes one element at a time, which gives each its line number."""
        text = self.read_prefix(-1)
        decoder = json.JSONDecoder()
        start = _skip_whitespace(text, text.index("[") + 1)
        line_number = 1 + text.count("\n", 0, start)
        row_count = 0
        while not text.startswith("]", start):
            try:
                value, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                raise self._make_error(line_number, error) from error
            row_count += 1
            limits.check_row_count(self.origin, row_count)
            yield line_number, self._validate_object(value, text[start:end], line_number)
            end = _skip_whitespace(text, end)
            if text.startswith(",", end):
                end = _skip_whitespace(text, end + 1)
            line_number += text.count("\n", start, end)
            start = end
        if text[start + 1 :].strip():
            raise self._make_error(line_number, ValueError("more text follows the array"))

    def _validate_object(self, value: Any, source_text: str, line_number: int) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self._make_error(line_number, ValueError(f"it is a {type(value).__name__}"))
        if len(source_text) > limits.MAX_CELL_LENGTH:
            longest = max((len(str(cell)) for cell in value.values()), default=0)
            limits.check_cell_length(self.format_location(line_number), longest)
        if _SURROGATE_ESCAPE.search(source_text):
            return json.loads(replace_surrogates(json.dumps(value, ensure_ascii=False)))
        return value

    def _make_error(self, line_number: int, cause: Exception) -> KdjaxError:
        reason = cause.msg if isinstance(cause, json.JSONDecodeError) else first_line(cause)
        return KdjaxError(
            f"{self.format_location(line_number)} is not a JSON object ({reason}); write one "
            "object on each line, or one array of objects"
        )


def replace_surrogates(text: str) -> str:
    """Replaces each unpaired surrogate, such as half an emoji, which UTF-8 cannot encode."""
    return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", text)


def _skip_whitespace(text: str, index: int) -> int:
    match = _WHITESPACE.match(text, index)
    return match.end() if match else index
