"""The identities of a model's training examples, which stay in its run and never ship with it.

model.json names the record by a digest of the whole set, which says nothing of any one example.
"""

from pathlib import Path

import numpy as np

from kdjax import storage
from kdjax.errors import KdjaxError

DIRECTORY = "training_examples"


def compute_digest(identities: np.ndarray) -> str | None:
    """Returns the name of the record, or None if there is nothing to record."""
    return storage.fingerprint(identities) if len(identities) else None


def write(run_directory: Path, identities: np.ndarray) -> None:
    if digest := compute_digest(identities):
        storage.write_array(run_directory / DIRECTORY / f"{digest}.npy", identities)


def read(model_directory: Path, digest: str | None) -> np.ndarray:
    """Returns the record of a model that is still in its run's directory, and otherwise none."""
    if not storage.in_bucket(model_directory):
        model_directory = model_directory.resolve()
    path = model_directory.parent / DIRECTORY / f"{digest}.npy"
    if digest is None or not path.exists():
        return np.zeros(0, np.int64)
    identities = read_identities(storage.local_copy(path.parent) / path.name)
    if compute_digest(identities) != digest:
        raise KdjaxError(f"{path} is damaged; restore a copy, or remove it")
    return identities


def copy(source_run: Path, target_run: Path) -> None:
    for path in (source_run / DIRECTORY).glob("*.npy"):
        write(target_run, storage.read_array(path))


def read_identities(path: Path) -> np.ndarray:
    """Returns the int64 array in a local .npy file, or an empty one if there is no such file."""
    if not path.exists():
        return np.zeros(0, np.int64)
    try:
        return np.array(np.load(path, mmap_mode="r"), np.int64)
    except (ValueError, EOFError) as error:
        raise KdjaxError(f"{path} is damaged; restore a copy, or remove it") from error
