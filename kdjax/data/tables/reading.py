"""Splits from sheets, whether they hold texts, numbers and categories, or paths of images."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kdjax.config.schema import DataConfig
from kdjax.data.dataset import Contents, Source, Split
from kdjax.data.images import files
from kdjax.data.images.collections import Collection, read_collections
from kdjax.data.modality import Modality
from kdjax.data.tables import inference, listing, nested, roles, selection
from kdjax.data.tables.labels import LabelReader
from kdjax.data.tables.listing import Part
from kdjax.data.tables.records import Records
from kdjax.data.tables.sheets import Sheet
from kdjax.data.text.texts import Texts
from kdjax.errors import KdjaxError, abridge
from kdjax.tasks import Task

log = logging.getLogger(__name__)

LEAK_CHECK_LABELS = 2**18


class _Gathered(NamedTuple):
    """One split's."""

    sheets: list[Sheet]
    labels: np.ndarray

    @property
    def origin(self) -> str:
        return abridge(dict.fromkeys(Path(sheet.origin).name for sheet in self.sheets))


def from_parts(parts: Sequence[Part], config: DataConfig, kind: type[Task]) -> Contents:
    train = sorted(
        (one for one in parts if one.split in ("train", "unlabelled")), key=lambda one: one.split
    )
    if not train:
        raise KdjaxError(f"{config.source} has no rows in the train split; add some")
    # Where only the test rows have labels, only they show their column.
    first = (train[0] if train[0].split == "train" else min(parts, key=lambda one: one.split)).sheet
    found = selection.select_columns(first, config, kind)
    parts = [part._replace(sheet=nested.expand_vectors(part.sheet, found.inputs)) for part in parts]
    label_reader = LabelReader(found.labels, config, kind)
    task = label_reader.create_task(parts)
    gathered, notes = _gather(parts, label_reader, task)
    passed_over = (*found.passed_over, *notes)
    if found.kind == "pixels":
        images = {name: _images(one, found.inputs[0]) for name, one in gathered.items()}
        pixels, splits = read_collections(images, config, task)
        return Contents(pixels, task, splits, passed_over)

    if found.kind == "text":
        modality: Modality = Texts.of(found.inputs, found.labels)
    else:
        sheets = gathered["train"].sheets
        modality = Records.from_sheets(sheets, found.inputs, found.labels, config.run_version)
    splits = {name: _split(one, modality, task) for name, one in gathered.items()}
    if isinstance(modality, Records):
        _warn_of_leaks(modality, splits["train"])
    return Contents(modality, task, splits, passed_over, as_given=modality.restore)


def read_split(
    parts: Sequence[Part], config: DataConfig, modality: Modality, task: Task, wanted: Sequence[str]
) -> Split:
    """The first of the `wanted` splits that there is, in the form of a model that is trained."""
    sheet = parts[0].sheet
    labels = config.label or getattr(modality, "label_columns", ())
    if not labels:  # a model of images stores no column names, but its class names identify one
        labels = tuple(name for name, names in sheet.class_names.items() if names == task.names)
        labels = labels if len(labels) == 1 else ()
    if not (labels and all(map(sheet.find_any, labels))):
        stated = {"label": task.names} if all(map(sheet.find, task.names)) else {}
        labels = selection.select_columns(
            sheet, config.model_copy(update=stated), type(task)
        ).labels
    gathered, _ = _gather(parts, LabelReader(labels, config, type(task)), task)
    chosen = next((gathered[name] for name in wanted if name in gathered), None)
    if chosen is None or (wanted[0] == "test" and not task.is_labelled(chosen.labels).any()):
        raise KdjaxError(f"{config.source} has no labels to score the model by; add some")
    if modality.is_image:
        image_config = config.model_copy(update={"label": labels, "kind": "pixels"})
        (column,) = selection.select_columns(sheet, image_config, type(task)).inputs
        images = {"": _images(chosen, column)}
        split = read_collections(images, config, task, files.as_pixels(modality))[1][""]
    else:
        sheets = [inference.prepare_sheet(sheet, modality) for sheet in chosen.sheets]
        split = _split(chosen._replace(sheets=sheets), modality, task)
    split = dataclasses.replace(split, is_held_out=chosen is not gathered.get("train"))
    return split.subset(split.labelled) if split.labelled.any() else split


def _gather(
    parts: Sequence[Part], label_reader: LabelReader, task: Task
) -> tuple[dict[str, _Gathered], list[str]]:
    """Returns the rows of each split, and notes on the held-out rows that have no label."""
    by_split: dict[str, list[tuple[Sheet, np.ndarray]]] = {}
    notes = []
    for part in sorted(parts, key=lambda part: part.split):
        sheet, labels = part.sheet, label_reader.encode(part, task)
        if part.split in ("train", "unlabelled"):
            by_split.setdefault("train", []).append((sheet, labels))
            continue
        rows = np.flatnonzero(task.is_labelled(labels))
        if len(rows) < len(sheet):
            notes.append(
                f"{len(sheet) - len(rows):,} {part.split} rows of {Path(sheet.origin).name}, "
                "which have no label"
            )
        if len(rows):
            labelled_sheet = listing.rows_of(sheet, rows.tolist())
            by_split.setdefault(part.split, []).append((labelled_sheet, labels[rows]))
    gathered = {
        split: _Gathered([sheet for sheet, _ in pairs], np.concatenate([x for _, x in pairs]))
        for split, pairs in by_split.items()
    }
    return gathered, notes


def _warn_of_leaks(modality: Records, train: Split) -> None:
    labels = train.labels.reshape(len(train), -1)
    rows = np.flatnonzero(train.labelled)[: LEAK_CHECK_LABELS // labels.shape[1]]
    for name in roles.leaks(modality, train.read(rows), labels[rows].astype(str)):
        log.warning(
            f"The column {name} alone tells every label. If it was made from the label, or "
            "will not be known in time, leave it out of data.inputs."
        )


def _split(gathered: _Gathered, modality: Modality, task: Task) -> Split:
    if isinstance(modality, Records):
        source = modality.read_source(gathered.sheets)
    else:
        source = Source.of(np.concatenate([modality.read(sheet) for sheet in gathered.sheets]))
    return Split.whole(source, task, gathered.labels, gathered.origin)


def _images(gathered: _Gathered, column: str) -> Collection:
    sheets = gathered.sheets
    images = [image for sheet in sheets for image in nested.read_images(sheet, column)]
    locations = [sheet.place(row) for sheet in sheets for row in range(len(sheet))]
    return Collection(images, gathered.labels, gathered.origin, locations)
