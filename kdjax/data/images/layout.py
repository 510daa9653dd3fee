"""Which folders of an image set are its splits, and which are its classes."""

import re
import unicodedata
from collections.abc import Callable
from pathlib import Path

from kdjax.data.images import files
from kdjax.errors import KdjaxError, abridge

_SPLIT_WORDS = {
    "train": {"train", "training", "trainset"},
    "validation": {"val", "valid", "validation", "dev", "valset"},
    "test": {"test", "testing", "testset"},
    "unlabelled": {"unlabelled", "unlabeled"},
}
# These name a split only where no word above does, so `train_eval` is a training split.
_FALLBACK_WORDS = {"eval": "validation", "evaluation": "validation", "unsupervised": "unlabelled"}

Listing = dict[str, list[Path]]
"""The images of each class."""
Naming = Callable[[str], str | None]
"""The split that a name stands for, if any."""


def split_named(name: str) -> str | None:
    """The split that a name such as `Train`, `seg_train` or `val2017` stands for."""
    words = _find_words(name)
    if any(words & known for known in _SPLIT_WORDS.values()):
        return split_named_in_version_2(name)
    return next((split for word, split in _FALLBACK_WORDS.items() if word in words), None)


def split_named_in_version_2(name: str) -> str | None:
    """`split_named` without the fallback words, which 0.2.0 did not know."""
    words = _find_words(name)
    splits = [split for split, known in _SPLIT_WORDS.items() if words & known]
    if "unlabelled" in splits:
        return "unlabelled"
    return splits[0] if len(splits) == 1 else None


def is_split_word(name: str) -> bool:
    """Whether the name is only a split's word, such as `Test`."""
    return any(name.lower() in words for words in _SPLIT_WORDS.values())


def _find_words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}


def split_folders(root: Path, naming: Naming = split_named) -> tuple[dict[str, Path], list[Path]]:
    """Where each split lies, and the folders that are none.

    A root that holds the classes themselves is the training split.
    """
    children = _subfolders(root)
    named = {
        part: [child for child in children if naming(child.name) == part] for part in _SPLIT_WORDS
    }
    labelled = [folder for part in named if part != "unlabelled" for folder in named[part]]
    # `bullet_train` and `test_tube` are classes: they hold no folders of classes themselves.
    if not any(map(_subfolders, labelled)) and sum(map(_is_plain, labelled)) < 2:
        named = {"train": [root], "unlabelled": [*filter(_is_plain, named["unlabelled"])]}
        children = named["unlabelled"]
    folders = {part: _the_one(found, part) for part, found in named.items() if found}
    return folders, [child for child in children if child not in folders.values()]


def list_classes(folder: Path) -> Listing:
    """Empty if it has no class folders."""
    children = _subfolders(folder)
    if [child.name for child in children] == [folder.name] and _subfolders(children[0]):
        return list_classes(children[0])  # an archive that was unpacked into a folder of its name
    listing: Listing = {}
    for child in children:
        if child.name.lower() not in _SPLIT_WORDS["unlabelled"] and (
            found := files.find_images(child)
        ):
            # macOS spells accented names differently from other systems.
            listing.setdefault(unicodedata.normalize("NFC", child.name), []).extend(found)
    return listing


def check_not_nested(root: Path) -> None:
    """Refuses to take folders for classes when each has the same folders inside."""
    inner = {
        child.name: {folder.name for folder in _subfolders(child)}
        for child in _subfolders(root)
        if not _is_plain(child)
    }
    if len(inner) > 1 and len(shared := set.intersection(*inner.values())) > 1:
        raise KdjaxError(
            f"in {root}, {abridge(inner)} each hold {abridge(sorted(shared))}, so either could be "
            "the classes; arrange them as train/CLASS and test/CLASS, or list the outer folders in "
            "data.classes"
        )


def _subfolders(folder: Path) -> list[Path]:
    return sorted(one for one in folder.iterdir() if files.is_visible(one.name) and one.is_dir())


def _is_plain(folder: Path) -> bool:
    return is_split_word(folder.name)


def _the_one(folders: list[Path], part: str) -> Path:
    if len(found := [*filter(_is_plain, folders)] or folders) > 1:
        names = abridge(folder.name for folder in found)
        raise KdjaxError(f"in {found[0].parent}, {names} could each be the {part} split; keep one")
    return found[0]
