"""Which files of a directory, or splits of a dataset, make up each split."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from kdjax.data.images.files import is_visible
from kdjax.data.images.layout import is_split_word, split_named
from kdjax.data.readers.text_files import is_compressed
from kdjax.errors import KdjaxError, abridge

SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".txt")
_HUB_SHARD = re.compile(r"-\d+-of-\d+(-[0-9a-f]+)?$")
_SHARD_NUMBER = re.compile(r"[-_. ]*(part|shard|chunk)?[-_. ]*\d+([-_]of[-_]\d+)?$", re.IGNORECASE)
# What training scripts write beside their data.
_OUTPUT_NAME = re.compile(
    r"[-_. ](predictions?|preds|results|submission|metrics|logs?|args|state)$", re.IGNORECASE
)


def get_format(path: Path) -> str | None:
    """Returns the suffix that gives a data file's format, ignoring `.gz`; None for other files."""
    if is_compressed(path):
        suffix = Path(path.stem).suffix.lower()
        return suffix if suffix in SUFFIXES and suffix != ".parquet" else None
    return path.suffix.lower() if path.suffix.lower() in SUFFIXES else None


def list_data_files(directory: Path) -> list[Path]:
    paths = (path for path in directory.iterdir() if get_format(path) and is_visible(path.name))
    return sorted(path for path in paths if not path.is_dir())


def list_split_files(directory: Path) -> dict[Path, str]:
    """Returns each data file that is named for a split, with the name that says so.

    They are `train.csv` or `train/*.csv`, or else in a subdirectory, as `data/train-*.parquet`.
    """
    names = _list_named_files(directory)
    if names:
        return names
    for subdirectory in _list_subdirectories(directory):
        if split_named(subdirectory.name):
            names |= dict.fromkeys(list_data_files(subdirectory), subdirectory.name)
        else:
            names |= _list_named_files(subdirectory)
    return names


def select_split_files(directory: Path) -> tuple[dict[Path, str], list[str]]:
    """Returns the split of each file to read, and a note on each data file that is left out."""
    names = list_split_files(directory)
    if not names:
        raise KdjaxError(
            f"{directory} has no data files that are named by split; add train.jsonl or the like, "
            "or name a file"
        )
    subsets = {path.parent for path in names if not split_named(path.parent.name)}
    if len(subsets) > 1:
        raise KdjaxError(
            f"{directory} has the subsets {abridge(sorted(path.name for path in subsets))}; name "
            "one of those directories"
        )
    splits = {}
    for split, split_names in select_split_names(names.values()).items():
        paths = _select_one_format([path for path in names if names[path] in split_names], split)
        is_sharded = all(_HUB_SHARD.search(_get_stem(path)) for path in paths)
        unrelated_names = {names[path] for path in paths if not is_split_word(names[path])}
        if split in ("validation", "test") and len(unrelated_names) > 1 and not is_sharded:
            raise _make_ambiguity_error(paths, split)
        splits |= dict.fromkeys(paths, split)
    unused = [path for path in sorted({*list_data_files(directory), *names}) if path not in splits]
    notes = [f"the file {path.relative_to(directory)}" for path in unused]
    return dict(sorted(splits.items())), notes


def select_split_names(names: Iterable[str]) -> Mapping[str, list[str]]:
    """Returns the names that make up each split. `test` excludes `test_extra` and the like."""
    by_split: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        split = split_named(name)
        if split:
            by_split.setdefault(split, []).append(name)
    for split, candidates in by_split.items():
        exact_names = [name for name in candidates if is_split_word(name)]
        shortest = min(candidates, key=len)
        if exact_names:
            by_split[split] = exact_names
        elif all(name.startswith(shortest) for name in candidates):
            by_split[split] = [shortest]
    return by_split


def _list_named_files(directory: Path) -> dict[Path, str]:
    names = {}
    for path in list_data_files(directory):
        name = _SHARD_NUMBER.sub("", _HUB_SHARD.sub("", _get_stem(path)))
        if split_named(name) and not _OUTPUT_NAME.search(name):
            names[path] = name
    return names


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if is_visible(path.name) and path.is_dir())


def _get_stem(path: Path) -> str:
    return Path(path.stem).stem if is_compressed(path) else path.stem


def _select_one_format(paths: list[Path], split: str) -> list[Path]:
    """Leaves out an archive that lies beside its contents, and JSON beside another format."""
    paths = [path for path in paths if not (is_compressed(path) and path.with_suffix("").exists())]
    paths = [path for path in paths if get_format(path) != ".json"] or paths
    if len({get_format(path) for path in paths}) > 1:
        raise _make_ambiguity_error(paths, split)
    return paths


def _make_ambiguity_error(paths: list[Path], split: str) -> KdjaxError:
    return KdjaxError(
        f"in {paths[0].parent}, {abridge(path.name for path in paths)} could each be the {split} "
        f"split; keep one, or name shards of one format {split}-1, {split}-2 and so on"
    )
