"""Data sets held in arrays: .npz files and the demo digits."""

import functools
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kdjax.config.schema import DataConfig
from kdjax.data.dataset import Contents, Source, Split
from kdjax.data.images.pixels import may_be_flattened
from kdjax.data.modalities import infer_modality
from kdjax.data.modality import Modality
from kdjax.data.numbers import Numbers
from kdjax.data.readers.json_files import replace_surrogates
from kdjax.errors import KdjaxError, abridge, first_line
from kdjax.tasks import Task, class_labels

MAX_BYTES = 32 * 2**30
MAX_EXPANSION = 200  # of archives that unpack to over 1 GB; real data shrinks 5 or 10 times
_NAMES = {"x_unlabelled", "class_names"}
_NAMES |= {f"{axis}_{part}" for axis in "xy" for part in ("train", "val", "test")}


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """The arrays in a .npz file. Nothing in it is unpickled."""
    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist())
        if size > min(MAX_BYTES, max(2**30, MAX_EXPANSION * path.stat().st_size)):
            raise OverflowError(
                f"it unpacks to {size / 2**30:.1f} GB, over the limit of {MAX_BYTES >> 30} GB or "
                f"{MAX_EXPANSION} times its size"
            )
        with np.load(path, allow_pickle=False) as arrays:
            return {name: np.asarray(array) for name, array in arrays.items()}
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OverflowError, MemoryError) as e:
        raise KdjaxError(
            f"cannot read {path} ({first_line(e)}); save it with numpy.savez, from arrays of "
            "numbers or of type str"
        ) from e


def read_demo(few_labels: bool = False) -> dict[str, np.ndarray]:
    """The package's 5,000 MNIST digits: 4,000 to train on and 1,000 to test on."""
    saved = read_npz(Path(__file__).parent / "demo" / "digits.npz")
    images, digits = saved["images"], saved["digits"]
    test = np.arange(len(digits)) % 5 == 4
    labelled = np.arange(len(digits)) % 25 == 0 if few_labels else ~test  # 20 of each digit
    return {
        "x_train": images[labelled],
        "y_train": digits[labelled],
        "x_test": images[test],
        "y_test": digits[test],
    } | ({"x_unlabelled": images[~test & ~labelled]} if few_labels else {})


def convert_to_array(name: str, value: Any) -> np.ndarray:
    """Returns a value that was passed from Python, such as `x_train`, as an array."""
    try:
        if _holds_strings(value):
            cells = np.asarray(value, object)
            if name[0] in "xX":
                return np.vectorize(_replace_cell_surrogates, [object])(cells)
            length = max(len(cell) for cell in cells.flat if isinstance(cell, str))
            if length > class_labels.MAX_NAME_LENGTH:
                raise class_labels.make_length_error(name, length)
        array = np.asarray(value)
        # Data frames hold text, and columns of mixed types, as Python objects.
        return np.array(array.tolist()) if array.dtype == object else array
    except KdjaxError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise KdjaxError(
            f"{name} cannot be made a NumPy array ({first_line(error)}); convert it"
        ) from error


def _holds_strings(value: Any) -> bool:
    rows = value if isinstance(value, list | tuple) else np.atleast_1d(np.asarray(value))
    return any(isinstance(cell, str) for cell in np.asarray(rows[:1], object).flat)


def _replace_cell_surrogates(cell: Any) -> Any:
    return replace_surrogates(cell) if isinstance(cell, str) else cell


def from_arrays(arrays: Mapping[str, Any], config: DataConfig, kind: type[Task]) -> Contents:
    """Reads x_ and y_train, x_ and y_test, and if present x_ and y_val and x_unlabelled."""
    arrays = _standard(arrays)
    x, y = _as_saved(arrays, "train")
    modality, task = infer_modality(x, config), kind.of(y, config.classes or _saved_names(arrays))
    splits = {part: _read_split(arrays, part, modality, task) for part in ("train", "test")}
    if "x_val" in arrays or "y_val" in arrays:
        splits["validation"] = _read_split(arrays, "val", modality, task)
    unknown = tuple(f"the array {name}" for name in arrays if name not in _NAMES)
    doubtful = isinstance(modality, Numbers) and not (config.kind or config.shape)
    as_given = _undoing(modality, x[:100], splits["train"].read(np.arange(min(len(x), 100))))
    return Contents(modality, task, splits, unknown, doubtful and may_be_flattened(x), as_given)


def _undoing(
    modality: Modality, given: np.ndarray, read: np.ndarray
) -> Callable[[Any], np.ndarray]:
    """What turns `read` back into `given`. Only the channels can have moved."""
    if modality.is_tokenised:
        return modality.restore
    shape = given.shape[1:]

    def undo(examples: Any, channels_first: bool) -> np.ndarray:
        values = modality.restore(np.asarray(examples))
        return (np.moveaxis(values, -1, 1) if channels_first else values).reshape(-1, *shape)

    errors = [np.abs(undo(read, moved) - given).sum() for moved in (False, True)]
    return functools.partial(undo, channels_first=errors[1] < errors[0])


def read_split(
    arrays: Mapping[str, np.ndarray], modality: Modality, task: Task, part: str
) -> Split:
    return _read_split(_standard(arrays), part, modality, task)


def _read_split(
    arrays: Mapping[str, np.ndarray], part: str, modality: Modality, task: Task
) -> Split:
    x, y = _as_saved(arrays, part)
    labels, origin = task.encode(y, f"y_{part}", _saved_names(arrays)), f"x_{part}"
    x = modality.conform(x, origin, outliers=0.5)
    if part == "train" and "x_unlabelled" in arrays:
        extra = modality.conform(arrays["x_unlabelled"], "x_unlabelled", outliers=0.5)
        x, labels = np.concatenate([x, extra]), np.concatenate([labels, task.blank(len(extra))])
        origin += " and x_unlabelled"
    return Split.whole(Source.of(x), task, labels, origin)


def _saved_names(arrays: Mapping[str, np.ndarray]) -> list[str] | None:
    if "class_names" not in arrays:
        return None
    return class_labels.flatten(arrays["class_names"], "class_names").astype(str).tolist()


def _as_saved(arrays: Mapping[str, np.ndarray], part: str) -> tuple[np.ndarray, np.ndarray]:
    """One split's inputs and labels."""
    for name in (f"x_{part}", f"y_{part}"):
        if name not in arrays:
            raise KdjaxError(f"the data has no array {name}, only {abridge(arrays, 8)}; add it")
        if not arrays[name].ndim or not arrays[name].size:
            raise KdjaxError(f"{name} is empty; put examples in it")
    x, y = arrays[f"x_{part}"], arrays[f"y_{part}"]
    if len(x) != len(y):
        raise KdjaxError(f"x_{part} has {len(x)} rows and y_{part} has {len(y)}; make them match")
    return x, y


def _standard(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    def spelling(name: str) -> str:
        name = name.lower().replace("unlabeled", "unlabelled")
        return name.replace("_validation", "_val").replace("_valid", "_val")

    return {spelling(name): array for name, array in arrays.items()}
