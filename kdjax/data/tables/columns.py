"""One input column of a table: its type and format, inferred once and stored with the model."""

import collections
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pydantic

from kdjax.data.dataset import identify
from kdjax.data.tables import cells, dates
from kdjax.data.tables.cells import DecimalMark
from kdjax.data.tables.sheets import Sheet, fold
from kdjax.errors import KdjaxError, abridge, quoted

log = logging.getLogger(__name__)

MAX_CATEGORIES = 256  # that get an indicator, in one column
MIN_CATEGORY_COUNT = 2  # a stored value from a single row would disclose that row
MAX_EXACT_INTEGER = 2**24  # in float32


class NumberFormat(pydantic.BaseModel, frozen=True, allow_inf_nan=False):
    """How the cells of a numeric column are written."""

    decimal_mark: DecimalMark | None = None
    """Resolves cells such as 8.200. None if the training table had no decimals."""
    date_pattern: str | None = None
    """For dates, which become Unix seconds: one of `dates.DATE_PATTERNS`."""
    has_time: bool = False
    offset: float = 0.0
    """Subtracted before the cast to float32, which would round a Unix time to 128 seconds."""

    @pydantic.field_validator("date_pattern")
    @classmethod
    def _check_date_pattern(cls, pattern: str | None) -> str | None:
        if pattern is not None and pattern not in dates.DATE_PATTERNS:
            raise ValueError(f"date_pattern={quoted(pattern)} is unknown")
        return pattern

    def parse(self, column: Sequence[str]) -> np.ndarray:
        """Returns float64 values, with NaN where a cell is missing or invalid."""
        if self.date_pattern is None:
            return cells.parse_numbers(column, self.decimal_mark)
        seconds = {cell: dates.parse_date(cell, self.date_pattern) for cell in set(column)}
        return np.array([seconds[cell] for cell in column], np.float64)


