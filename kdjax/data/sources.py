"""Opens whatever `data.source` names."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from kdjax.config.fields import DEMOS, OBJECT
from kdjax.config.schema import DataConfig
from kdjax.data import arrays
from kdjax.data.dataset import Contents, Dataset, Split
from kdjax.data.images import folders
from kdjax.data.images.files import as_pixels
from kdjax.data.images.layout import (
    Naming,
    list_classes,
    split_folders,
    split_named,
    split_named_in_version_2,
)
from kdjax.data.images.pixels import Pixels
from kdjax.data.modality import Modality
from kdjax.data.readers import huggingface, layouts, version2
from kdjax.data.readers.opening import open_records
from kdjax.data.readers.shards import RecordSource
from kdjax.data.splitting import Splitter
from kdjax.data.tables import listing, reading
from kdjax.errors import KdjaxError
from kdjax.tasks import Task


def read_source(
    config: DataConfig,
    kind: type[Task],
    naming: Naming | None = None,
    given: Mapping[str, np.ndarray] | RecordSource | None = None,
) -> Contents:
    """Reads what a config names.

    Args:
        config: the `data` section.
        kind: the task, which reads the labels.
        naming: which names of image directories are splits; by default those of the run's version.
        given: the arrays or the records, if they were passed from Python.

    Returns:
        The source's own splits, before any examples are held out.
    """
    if naming is None:
        naming = split_named if config.run_version >= 3 else split_named_in_version_2
    if config.source.startswith(OBJECT):
        if given is None:
            raise KdjaxError(
                "this config's data was passed from Python; pass it to kdjax.distill again"
            )
        if not isinstance(given, RecordSource):
            return arrays.from_arrays(given, config, kind)
    if config.source.startswith("tfds:"):
        return _from_tfds(config, kind, naming)
    if config.source.startswith(OBJECT) or holds_records(config.source):
        records = open_records(config, given)
        contents = reading.from_parts(listing.read_parts(records, config.run_version), config, kind)
        return contents._replace(passed_over=records.skipped + contents.passed_over)
    if is_folder(config.source):
        return folders.from_folder(Path(config.source), config, kind, naming)
    if config.image_size:
        raise KdjaxError("data.image_size is for image files; set the models' input_size instead")
    return arrays.from_arrays(read_arrays(config.source), config, kind)


def divide(
    contents: Contents, config: DataConfig, splitter_type: type[Splitter] = Splitter
) -> Dataset:
    """Holds out the splits that the source lacks, and applies `data.labelled` and `data.limit`."""
    splits, copy_count = splitter_type(config).split(contents.splits)
    train = splits["train"]
    task = contents.task.fitted_to(train.labels[train.labelled])
    passed_over = contents.passed_over
    if copy_count:
        passed_over += (f"{copy_count:,} copies of held-out examples",)
    return Dataset(
        modality=contents.modality,
        task=task,
        train=dataclasses.replace(train, task=task),
        test=splits["test"],
        validation=splits.get("validation"),
        passed_over=passed_over,
        may_be_flattened=contents.may_be_flattened,
        as_given=contents.as_given,
        run_version=config.run_version,
    )


def open_split(config: DataConfig, modality: Modality, task: Task, part: str = "test") -> Split:
    """A source's `test` or `train` examples, in the form of a model that is already trained.

    If it has no test or validation split, its test examples are all that have labels.
    """
    parts = ("test", "validation", "train") if part == "test" else ("train", "validation", "test")
    if config.source.startswith("tfds:"):
        _, theirs, splits, *_ = _from_tfds(config, type(task), split_named, as_pixels(modality))
        name = next(name for name in parts if name in splits)
        split = splits[name].subset(splits[name].labelled)
        found = task.encode(np.array(theirs.names)[split.labels], split.origin, theirs.names)
        return dataclasses.replace(split, task=task, labels=found, is_held_out=name != "train")
    if holds_records(config.source):
        sheets = listing.read_parts(open_records(config), config.run_version)
        return reading.read_split(sheets, config, modality, task, parts)
    if is_folder(config.source):
        return folders.read_split(Path(config.source), config, modality, task, parts)
    split = arrays.read_split(read_arrays(config.source), modality, task, part)
    return dataclasses.replace(split, is_held_out=part != "train")


def holds_records(source: str) -> bool:
    """A directory with class directories of images is read as images, whatever else it holds."""
    if source.startswith(huggingface.HUB_PREFIX):
        return True
    path = Path(source)
    if not is_folder(source):
        return layouts.get_format(path) is not None
    if huggingface.is_saved_dataset(path):
        return True
    if not (layouts.list_split_files(path) or version2.list_split_files(path)):
        return False
    directories = split_folders(path, split_named_in_version_2)[0].values()
    return not any(len(list_classes(directory)) > 1 for directory in directories)


def is_folder(source: str) -> bool:
    return Path(source).is_dir() and source not in DEMOS


def read_arrays(source: str) -> dict[str, np.ndarray]:
    if source in DEMOS:
        return arrays.read_demo(few_labels=source != "demo")
    if not Path(source).exists():
        raise KdjaxError(
            f"the data source {source} does not exist; name a .npz file, a table, a "
            "directory, hf:ORG/NAME, tfds:NAME or demo"
        )
    return arrays.read_npz(Path(source))


def _from_tfds(
    config: DataConfig, kind: type[Task], naming: Naming, pixels: Pixels | None = None
) -> Contents:
    from kdjax.data.images import tfds  # slow to import

    return tfds.from_tfds(config.source.removeprefix("tfds:"), config, kind, naming, pixels)
