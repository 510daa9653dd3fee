"""What a column's cells hold: numbers as people write them, dates, categories or sentences."""

import contextlib
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import numpy as np

from kdjax.data.tables import dates
from kdjax.data.tables.sheets import FloatCell, Sheet, fold
from kdjax.errors import KdjaxError, quoted

DecimalMark = Literal[".", ","]
MISSING = frozenset(["", "-", "–", "?", "na", "n/a", "#n/a", "nan", "null", "none"])
"""Among numbers. Anywhere else, only an empty cell is."""
SAMPLE = 2000  # different cells, which show what a column holds
_DECORATION = str.maketrans("−", "-", "%$€£¥' ")
_NEGATIVE = re.compile(r"^(?:\((.+)\)|(.+)-)$")  # as accountants write it
_WITH_MARK = {
    mark: re.compile(
        rf"[+-]?(([1-9]\d{{0,2}}(\{other}\d{{3}})+|\d+)(\{mark}\d*)?|\{mark}\d+)(e[+-]?\d+)?",
        re.ASCII | re.IGNORECASE,
    )
    for mark, other in (".,", ",.")
}


def holds_numbers(cells: Sequence[str]) -> bool:
    """Whether so many of the different cells are numbers that the others are typing errors.

    Codes such as 007 are none, and one that has decimals is unlikely to be a category.
    """
    different = list(dict.fromkeys(cells))
    forms = _forms(different[:: len(different) // SAMPLE + 1]).values()
    fitting = [form for form in forms if _marks(form) and not re.match(r"0\d", form)]
    least = 0.5 if any(re.search("[.,]", form) for form in fitting) else 0.8
    return len(fitting) >= least * max(len(forms), 1)


def holds_dates(cells: Sequence[str]) -> bool:
    """Whether the column has several distinct dates, and few other cells."""
    sample = sample_distinct(cells)
    return len(sample) > 1 and bool(dates.find_date_patterns(sample))


def sample_distinct(cells: Sequence[str]) -> list[str]:
    """Returns up to `SAMPLE` evenly spaced distinct cells, without the missing ones."""
    distinct_cells = list(dict.fromkeys(cells))
    sample = distinct_cells[:: len(distinct_cells) // SAMPLE + 1]
    return [cell for cell in sample if not is_missing(cell)]


def is_prose(cells: Sequence[str]) -> bool:
    """Whether they mostly differ, and are several words long or in a script with no spaces."""
    filled = [cell for cell in cells[:: len(cells) // 1000 + 1] if cell]
    words = sum(len(cell.split()) + len(re.findall("[\u0e00-\u9fff]", cell)) / 2 for cell in filled)
    return words > 2.5 * len(filled) and len(set(filled)) > len(filled) / 2


def is_missing(cell: str) -> bool:
    """Whether a cell in a column of numbers or dates stands for a missing value."""
    return cell.casefold() in MISSING


def is_ambiguous(cell: str) -> bool:
    """Whether a number's value depends on the decimal mark, as that of 8.200 does."""
    form = _strip_decoration(cell)
    return ("." in form or "," in form) and len(_marks(form)) == 2


def find_decimal_mark(cells: Sequence[str]) -> DecimalMark | None:
    """Returns the mark of the first number that is valid with only one decimal mark."""
    for cell in _iterate_marked_cells(cells):
        marks = _marks(_strip_decoration(cell))
        if len(marks) == 1:
            return "," if "," in marks else "."
    return None


def parse_numbers(cells: Sequence[str], decimal_mark: DecimalMark | None) -> np.ndarray:
    """Returns float64 values, with NaN for other cells. No value depends on another cell.

    Args:
        cells: a column.
        decimal_mark: applies to cells that are valid with either mark. With None, a point is
            a decimal mark, and such a cell with a comma is invalid.
    """
    if decimal_mark != "," and re.fullmatch(r"[-+.\deE]*", "".join(cells), re.ASCII):
        with contextlib.suppress(ValueError):
            return np.array([float(cell or "nan") for cell in cells], np.float64)
    text_cells = {cell for cell in cells if not isinstance(cell, FloatCell)}
    values = {cell: _parse_number(cell, decimal_mark) for cell in text_cells}
    return np.array(
        [float(cell) if isinstance(cell, FloatCell) else values[cell] for cell in cells], np.float64
    )


def check_decimal_marks(sheet: Sheet, decimal_marks: Mapping[str, DecimalMark]) -> None:
    """Refuses ambiguous numbers in a sheet that visibly uses another mark than the expected one.

    Args:
        sheet: the rows to check.
        decimal_marks: the expected mark of each numeric column, by its heading in `sheet`.
    """
    for mark, other_mark in (".,", ",."):
        columns = {name: sheet.columns[name] for name, x in decimal_marks.items() if x == mark}
        conflicts = (
            cell
            for column in columns.values()
            if other_mark in "".join(column)
            for cell in _iterate_marked_cells(column)
            if _marks(_strip_decoration(cell)) == {other_mark}
        )
        conflict = next(conflicts, None)
        if conflict is None:
            continue
        for name, column in columns.items():
            for cell in filter(is_ambiguous, _iterate_marked_cells(column)):
                raise KdjaxError(
                    f"{sheet.place(column.index(cell))} has {quoted(cell)} under {name}, which is "
                    f"ambiguous: the training data's decimal mark is {mark!r}, but this table "
                    f"also has {quoted(conflict)}; write all numbers with {mark!r} for decimals"
                )


def _iterate_marked_cells(cells: Sequence[str]) -> Iterable[str]:
    """The distinct cells that were given as text and contain a point or a comma."""
    text_cells = dict.fromkeys(cell for cell in cells if not isinstance(cell, FloatCell))
    return (cell for cell in text_cells if "." in cell or "," in cell)


def _parse_number(cell: str, decimal_mark: DecimalMark | None) -> float:
    form = _strip_decoration(cell)
    marks = _marks(form)
    if not marks or (len(marks) == 2 and decimal_mark is None and "," in form):
        return np.nan
    return _to_float(form, marks.pop() if len(marks) == 1 else decimal_mark)


def _to_float(form: str, decimal_mark: str | None) -> float:
    if decimal_mark == ",":
        return float(form.replace(".", "").replace(",", "."))
    return float(form.replace(",", ""))


def _strip_decoration(cell: str) -> str:
    return _NEGATIVE.sub(r"-\1\2", fold(cell).translate(_DECORATION))


def numbers(sheet: Sheet, name: str) -> np.ndarray:
    """A column as float64, with NaN where a value is missing.

    The decimal mark is inferred from `sheet`, which suits labels. Inputs use `parse_numbers`.
    """
    if (found := _plain_numbers(sheet.columns[name])) is None:
        found = _written_numbers(sheet, name)
    if (huge := np.abs(found) > np.finfo(np.float32).max).any():
        raise KdjaxError(f"{sheet.place(int(huge.argmax()))} has too large a {name}; correct it")
    return found


def _plain_numbers(cells: Sequence[str]) -> np.ndarray | None:
    """The quick way, for cells as programs write them, whose point can only be a decimal one."""
    characters = "".join(cells)
    is_clear = "." not in characters or any(_marks(cell) == {"."} for cell in cells[:200])
    if is_clear and re.fullmatch(r"[-+.\deE]*", characters, re.ASCII):
        with contextlib.suppress(ValueError):
            return np.array([float(cell or "nan") for cell in cells])
    return None


def _written_numbers(sheet: Sheet, name: str) -> np.ndarray:
    cells = sheet.columns[name]
    forms, marks = _forms(cells), set(_WITH_MARK)
    for cell, form in forms.items():
        if not (marks := marks & _marks(form)):
            raise KdjaxError(
                f"{sheet.place(cells.index(cell))} has {quoted(cell)} under {name}, which is not "
                "a number like the others; correct it, empty the cell, or omit the column"
            )
    if len(marks) > 1 and (doubtful := [one for one in forms if re.search("[.,]", one)]):
        marks = _marks_elsewhere(sheet) or ({"."} if "," not in doubtful[0] else marks)
        if len(marks) > 1:
            raise KdjaxError(
                f"{sheet.place(cells.index(doubtful[0]))} has {doubtful[0]} under {name}, whose "
                "mark may be for thousands or decimals; save numbers with no thousands' mark and "
                "a decimal point"
            )
    decimal_mark = "," if marks == {","} else "."
    values = {cell: _to_float(form, decimal_mark) for cell, form in forms.items()}
    return np.array([values.get(cell, np.nan) for cell in cells])


def _forms(cells: Sequence[str]) -> dict[str, str]:
    """Each different cell that is filled, without signs of currency and the like."""
    return {cell: _strip_decoration(cell) for cell in dict.fromkeys(cells) if not is_missing(cell)}


def _marks(form: str) -> set[str]:
    """The decimal marks with which it is a number."""
    return {mark for mark, pattern in _WITH_MARK.items() if pattern.fullmatch(form)}


def _marks_elsewhere(sheet: Sheet) -> set[str]:
    """Those that some cell in the first rows can only be read with."""
    found = (_marks(x) for cells in sheet.columns.values() for x in _forms(cells[:200]).values())
    return {mark for marks in found if len(marks) == 1 for mark in marks}
