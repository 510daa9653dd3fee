"""Folders of images: train/CLASS/*, with val/, test/ and unlabelled/ if there are any."""

import dataclasses
from pathlib import Path

import numpy as np

from kdjax.config.schema import DataConfig
from kdjax.data.dataset import Contents, Split
from kdjax.data.images import files, layout
from kdjax.data.images.collections import Collection, read_collections
from kdjax.data.images.layout import Listing, Naming
from kdjax.data.modality import Modality
from kdjax.data.tables.labels import NoLabels
from kdjax.errors import KdjaxError, abridge
from kdjax.tasks import Task


def from_folder(root: Path, config: DataConfig, kind: type[Task], naming: Naming) -> Contents:
    folders, others = layout.split_folders(root, naming)
    passed_over = [f"the folder {other.name}, which is not named as a split" for other in others]
    unlabelled = files.find_images(folders.pop("unlabelled")) if "unlabelled" in folders else []
    if "train" not in folders:
        raise KdjaxError(f"{root} has {abridge(folders)} but no train folder; add train/CLASS/")
    if folders["train"] == root and not config.classes:
        layout.check_not_nested(root)
    if unlabelled and folders["train"] == root and not layout.list_classes(root):
        return _read_unlabelled(root, unlabelled, config, kind)
    listings = {"train": _classes_in(folders["train"])}
    for part in [part for part in folders if part != "train"]:
        if _has_labels(listing := layout.list_classes(folders[part]), listings["train"]):
            listings[part] = listing
        else:
            passed_over.append(f"the folder {folders[part].name}, which has no class folders")
    task = kind.of_groups(
        [name for listing in listings.values() for name in listing], config.classes
    )

    labelled = {part: _label_files(listing, task.names) for part, listing in listings.items()}
    labelled["train"] |= dict.fromkeys(unlabelled, task.blank(1)[0])
    parts = {part: _collection(folders[part], found) for part, found in labelled.items()}
    pixels, splits = read_collections(parts, config, task)
    return Contents(pixels, task, splits, tuple(passed_over))


def read_split(
    root: Path, config: DataConfig, modality: Modality, task: Task, parts: tuple[str, ...]
) -> Split:
    """The images of the first of these splits that has classes."""
    pixels, names = files.as_pixels(modality), task.of_groups(task.names, task.names).names
    folders, _ = layout.split_folders(root)
    offered = [folders[part] for part in parts if part in folders]
    with_labels = (one for one in offered if _has_labels(layout.list_classes(one), names))
    if root in offered and "unlabelled" in folders and not layout.list_classes(root):
        raise KdjaxError(f"{root} has only unlabelled images; add some as test/CLASS/image.jpg")
    folder = next(with_labels, offered[0])
    found = _collection(folder, _label_files(_classes_in(folder), names))
    split = read_collections({"": found}, config, task, pixels)[1][""]
    return dataclasses.replace(split, is_held_out=folder != folders.get("train"))


def _read_unlabelled(
    root: Path, paths: list[Path], config: DataConfig, kind: type[Task]
) -> Contents:
    if not config.classes:
        raise NoLabels(
            f"{root} has only unlabelled images; add labelled ones as train/CLASS/image.jpg, or "
            "give a teacher that is trained for this job"
        )
    task = kind.of_groups((), config.classes)
    collection = Collection(paths, task.blank(len(paths)), "unlabelled/")
    pixels, splits = read_collections({"train": collection}, config, task)
    return Contents(pixels, task, splits)


def _classes_in(folder: Path) -> Listing:
    if not (listing := layout.list_classes(folder)):
        raise KdjaxError(
            f"{folder} has no images in class folders; arrange them as train/CLASS/image.jpg, "
            "and put images without a class in unlabelled/"
        )
    return listing


def _has_labels(listing: Listing, classes: Listing | tuple[str, ...]) -> bool:
    """Competitions give their test images loose, or in one folder such as `unknown`."""
    return len(listing) > 1 or any(name in classes for name in listing)


def _label_files(listing: Listing, names: tuple[str, ...]) -> dict[Path, int]:
    index = {name: position for position, name in enumerate(names)}
    for name in listing.keys() - index.keys():
        raise KdjaxError(
            f"{listing[name][0].parent} is none of the classes ({abridge(names)}); rename it"
        )
    return {path: index[name] for name in sorted(listing) for path in listing[name]}


def _collection(folder: Path, labelled: dict[Path, int]) -> Collection:
    return Collection(
        list(labelled), np.array(list(labelled.values()), np.int32), f"{folder.name}/"
    )
