"""Reads a table's rows as the inputs of a trained model."""

import dataclasses
from collections.abc import Iterator

from kdjax.data.images.files import File, has_image_suffix
from kdjax.data.modality import Examples, Modality
from kdjax.data.readers.shards import Shard
from kdjax.data.tables import nested
from kdjax.data.tables.records import Records
from kdjax.data.tables.sheets import Sheet, iterate_sheets
from kdjax.data.text.texts import Texts
from kdjax.errors import KdjaxError

SHEET_ROWS = 2**13
MAX_SHEET_CELLS = 2**20
IMAGE_SHEET_CELLS = 2**10


def prepare_sheet(sheet: Sheet, modality: Modality) -> Sheet:
    """Returns the sheet with the columns that `modality.read` needs."""
    if isinstance(modality, Records):
        return nested.match_model_inputs(sheet, modality.columns)
    return sheet


def iterate_examples(
    shard: Shard, modality: Modality, model_version: int
) -> Iterator[tuple[Sheet, Examples]]:
    """Yields a shard's rows and their examples, a few thousand at a time.

    Args:
        shard: a file or a dataset's split.
        modality: the inputs of a model of texts or tables.
        model_version: the format version that the model was saved in.
    """
    max_cells: int | None = min(SHEET_ROWS * modality.shape[0], MAX_SHEET_CELLS)
    if isinstance(modality, Records):
        model_version = min(model_version, modality.run_version)
        if model_version < 3:  # it stores no number formats, so they come from the whole file
            max_cells = None
    text_heading = None
    for sheet in iterate_sheets(shard, max_cells, keeps_nested=model_version >= 3):
        if text_heading is not None:
            sheet = dataclasses.replace(sheet, columns={text_heading: sheet.columns[text_heading]})
        examples = modality.read(prepare_sheet(sheet, modality))
        if isinstance(modality, Texts) and modality.shape == (1,) and text_heading is None:
            # The column may have been chosen by its contents, which later sheets must not change.
            texts = examples[:, 0].tolist()
            text_heading = sheet.find(modality.columns[0]) or next(
                name for name, column in sheet.columns.items() if column == texts
            )
        yield sheet, examples


def iterate_images(shard: Shard) -> Iterator[tuple[Sheet, list[File]]]:
    """Yields a shard's rows and their images, from its one column of images or of their paths."""
    heading = None
    for sheet in iterate_sheets(shard, IMAGE_SHEET_CELLS):
        if heading is None:
            names = [name for name in sheet.nested if nested.has_images(sheet, name)]
            names = names or [
                name for name in sheet.columns if has_image_suffix(sheet.columns[name][0])
            ]
            if len(names) != 1:
                raise KdjaxError(
                    f"{sheet.origin} has {len(names)} columns of images or image paths; give this "
                    "model a table with one, image files, or a directory of them"
                )
            heading = names[0]
        yield sheet, nested.read_images(sheet, heading)
