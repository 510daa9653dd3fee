"""Data sets from TensorFlow Datasets, read as ArrayRecord files, which needs no TensorFlow."""

import contextlib
import logging
import os
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import tensorflow_datasets as tfds
from tensorflow_datasets.core.utils import gcs_utils

from kdjax import cache, storage
from kdjax.backends.hosts import on_lead
from kdjax.backends.threads import in_parallel
from kdjax.config.schema import DataConfig
from kdjax.data.dataset import Contents, Source, Split
from kdjax.data.images import files, layout
from kdjax.data.images.decoding import decode
from kdjax.data.images.pixels import Pixels
from kdjax.errors import KdjaxError, first_line, needs_extra
from kdjax.tasks import Task
from kdjax.tasks.classification import UNLABELLED

log = logging.getLogger(__name__)


def from_tfds(
    name: str, config: DataConfig, kind: type[Task], naming: layout.Naming, pixels: Pixels | None
) -> Contents:
    """Reads a set of labelled images from $TFDS_DATA_DIR, preparing it first if it must."""
    on_lead(lambda: bool(_prepared(name)))  # first, as the other hosts may share its folder
    builder = _prepared(name)
    image_key, label_key = _keys(builder)
    names = builder.info.features[label_key].names
    task, parts = kind.of_groups(names, names), _parts(builder, naming)
    if "train" not in parts:
        raise KdjaxError(f"tfds:{name} has no train split; choose a set that has one")
    records = {
        part: _Records(builder, given, image_key, label_key) for part, given in parts.items()
    }
    if pixels is None:
        height, width, channels = builder.info.features[image_key].shape
        shape = (height or 1024, width or 1024, 1 if channels == 1 else 3)
        survey = np.concatenate([one.survey for one in records.values()])
        pixels = Pixels(
            shape=files.common_shape({shape}, config.image_size),
            file_range=files.common_range(survey, config.pixel_range),
        )

    splits, used = {}, set()
    for part in [part for part in parts if part != "unlabelled"]:
        members = [one for one in (part, "unlabelled" * (part == "train")) if one in parts]
        if part == "train" or (records[part].labels != UNLABELLED).all():  # some keep them secret
            splits[part] = _read_split(
                [records[one] for one in members], pixels, task, config.memory_gb
            )
            used |= {parts[one] for one in members}
    passed_over = tuple(f"the split {given}" for given in builder.info.splits if given not in used)
    return Contents(pixels, task, splits, passed_over)


def _parts(builder: Any, naming: layout.Naming) -> dict[str, str]:
    """The set's name for each of our splits. `train` comes before `train_extra`."""
    longest_first = sorted(builder.info.splits, key=len, reverse=True)
    return {part: given for given in longest_first if (part := naming(given))}


def _prepared(name: str) -> Any:
    gcs_utils._is_gcs_disabled = True  # or making a builder asks a Google bucket about the set
    if root := os.environ.get("TFDS_DATA_DIR"):
        storage.path(root)  # which sets up a bucket's paths
    try:
        builder = tfds.builder(name)
        if not builder.is_prepared():
            _prepare(name, builder.data_dir_root)
            builder = tfds.builder(name)
    except KdjaxError:
        raise
    except Exception as error:  # builders are free to raise anything
        raise KdjaxError(
            f"cannot get tfds:{name} ({first_line(error)}); check the name and the network, or "
            "point TFDS_DATA_DIR at a prepared copy"
        ) from error
    if builder.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
        raise KdjaxError(
            f"{builder.data_dir} was not prepared as array_record; set TFDS_DATA_DIR to another "
            "folder to prepare it there"
        )
    return builder


def _prepare(name: str, root: Any) -> None:
    """While other processes wait. In a bucket, only the hosts of one run can."""
    with needs_extra("tensorflow", f"preparing tfds:{name}"):
        import tensorflow  # noqa: F401

    with contextlib.ExitStack() as locks:
        if not storage.in_bucket(root):
            locks.enter_context(filelock.FileLock(Path(root, ".kdjax.lock")))
        if not tfds.builder(name).is_prepared():
            builder = tfds.builder(name, file_format="array_record")
            log.info(f"Downloading and preparing tfds:{name} in {builder.data_dir}.")
            builder.download_and_prepare()


def _keys(builder: Any) -> tuple[str, str]:
    features = builder.info.features
    image, label = builder.info.supervised_keys or ("image", "label")
    kinds = {image: tfds.features.Image, label: tfds.features.ClassLabel}
    if not all(key in features and isinstance(features[key], kinds[key]) for key in kinds):
        raise KdjaxError(f"tfds:{builder.name} is not labelled images; save it as a .npz instead")
    return image, label


class _Records:
    """One of the set's own splits."""

    def __init__(self, builder: Any, name: str, image_key: str, label_key: str) -> None:
        self.name, self.keys = name, (image_key, label_key)
        self._source = builder.as_data_source(
            name, decoders={image_key: tfds.decode.SkipDecoding()}
        )
        # TFDS's own paths, which work in a bucket too.
        self.stamps = [_file_stamp(file) for file in builder.info.splits[name].filepaths]
        self.key = storage.fingerprint(builder.info.full_name, name, self.stamps, self.keys)
        shape = (len(self._source), 1 + len(files.Facts._fields))
        table = cache.get(self.key, shape, np.int64, in_parallel(self._examine, shape[0]))
        self.survey = table[:, 1:]
        self.labels = np.where(layout.split_named(name) == "unlabelled", UNLABELLED, table[:, 0])

    def image(self, row: int) -> bytes:
        return self._source[row][self.keys[0]]

    def _examine(self, row: int) -> np.ndarray:
        image, label = (self._source[row][key] for key in self.keys)
        return np.array([label, *files.examine(image)], np.int64)


def _read_split(parts: list[_Records], pixels: Pixels, task: Task, memory_gb: float) -> Split:
    """The records of one split, or of two in a row."""
    first, last = parts[0], parts[-1]
    labels = np.concatenate([part.labels for part in parts])
    facts = files.Facts(*np.concatenate([part.survey for part in parts]).T)
    stamps = [stamp for part in parts for stamp in part.stamps]
    fingerprint = storage.fingerprint("tfds", stamps, first.keys, *files.decoded_as(facts, pixels))

    def image(row: int) -> bytes:
        return first.image(row) if row < len(first.labels) else last.image(row - len(first.labels))

    key = storage.fingerprint(fingerprint, first.key, last.key)
    source = Source(decode(image, len(labels), pixels, key, memory_gb), facts.identity, fingerprint)
    return Split.whole(
        source, task, labels.astype(np.int32), " and ".join(part.name for part in parts)
    )


def _file_stamp(file: Any) -> tuple[str, int, bytes]:
    """Identifies a shard without reading it all: it ends in an index, with checksums."""
    size = file.stat().length
    with file.open("rb") as opened:
        opened.seek(max(0, size - 2**18))
        return file.name, size, opened.read()
