"""What a run or a model that 0.2.0 stored needs: its splits, and its training examples."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kdjax import storage
from kdjax.data.dataset import Split, identify
from kdjax.data.splitting import Splitter
from kdjax.formats import model_folder, training_record


class Version2Splitter(Splitter):
    """Keeps labelled copies of held-out examples, and tells frequent ones apart by position."""

    def compute_keys(self, split: Split) -> np.ndarray:
        keys = split.identities.view(np.uint64)
        return keys + split.rows.astype(np.uint64) if _has_few_distinct_rows(split) else keys

    def find_copies(self, split: Split, held_out: Sequence[Split]) -> np.ndarray:
        if _has_few_distinct_rows(split):
            return np.zeros(len(split), bool)
        identities = np.concatenate([other.identities for other in held_out])
        return ~split.labelled & np.isin(split.identities, identities)


def find_training_rows(model_directory: Path, split: Split) -> tuple[np.ndarray, bool]:
    """Looks texts or table rows up in the record that a version 2 model holds.

    That hashes each row with the next seven, so it misses the rows of a filtered or shuffled file.

    Returns:
        A mask of the rows that are in the record, and whether all of the record was found.
    """
    if not (model_directory / model_folder.VERSION_2_RECORD).exists():
        return np.zeros(len(split), bool), False
    path = storage.local_copy(model_directory) / model_folder.VERSION_2_RECORD
    record = training_record.read_identities(path)
    cycle = np.resize(split.source.identities, len(split.source) + 7)
    hashes = [identify(cycle[row : row + 8]) for row in split.rows]
    return np.isin(hashes, record), bool(np.isin(record, hashes).all())


def _has_few_distinct_rows(split: Split) -> bool:
    return np.ndim(split.sample(1)) == 2 and len(np.unique(split.identities)) < len(split) / 10
