"""Lists of image files and their labels, as splits."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kdjax import cache, storage
from kdjax.backends.threads import in_parallel
from kdjax.config.schema import DataConfig
from kdjax.data.dataset import Source, Split, identify
from kdjax.data.images import files
from kdjax.data.images.decoding import decode
from kdjax.data.images.pixels import Pixels
from kdjax.errors import KdjaxError, abridge
from kdjax.tasks import Task

log = logging.getLogger(__name__)


class Collection(NamedTuple):
    images: Sequence[files.File]
    """Paths, or the encoded images."""
    labels: np.ndarray
    origin: str
    locations: Sequence[str] = ()
    """For errors: the row of each image, if they are from a table."""


def read_collections(
    parts: Mapping[str, Collection], config: DataConfig, task: Task, pixels: Pixels | None = None
) -> tuple[Pixels, dict[str, Split]]:
    """The images in one form, which is chosen to suit them unless it is given."""
    survey = _survey(list(parts.values()))
    if pixels is None:
        shape = files.common_shape(
            {tuple(row) for row in survey[:, :3].tolist()}, config.image_size
        )
        pixels = Pixels(shape=shape, file_range=files.common_range(survey, config.pixel_range))
    surveys = np.split(survey, np.cumsum([len(part.images) for part in parts.values()])[:-1])
    return pixels, {
        name: Split.whole(
            _source(part.images, own, pixels, config.memory_gb), task, part.labels, part.origin
        )
        for (name, part), own in zip(parts.items(), surveys, strict=True)
    }


def _survey(parts: Sequence[Collection]) -> np.ndarray:
    """The `files.Facts` of each image. They are read again only if one changes."""
    images = [image for part in parts for image in part.images]
    stamps = [_compute_stamp(image) for image in images]
    key = storage.fingerprint("facts", stamps)
    if (table := cache.read(key)) is not None:
        return table

    def examine(row: int) -> files.Facts | files.Unreadable:
        try:
            return files.examine(images[row])
        except files.Unreadable as error:
            return error

    log.info(f"Checking {len(images):,} images.")
    results = list(in_parallel(examine, len(images)))
    locations = [location for part in parts for location in part.locations]
    problems = [
        result.detail if isinstance(images[row], Path) else f"{locations[row]} ({result.cause})"
        for row, result in enumerate(results)
        if isinstance(result, files.Unreadable)
    ]
    if problems:
        raise KdjaxError(
            f"cannot read {len(problems):,} of the images; replace or remove "
            f"{abridge(problems, 100)}"
        )
    return cache.write(key, (len(images), len(files.Facts._fields)), np.int64, [np.array(results)])


def _compute_stamp(image: files.File) -> tuple[str | int, ...]:
    """Returns a value that changes when the image does."""
    if isinstance(image, bytes):
        return (identify(image),)
    stat = image.stat()
    return str(image), stat.st_size, stat.st_ctime_ns, stat.st_mtime_ns


def _source(
    images: Sequence[files.File], survey: np.ndarray, pixels: Pixels, memory_gb: float
) -> Source:
    facts = files.Facts(*survey.T)
    key = storage.fingerprint("images", survey[:, :4], *files.decoded_as(facts, pixels))
    # A stream keeps this list for the whole run, and a string is smaller than a Path.
    stored = [image if isinstance(image, bytes) else str(image) for image in images]

    def get_image(row: int) -> files.File:
        image = stored[row]
        return image if isinstance(image, bytes) else Path(image)

    examples = decode(get_image, len(stored), pixels, key, memory_gb)
    return Source(examples, np.array(facts.identity), key)
