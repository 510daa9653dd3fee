"""A plain file of logits as a teacher."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kdjax import storage
from kdjax.data.arrays import read_npz
from kdjax.data.dataset import Dataset
from kdjax.data.loader import Loader
from kdjax.errors import KdjaxError, first_line
from kdjax.tasks import Task
from kdjax.teachers.targets import Layout, Pause, StoredTargets, TargetSource
from kdjax.teachers.teacher import Teacher


class LogitsFile(Teacher):
    """One row for each example of the source, in its order and before any are held out."""

    def __init__(self, path: Path, data: Dataset, names: Sequence[str] | None) -> None:
        self.name, self.feature_shapes = path.name, {}
        self.outputs = len(data.task.names)
        saved, order = _read(path), data.task.order_of(names)
        self._tables = {}  # by the source that they belong to
        for part, split in (("test", data.test), ("train", data.train)):
            if part in saved:
                shape = (len(split.source), self.outputs)
                logits = _checked(saved[part], data.task, shape, f"{path} ({part})")
                self._tables[split.source.fingerprint] = logits[:, order] if order else logits
        self.fingerprint = storage.fingerprint(*self._tables.values())

    def targets(
        self, loader: Loader, features: tuple[str, ...], views: int, uses: int
    ) -> TargetSource:
        table = self._tables[loader.split.source.fingerprint][loader.split.rows]
        return StoredTargets(lambda *_: table, Layout(self.outputs, {}), loader.devices)

    def logits(self, loader: Loader, pause: Pause) -> np.ndarray | None:
        table = self._tables.get(loader.split.source.fingerprint)
        return None if table is None else table[loader.split.rows]


def _read(path: Path) -> dict[str, np.ndarray]:
    try:
        is_archive = path.suffix.lower() == ".npz"
        saved = read_npz(path) if is_archive else {"train": np.load(path, mmap_mode="r")}
    except (OSError, ValueError, EOFError) as error:
        raise KdjaxError(
            f"cannot read the logits {path} ({first_line(error)}); write them with numpy.save"
        ) from error
    if "train" not in saved:
        raise KdjaxError(f"{path} has no array `train`; save the logits under that name")
    return saved


def _checked(scores: np.ndarray, task: Task, shape: tuple[int, int], origin: str) -> np.ndarray:
    usable = scores.dtype.kind == "f" and scores.ndim and scores.size
    logits = (
        task.outputs_from(np.asarray(scores, np.float32), task.ending_of(scores))
        if usable
        else scores
    )
    if not usable or logits.shape != shape:
        raise KdjaxError(
            f"{origin} is {scores.dtype}{scores.shape}; it needs floats of shape {shape}, "
            "a row for each example"
        )
    if not (good := (logits < np.inf).all(1)).all():
        raise KdjaxError(f"{origin} has NaN or infinity in row {np.argmin(good)}; compute it again")
    return logits