class Column(pydantic.BaseModel, frozen=True):
    name: str
    categories: tuple[str, ...] | None = None
    """None for numbers and dates. A category's code is its index."""
    has_gaps: bool = False
    """Whether some numbers were missing in training, so that the model is told when one is."""
    format: NumberFormat | None = None
    """None for categories, and for any column of format version 2."""
    rare_categories: tuple[str, ...] = pydantic.Field((), exclude=True, repr=False)
    """The training table's other values, with codes from -1 down. Only teachers see them."""

    # Stored runs hold fingerprints of a column's dump and repr from before it had `format`.
    @pydantic.model_serializer(mode="wrap")
    def _dump(self, handler: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        return dict(_omit_empty_format(handler(self).items()))

    def __repr_args__(self) -> list[tuple[Any, Any]]:
        return _omit_empty_format(super().__repr_args__())

    @property
    def indicator_count(self) -> int:
        return int(self.has_gaps) if self.categories is None else len(self.categories)

    @property
    def offset(self) -> float:
        return self.format.offset if self.format else 0.0

    def get_cells(self, sheet: Sheet) -> list[str]:
        return sheet.columns[sheet.named(self.name, "the model's inputs")]

    def parse(self, column: Sequence[str]) -> np.ndarray:
        """Returns each cell's number or category code as float64, or NaN if it has none."""
        if self.categories is None:
            return (self.format or NumberFormat()).parse(column)
        codes = {fold(name): index for index, name in enumerate(self.categories)}
        codes |= {fold(name): -1 - index for index, name in enumerate(self.rare_categories)}
        cell_codes = {cell: codes.get(fold(cell), np.nan) for cell in set(column)}
        return np.array([cell_codes[cell] for cell in column], np.float64)

    def read(self, sheet: Sheet) -> np.ndarray:
        """Like `parse`, but an unknown category is logged and an invalid number is an error."""
        if self.categories is None and self.format is None:  # version 2 infers it from each file
            return cells.numbers(sheet, sheet.named(self.name, "the model's inputs"))
        column = self.get_cells(sheet)
        values = self.parse(column)
        unparsed_rows = np.flatnonzero(~(np.abs(values) <= np.finfo(np.float32).max)).tolist()
        if self.format is None:
            unknown = sorted({column[row] for row in unparsed_rows} - {""})
            if unknown:
                log.warning(
                    f"The column {self.name} is taken as missing where its category is unknown "
                    f"to the model: {abridge(map(quoted, unknown))}."
                )
            return values
        for row in unparsed_rows:
            if not cells.is_missing(column[row]):
                problem = self._describe_invalid_cell(column[row], values[row])
                raise KdjaxError(
                    f"{sheet.place(row)} has {quoted(column[row])} under {self.name}, {problem}"
                )
        return values

    def _describe_invalid_cell(self, cell: str, value: float) -> str:
        remedy = "correct it, empty the cell, or omit the column from data.inputs"
        if self.format and self.format.date_pattern:
            return f"which is not a date of the form {self.format.date_pattern}; {remedy}"
        if not np.isnan(value):
            return f"which is too large for float32; {remedy}"
        if cells.is_ambiguous(cell):
            return (
                "whose comma may separate thousands or decimals; write numbers with a decimal "
                "point and no thousands separator"
            )
        return f"which is not a number; {remedy}"

    def compute_keys(self, sheet: Sheet, values: np.ndarray) -> np.ndarray:
        """Returns an int64 for each cell, independent of its spelling and of all other rows."""
        if self.categories is not None:
            column = self.get_cells(sheet)
            keys = {cell: identify(fold(cell).encode(errors="replace")) for cell in set(column)}
            return np.array([keys[cell] for cell in column], np.int64)
        # File formats keep different numbers of digits. Adding 0 turns -0 into 0.
        is_large = np.abs(values) > MAX_EXACT_INTEGER
        rounded = np.where(is_large, values.round(3), values.astype(np.float32)) + 0.0
        return np.where(np.isnan(values), identify(b""), rounded.view(np.int64))

    def decode(self, encoded: np.ndarray) -> np.ndarray:
        """Returns numbers in their own units, and categories and dates as strings or None."""
        if self.categories is not None:
            names = np.array([*self.categories, None, *reversed(self.rare_categories)], object)
            return names[np.nan_to_num(encoded, nan=len(self.categories)).astype(int)]
        values = encoded.astype(np.float64) + self.offset
        if self.format is None or self.format.date_pattern is None:
            return values
        pattern, has_time = self.format.date_pattern, self.format.has_time
        texts = [None if np.isnan(x) else dates.format_date(x, pattern, has_time) for x in values]
        return np.array(texts, object)


def infer_column(name: str, column: Sequence[str], table_mark: DecimalMark | None) -> Column:
    """Infers a column's type and format from its training cells.

    Args:
        name: the column's heading.
        column: its cells.
        table_mark: the decimal mark to use if the column's own cells do not determine one.
    """
    if cells.holds_numbers(column):
        number_format = NumberFormat(decimal_mark=cells.find_decimal_mark(column) or table_mark)
    elif cells.holds_dates(column):
        has_time = any(":" in cell for cell in column)
        number_format = NumberFormat(date_pattern=_infer_pattern(name, column), has_time=has_time)
    else:
        ranked = rank_categories(column)
        frequent = [category for category, count in ranked if count >= MIN_CATEGORY_COUNT]
        categories = tuple(sorted(frequent[:MAX_CATEGORIES], key=fold))
        rare_categories = tuple(category for category, _ in ranked[len(categories) :])
        return Column(name=name, categories=categories, rare_categories=rare_categories)
    values = number_format.parse(column)
    number_format = number_format.model_copy(update={"offset": _choose_offset(values)})
    return Column(name=name, has_gaps=bool(np.isnan(values).any()), format=number_format)


def rank_categories(column: Sequence[str]) -> list[tuple[str, int]]:
    """Returns each category's first spelling and its count, most frequent first."""
    spellings: dict[str, str] = {}
    counts: collections.Counter[str] = collections.Counter()
    for cell, count in collections.Counter(filter(None, column)).items():
        counts[spellings.setdefault(fold(cell), cell)] += count
    return sorted(counts.items(), key=lambda item: (-item[1], fold(item[0])))


def _infer_pattern(name: str, column: Sequence[str]) -> str:
    distinct_cells = list(dict.fromkeys(column))
    pattern, *alternatives = dates.find_date_patterns(cells.sample_distinct(column))
    for alternative in alternatives:
        # The sample fits both, so every cell is compared.
        first = NumberFormat(date_pattern=pattern).parse(distinct_cells)
        second = NumberFormat(date_pattern=alternative).parse(distinct_cells)
        if np.isnan(second).sum() < np.isnan(first).sum():
            pattern = alternative
        elif np.isnan(second).sum() == np.isnan(first).sum() and (np.abs(first - second) > 0).any():
            example = distinct_cells[np.argmax(np.abs(first - second) > 0)]
            raise KdjaxError(
                f"the column {name} has dates such as {quoted(example)}, which may be {pattern} "
                f"or {alternative}; write them as YYYY-MM-DD, or omit the column from data.inputs"
            )
    return pattern


def _choose_offset(values: np.ndarray) -> float:
    """Returns a round number near the mean if float32 would lose resolution, and otherwise 0."""
    values = values[np.abs(values) <= np.finfo(np.float32).max]
    if not len(values) or values.min() == values.max():
        return 0.0
    mean, std = values.mean(), values.std()
    if abs(mean) <= min(MAX_EXACT_INTEGER, 2**12 * std) or not std:
        return 0.0
    step = 2.0 ** math.ceil(math.log2(4 * std))
    return float(round(mean / step) * step)


def _omit_empty_format(fields: Iterable[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    return [(name, value) for name, value in fields if name != "format" or value is not None]
