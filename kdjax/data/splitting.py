"""Holds examples out by their contents, so that no other example can change their split."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from kdjax import storage
from kdjax.config.schema import RUN_FORMAT_VERSION, DataConfig
from kdjax.data.dataset import Dataset, Split
from kdjax.data.views import uniform
from kdjax.errors import KdjaxError

TEST_FRACTION = 0.1  # held out of a source that has no test split
MAX_UNLABELLED_TEST_SIZE = 5000
HELD_OUT = "held out"  # the `origin` of a split that the source did not have


@dataclasses.dataclass(frozen=True)
class Splitter:
    """Applies `data.validation`, `data.labelled` and `data.limit` to a source's splits.

    The `purpose` strings seed the draws, so stored runs depend on them.
    """

    config: DataConfig

    def split(self, splits: Mapping[str, Split]) -> tuple[dict[str, Split], int]:
        """Returns the splits by name, and how many copies of held-out examples were removed."""
        config = self.config
        if "train" not in splits:
            raise KdjaxError(f"data.source={config.source} has no train split; add one")
        train, validation, test = splits["train"], splits.get("validation"), splits.get("test")
        if test is None:
            test, validation = validation, None
        if test is None and train.labelled.any():
            train, test = self.hold_out(train, TEST_FRACTION, "testing")
        elif test is None:
            train, test = self.hold_out_unlabelled(train)

        if config.labelled:
            # Before validation, which a user with so few labels would take from among them.
            train = self.keep_labels(train, config.labelled, _present(test, validation))
        if config.validation and validation is None:
            train, validation = self.hold_out(train, config.validation, "validation")
        train, copy_count = self._remove_copies(train, _present(test, validation))
        if validation is not None and not has_repeated_observations(train):
            # Settings chosen on copies of test examples would be chosen on the test set.
            validation, validation_copy_count = self._remove_copies(validation, [test])
            copy_count += validation_copy_count
        if config.limit:
            train = self.keep_examples(train, config.limit)
        named = {"train": train, "validation": validation, "test": test}
        named_splits = {name: split for name, split in named.items() if split is not None}
        return named_splits, copy_count

    def hold_out(self, split: Split, amount: float, purpose: str) -> tuple[Split, Split]:
        """Holds out labelled examples. Copies of an example stay in one split.

        Args:
            split: the examples to take them from.
            amount: below 1, each example's probability of being held out. Otherwise a count,
                which is stratified by class.
            purpose: the name of the new split, which seeds the draw.

        Returns:
            The remaining examples, and the held-out ones.
        """
        draws = self._draw_uniform(split, purpose)
        rows = _find_distinct_labelled(split, draws)
        # The last of each class is never taken, so that every class keeps a training example.
        eligible = rows[np.append(np.diff(split.task.strata(split.labels[rows])) == 0, False)]
        if max(amount, 1) > len(eligible):
            raise KdjaxError(
                f"holding out {max(round(amount), 1):,} of {len(rows):,} different labelled "
                f"examples for {purpose} leaves none of some class to train on; hold out fewer or "
                "add examples"
            )
        if amount >= 1:
            chosen = _sample_stratified(split, rows, round(amount), eligible)
        else:
            chosen = eligible[draws[eligible] <= max(amount, draws[eligible].min())]
        is_held_out = np.isin(draws, draws[chosen])
        held_out = dataclasses.replace(split.subset(is_held_out & split.labelled), origin=HELD_OUT)
        return split.subset(~is_held_out), held_out

    def hold_out_unlabelled(self, split: Split) -> tuple[Split, Split]:
        """Returns the remaining examples and a test split, for data with no labels."""
        draws = self._draw_uniform(split, "testing")
        fraction = min(TEST_FRACTION, MAX_UNLABELLED_TEST_SIZE / len(split))
        is_held_out = draws <= max(fraction, draws.min())
        if is_held_out.all():
            raise KdjaxError(f"{split.origin} has too few examples to hold any out; add more")
        held_out = dataclasses.replace(split.subset(is_held_out), origin=HELD_OUT)
        return split.subset(~is_held_out), held_out

    def keep_labels(self, split: Split, count: int, held_out: Sequence[Split]) -> Split:
        """Removes all but `count` labels, stratified by class. No copy of `held_out` keeps one."""
        rows = _find_distinct_labelled(split, self._draw_uniform(split, "labels"))
        rows = rows[~self.find_copies(split, held_out)[rows]]
        class_count = len(np.unique(split.task.strata(split.labels[rows])))
        if not class_count <= count <= len(rows):
            bound = f"at most {len(rows):,}" if count > len(rows) else f"{class_count:,} or more"
            raise KdjaxError(f"data.labelled is {count:,}; with these examples, make it {bound}")
        labels = split.task.blank(len(split))
        chosen = _sample_stratified(split, rows, count, rows)
        labels[chosen] = split.labels[chosen]
        return dataclasses.replace(split, labels=labels)

    def keep_examples(self, split: Split, count: int) -> Split:
        """Samples `count` examples. Up to half are labelled ones, stratified by class."""
        order = np.argsort(self._draw_uniform(split, "limit"), kind="stable")
        labelled, unlabelled = order[split.labelled[order]], order[~split.labelled[order]]
        strata = split.task.strata(split.labels[labelled])
        labelled = labelled[np.argsort(strata, kind="stable")]
        class_count = len(np.unique(strata))
        if count < class_count:
            raise KdjaxError(
                f"data.limit is {count:,}; with these examples, make it {class_count:,} or more"
            )
        labelled_count = max(count // 2, count - len(unlabelled), class_count)
        chosen = _sample_stratified(split, labelled, labelled_count, labelled)
        return split.subset(np.sort(np.concatenate([chosen, unlabelled[: count - len(chosen)]])))

    def compute_keys(self, split: Split) -> np.ndarray:
        """Returns a uint64 for each example, which only its copies share."""
        keys = split.identities.view(np.uint64)
        if has_repeated_observations(split):
            return keys + _count_earlier_occurrences(keys).astype(np.uint64)
        return keys

    def find_copies(self, split: Split, held_out: Sequence[Split]) -> np.ndarray:
        """Returns a mask of the examples of `split` that are also in one of `held_out`."""
        identities = np.concatenate([other.identities for other in held_out])
        is_copy = np.isin(split.identities, identities)
        if is_copy.any() and has_repeated_observations(split):
            return np.zeros(len(split), bool)
        return is_copy

    def _remove_copies(self, split: Split, held_out: Sequence[Split]) -> tuple[Split, int]:
        """The held-out splits stay whole, so that their scores compare with published ones."""
        is_copy = self.find_copies(split, held_out)
        if is_copy[split.labelled].all() if split.labelled.any() else is_copy.all():
            origins = " or ".join(dict.fromkeys(other.origin for other in held_out))
            raise KdjaxError(
                f"every example of {split.origin} is held out too ({origins}); give each split "
                "its own examples, or give only a training split"
            )
        return split.subset(~is_copy), int(is_copy.sum())

    def _draw_uniform(self, split: Split, purpose: str) -> np.ndarray:
        """Returns a draw from [0, 1) for each example, which its copies share."""
        salt = np.uint64(int(storage.fingerprint(self.config.seed, purpose)[:16], 16))
        return uniform(self.compute_keys(split) ^ salt)


def identify_examples(data: Dataset, *splits: Split | None) -> np.ndarray:
    """Returns the sorted identities by which these examples can be recognised in another source.

    It is empty where they cannot be: equal rows may be separate observations, and earlier versions
    identified texts and table rows in other ways.
    """
    is_outdated = data.run_version < RUN_FORMAT_VERSION and not data.modality.is_image
    if is_outdated or has_repeated_observations(data.train.as_given):
        return np.zeros(0, np.int64)
    return np.unique(np.concatenate([split.as_given.identities for split in _present(*splits)]))


def has_repeated_observations(split: Split) -> bool:
    """Whether equal rows are separate observations, and not copies.

    That holds in a table whose columns allow so few combinations that most rows recur by chance.
    It is judged on the split's whole source, so that all of its subsets agree.
    """
    examples, identities = split.source.examples, split.source.identities
    if not isinstance(examples, np.ndarray) or examples.ndim != 2 or examples.dtype == object:
        return False
    _, first_indices, counts = np.unique(identities, return_index=True, return_counts=True)
    if len(counts) >= len(identities) / 2:
        return False
    entropy = 0.0
    for column in examples[first_indices].T:
        value_indices = np.unique(column, return_inverse=True)[1]
        frequencies = np.bincount(value_indices, counts) / len(identities)
        entropy -= (frequencies * np.log(frequencies)).sum()
    # exp(entropy) counts the likely combinations; the factor allows for correlated columns.
    return bool(entropy < np.log(10 * len(identities)))


def _present(*splits: Split | None) -> list[Split]:
    return [split for split in splits if split is not None]


def _count_earlier_occurrences(keys: np.ndarray) -> np.ndarray:
    order = np.argsort(keys, kind="stable")
    counts = np.empty(len(keys), np.int64)
    counts[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return counts


def _find_distinct_labelled(split: Split, draws: np.ndarray) -> np.ndarray:
    """Returns the indices of the labelled examples without their copies, by class and draw."""
    rows = np.flatnonzero(split.labelled)
    rows = rows[np.unique(draws[rows], return_index=True)[1]]
    return rows[np.argsort(split.task.strata(split.labels[rows]), kind="stable")]


def _sample_stratified(
    split: Split, rows: np.ndarray, count: int, eligible: np.ndarray
) -> np.ndarray:
    """Takes the first `rows` of each class in proportion. Each class gets one before any two."""
    _, starts, sizes = np.unique(
        split.task.strata(split.labels[rows]), return_index=True, return_counts=True
    )
    quantiles = (np.arange(len(rows)) - starts.repeat(sizes)) / sizes.repeat(sizes)
    interleaved = rows[np.argsort(quantiles, kind="stable")]
    return interleaved[np.isin(interleaved, eligible)][:count]
