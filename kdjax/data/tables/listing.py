"""Which columns of some sheets hold labels and splits, and which rows each split has."""

import dataclasses
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kdjax.data.images.layout import split_named
from kdjax.data.readers.shards import RecordSource
from kdjax.data.tables.sheets import Sheet, fold, read_sheet
from kdjax.errors import KdjaxError, abridge, quoted

LABEL_HEADINGS = ("label", "labels", "class", "category", "target", "y", "sentiment", "intent")


class Part(NamedTuple):
    """The rows of one sheet that belong to one split."""

    split: str
    sheet: Sheet


def read_parts(source: RecordSource, run_version: int) -> list[Part]:
    """Reads every shard. A lone table is divided by its `split` column."""
    sheets = [read_sheet(shard, keeps_nested=run_version >= 3) for shard in source.shards]
    if not source.has_named_splits and source.shards[0].split == "train":
        return divide_rows(sheets[0])
    return [Part(shard.split, sheet) for shard, sheet in zip(source.shards, sheets, strict=True)]


def divide_rows(sheet: Sheet) -> list[Part]:
    """By its column `split`, if it has one."""
    if (heading := sheet.find("split")) is None:
        return [Part("train", sheet)]
    cells = sheet.columns[heading]
    splits = {cell: split_named(cell) if cell else "train" for cell in dict.fromkeys(cells)}
    for cell in (cell for cell, split in splits.items() if split is None):
        raise KdjaxError(
            f"{sheet.place(cells.index(cell))} has the split {quoted(cell)}; "
            "write train, validation or test"
        )
    rest = dataclasses.replace(
        sheet, columns={k: x for k, x in sheet.columns.items() if k != heading}
    )
    return [
        Part(str(split), rows_of(rest, [row for row, x in enumerate(cells) if splits[x] == split]))
        for split in dict.fromkeys(splits.values())
    ]


def rows_of(sheet: Sheet, rows: Sequence[int]) -> Sheet:
    columns = {name: [cells[row] for row in rows] for name, cells in sheet.columns.items()}
    nested = {name: [values[row] for row in rows] for name, values in sheet.nested.items()}
    lines = [sheet.lines[row] for row in rows]
    return dataclasses.replace(sheet, columns=columns, nested=nested, lines=lines)


def joined(sheets: Sequence[Sheet], names: Iterable[str], purpose: str) -> Sheet:
    """Some columns of several sheets, one under another."""
    columns = {
        name: [cell for sheet in sheets for cell in sheet.columns[sheet.named(name, purpose)]]
        for name in names
    }
    origin = " or ".join(dict.fromkeys(sheet.origin for sheet in sheets))
    return Sheet(origin, columns, [line for sheet in sheets for line in sheet.lines])


def label_columns(sheet: Sheet, given: Sequence[str], others: Sequence[str]) -> tuple[str, ...]:
    """Those `given`, or else the one of the `others` that has a usual heading or is alone."""
    if given:
        return tuple(sheet.named(name, "data.label") for name in given)
    usual = [name for name in others if fold(name) in LABEL_HEADINGS]
    plainest = [name for name in usual if fold(name) == "label"] or usual
    return (the_one(sheet, plainest or others, "labels", "data.label"),) if others else ()


def label_cells(part: Part, names: Sequence[str]) -> np.ndarray:
    """Of shape (rows, columns). They are empty where the part has no labels."""
    sheet = part.sheet
    has_none = not any(map(sheet.find, names)) and part.split != "train"
    if part.split == "unlabelled" or has_none or not names:
        return np.full((len(sheet), max(len(names), 1)), "")
    columns = (sheet.columns[sheet.named(name, "data.label")] for name in names)
    return np.array([[unicodedata.normalize("NFC", x) for x in cells] for cells in columns]).T


def the_one(sheet: Sheet, candidates: Sequence[str], what: str, key: str) -> str:
    if len(candidates) != 1:
        raise KdjaxError(
            f"cannot tell which column of {sheet.origin} has the {what}; "
            f"set {key} to one of {abridge(sheet.columns, 10)}"
        )
    return candidates[0]
