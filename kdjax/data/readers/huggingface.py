"""Hugging Face datasets: on the Hub, saved with `save_to_disk`, or passed from Python."""

import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from unittest import mock

from kdjax.data.readers.layouts import select_split_names
from kdjax.data.readers.shards import RecordSource, Shard
from kdjax.errors import KdjaxError, first_line, needs_extra

HUB_PREFIX = "hf:"
_HUB_SOURCE = re.compile(
    r"hf:(?P<repository>\w[\w.-]*/\w[\w.-]*)(/(?P<subset>[^/@]+))?(@(?P<revision>.+))?"
)


def is_dataset(value: object) -> bool:
    """Whether it is one of the dataset classes of `datasets`, which this does not import."""
    datasets = sys.modules.get("datasets")
    class_names = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
    return any(isinstance(value, getattr(datasets, name, ())) for name in class_names)


def is_saved_dataset(directory: Path) -> bool:
    """Whether `save_to_disk` wrote the directory."""
    if (directory / "dataset_dict.json").is_file():
        return True
    return (directory / "state.json").is_file() and (directory / "dataset_info.json").is_file()


def load_saved_dataset(directory: Path) -> RecordSource:
    with needs_extra("datasets", f"reading {directory}"):
        import datasets

    try:
        dataset = datasets.load_from_disk(str(directory))
    except Exception as error:  # damaged files raise errors of many types
        raise KdjaxError(
            f"cannot read the dataset in {directory} ({first_line(error)}); save it again with "
            "save_to_disk"
        ) from error
    return wrap_dataset(dataset.with_format(None), str(directory), directory)


def load_hub_dataset(source: str) -> RecordSource:
    """Downloads `hf:ORG/NAME[/SUBSET][@REVISION]`, unless it is cached. No script is run."""
    match = _HUB_SOURCE.fullmatch(source)
    if match is None:
        raise KdjaxError(
            f"the data source {source} is malformed; write hf:ORG/NAME, followed by /SUBSET and "
            "@REVISION if needed"
        )
    with needs_extra("datasets", f"reading {source}"):
        import datasets

    # Otherwise it contacts a download counter and the dataset viewer, whatever HF_ENDPOINT is.
    only_the_hub = mock.patch.multiple(
        datasets.config, HF_UPDATE_DOWNLOAD_COUNTS=False, USE_PARQUET_EXPORT=False
    )
    try:
        with only_the_hub:
            # The prefix keeps a local directory named ORG/NAME from being read instead.
            dataset = datasets.load_dataset(
                f"hf://datasets/{match['repository']}", match["subset"], revision=match["revision"]
            )
    except Exception as error:  # the loaders of the file formats raise errors of many types
        raise _make_hub_error(source, error) from error
    return wrap_dataset(dataset, source)


def wrap_dataset(dataset: Any, origin: str, directory: Path = Path()) -> RecordSource:
    """Returns the shards of a Dataset or a DatasetDict, which messages call `origin`."""
    if not isinstance(dataset, Mapping):
        return RecordSource((_create_shard(dataset, origin, "train", directory),))
    names_by_split = select_split_names(map(str, dataset))
    splits = {name: split for split, names in names_by_split.items() for name in names}
    if not splits and len(dataset) != 1:
        raise KdjaxError(
            f"{origin} has the splits {list(dataset)}; name them train, validation and test"
        )
    shards = []
    skipped = []
    for name, split_dataset in dataset.items():
        split = splits.get(str(name)) if splits else "train"
        if split is None:
            skipped.append(f"the split {name}")
            continue
        shard = _create_shard(split_dataset, f"{origin} ({name})", split, directory)
        if len(split_dataset):
            shards.append(shard)
    if not shards:
        raise KdjaxError(f"{origin} has no rows; add some")
    return RecordSource(tuple(shards), has_named_splits=len(dataset) > 1, skipped=tuple(skipped))


def _create_shard(dataset: Any, origin: str, split: str, directory: Path) -> Shard:
    from kdjax.data.readers.arrow import DatasetShard  # slow to import

    if not hasattr(dataset, "num_rows"):
        raise KdjaxError(
            f"{origin} is a {type(dataset).__name__}, which has no length; load it with "
            "streaming=False, or pass Dataset.from_list(list(dataset.take(COUNT)))"
        )
    if dataset.format["type"] == "custom":
        raise KdjaxError(
            f"{origin} has a transform, which would be ignored; apply it with Dataset.map, or "
            "remove it with with_format(None)"
        )
    return DatasetShard(origin=origin, split=split, directory=directory, dataset=dataset)


def _make_hub_error(source: str, error: Exception) -> KdjaxError:
    message = str(error)
    subsets = re.search(r"(?:available configs|Available): (\[.*?\])", message)
    if subsets:
        return KdjaxError(
            f"{source} does not name one of its subsets, {subsets[1][:300]}; write "
            "hf:ORG/NAME/SUBSET"
        )
    if "scripts are no longer supported" in message:
        remedy = "kdjax runs no dataset script, so name a copy that has data files"
    elif "gated" in message:
        remedy = "accept its terms on the Hub, and run `hf auth login`"
    else:
        remedy = "check its name and the network, and for a private one run `hf auth login`"
    return KdjaxError(f"cannot load {source} ({first_line(error)}); {remedy}")
