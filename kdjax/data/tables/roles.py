"""What a table's columns are for, where the config does not say."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kdjax.config.schema import DataConfig
from kdjax.data.images.files import SUFFIXES
from kdjax.data.tables import cells
from kdjax.data.tables.listing import LABEL_HEADINGS, label_columns, the_one
from kdjax.data.tables.records import Records
from kdjax.data.tables.sheets import Sheet, fold
from kdjax.errors import KdjaxError, abridge

FEWEST_TO_JUDGE = 30  # rows, below which anything can look like an id or a leak
MIN_ID_DISTINCT_FRACTION = 0.98
_ID = re.compile(r"(?i:(^|[\W_])(id|idx|index|key|uuid|unnamed: 0)$)|[a-z]I[dD]$")


class Roles(NamedTuple):
    kind: str
    """`pixels` for paths of images, `text` or `table`."""
    inputs: list[str]
    labels: tuple[str, ...]
    passed_over: tuple[str, ...]


def assign(sheet: Sheet, config: DataConfig) -> Roles:
    """From the training rows."""
    _check_headings(sheet)
    given = [sheet.named(name, "data.inputs") for name in config.inputs]
    stated = [sheet.named(name, "data.label") for name in config.label]
    if both := set(given) & set(stated):
        raise KdjaxError(f"{abridge(both)} is in both data.inputs and data.label; remove one")
    free = [name for name in sheet.columns if name not in stated]
    paths = [one for one in given or free if _is_image(sheet.columns[one][0])]
    is_id, dated = _is_id_in_version_2, []
    if config.run_version >= 3:
        is_id, dated = _is_id, [name for name in free if cells.holds_dates(sheet.columns[name])]
    undated = [name for name in free if name not in dated]
    prose = [
        name
        for name in given or free
        if name not in (*paths, *dated) and cells.is_prose(sheet.columns[name])
    ]
    ids = [name for name in undated if name not in (*given, *paths, *prose) and is_id(sheet, name)]
    kind = config.kind or ("pixels" if paths else "text" if prose else "table")
    if kind == "numbers":
        raise KdjaxError("data.kind=numbers is for arrays; for a table of numbers, write table")

    inputs = given
    if kind == "pixels":
        inputs = [the_one(sheet, given or paths, "image paths", "data.inputs")]
    elif kind == "text":
        inputs = (
            given or prose or [the_one(sheet, _words(sheet, undated, ids), "texts", "data.inputs")]
        )
        if len(inputs) > 2:
            raise KdjaxError(f"set data.inputs to one text or a pair, out of {abridge(inputs, 10)}")
    candidates = [
        name
        for name in free
        if name not in (*inputs, *ids) and (name not in dated or fold(name) in LABEL_HEADINGS)
    ]
    labels = label_columns(sheet, stated, candidates)
    inputs = inputs or [one for one in free if one not in (*labels, *ids, *prose)]
    if not inputs:
        raise KdjaxError(
            f"{sheet.origin} has no column to learn from; add some, or set data.inputs"
        )
    unused = [one for one in sheet.columns if one not in (*inputs, *labels)]
    notes = (f"the column {one}{', which is an id' * (one in ids)}" for one in unused)
    return Roles(kind, inputs, labels, tuple(notes))


def leaks(records: Records, examples: np.ndarray, labels: np.ndarray) -> Iterator[str]:
    """The columns that alone tell every label, which a column made from the label would."""
    known = np.flatnonzero((labels != "").any(1))[:20_000]
    truth = np.unique(labels[known], axis=0, return_inverse=True)[1].ravel()
    if len(known) < FEWEST_TO_JUDGE or not truth.any():
        return
    for column, values in zip(records.columns, examples[known].T, strict=True):
        is_number, codes = column.categories is None, np.unique(values, return_inverse=True)[1]
        order = np.argsort(codes, kind="stable")
        changes = np.diff(truth[order]) != 0
        is_consistent = not (changes & (np.diff(codes[order]) == 0)).any()
        if truth.max() > len(known) / 4:  # numbers to predict: it must rise or fall with them
            target = cells.numbers(Sheet("", {"": labels[known, 0].tolist()}, known.tolist()), "")
            steps = np.diff(target[order])
            tells = is_number and ((steps >= 0).all() or (steps <= 0).all())
        else:
            tells = codes.max() < len(known) / 4 or (is_number and changes.sum() == truth.max())
        if is_consistent and tells:
            yield column.name


def _check_headings(sheet: Sheet) -> None:
    """A first row of data would be taken for them, and lost."""
    repeats = any(name in column[:1000] for name, column in sheet.columns.items())
    is_data = any(map(_is_image, sheet.columns)) or repeats
    if is_data and not any(fold(name) in (*LABEL_HEADINGS, "text") for name in sheet.columns):
        raise KdjaxError(
            f"{sheet.origin} seems to start with an example; put headings above it, such as label"
        )


def _is_image(cell: str) -> bool:
    return len(cell) < 4096 and Path(cell).suffix.lower() in SUFFIXES


def _words(sheet: Sheet, free: list[str], ids: list[str]) -> list[str]:
    """Columns that could hold short texts."""
    left = [name for name in free if fold(name) not in LABEL_HEADINGS]
    wordy = [name for name in left if not cells.holds_numbers(sheet.columns[name])]
    return [name for name in wordy if name not in ids] or wordy


def _is_id(sheet: Sheet, name: str) -> bool:
    """Whether it is nearly unique, and is named as an id, holds no numbers or counts the rows."""
    column = sheet.columns[name]
    # A few repeated rows must not turn an id into an input, which would change every split.
    if len(set(column)) < MIN_ID_DISTINCT_FRACTION * len(column) or fold(name) in LABEL_HEADINGS:
        return False
    has_enough_rows = len(column) >= FEWEST_TO_JUDGE
    if not cells.holds_numbers(column):
        return has_enough_rows or bool(_ID.search(name))
    values = cells.parse_numbers(column, cells.find_decimal_mark(column))
    values = np.unique(values[np.isfinite(values)])
    if (values != values.round()).any():  # a measurement, such as body_mass_index
        return False
    return bool(_ID.search(name) or (has_enough_rows and (np.diff(values) == 1).all()))


def _is_id_in_version_2(sheet: Sheet, name: str) -> bool:
    """Whether it differs in each row, and is named as an id, is no number or counts the rows."""
    column = sheet.columns[name]
    if len(set(column)) < len(column) or fold(name) in LABEL_HEADINGS:
        return False
    if _ID.search(name) or len(column) < FEWEST_TO_JUDGE:
        return bool(_ID.search(name))
    if not cells.holds_numbers(column):
        return True
    return bool((np.diff(np.sort(cells.numbers(sheet, name))) == 1).all())
