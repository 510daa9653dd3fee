"""Says what was read, so that a wrong reading is seen before it is trained on."""

import numpy as np

from kdjax.data.dataset import Dataset, Split
from kdjax.errors import abridge


def describe(data: Dataset) -> dict[str, str]:
    """A phrase for each split, the labels, the inputs, and anything that is not used."""
    phrases = {name: _split(split) for name, split in data.splits.items()}
    train_identities = data.train.as_given.identities
    for name, split in data.splits.items():
        copies = np.isin(split.as_given.identities, train_identities).sum()
        if name != "train" and copies:
            phrases[name] += f"; {copies:,} are copies of training examples, which flatters scores"
    phrases[data.task.noun] = data.task.describe(
        data.train.labels[data.train.labelled], data.test.labels
    )
    phrases["inputs"] = data.modality.describe(data.sample)
    phrases["inputs"] += "; if they are flattened images, set data.shape" * data.may_be_flattened
    return phrases | ({"not used": abridge(data.passed_over)} if data.passed_over else {})


def _split(split: Split) -> str:
    origin = split.origin if split.origin == "held out" else f"from {split.origin}"
    if split.packed_from is not None:
        document_count, token_count = len(split.packed_from), split.labels.sum()
        return f"{document_count:,} documents with {token_count:,} target tokens, {origin}"
    labelled = split.labelled.sum()
    rest = f" labelled and {len(split) - labelled:,} unlabelled" * int(labelled < len(split))
    return f"{labelled:,}{rest} examples, {origin}"
