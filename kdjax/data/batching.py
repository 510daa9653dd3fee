"""Which examples make up each batch of an epoch."""

import numpy as np

from kdjax.data.views import ORDER

PADDING = -1


def epoch_batches(
    seed: int, epoch: int, labelled: np.ndarray, examples: int, batch_size: int
) -> np.ndarray:
    """Positions in a split, as (steps, batch size), with `PADDING` at the end of a short batch.

    The batches are equal to within one example, as a nearly empty one would take a full step on
    noise and set batch norm's statistics. Labels are spread evenly over them, and repeated if
    they are so scarce that the hard term would be a mean over a row or two.

    Args:
        seed: with the epoch, it gives the order.
        epoch: counted from 0.
        labelled: for each example of the split, whether it has a label.
        examples: how many an epoch holds; with fewer than the split has, it is a random sample.
        batch_size: the most in one batch.
    """
    steps, labels = steps_per_epoch(examples, batch_size), int(labelled.sum())
    ends = np.arange(steps + 1) * examples // steps
    sizes = np.diff(ends)
    fewest = np.minimum(sizes // 2, min(labels, max(8, batch_size // 8)))
    with_labels = np.maximum(np.diff(ends * labels // len(labelled)), fewest)

    columns = np.arange(batch_size)
    for_labelled = columns < with_labels[:, None]
    for_unlabelled = (columns < sizes[:, None]) & ~for_labelled
    random = np.random.default_rng([ORDER, seed, epoch])
    batches = np.full((steps, batch_size), PADDING, np.int32)
    for places, group in ((for_labelled, labelled), (for_unlabelled, ~labelled)):
        if count := int(places.sum()):
            rows = np.flatnonzero(group)
            passes = [random.permutation(rows) for _ in range(-(-count // len(rows)))]
            batches[places] = np.concatenate(passes)[:count]
    return batches


def steps_per_epoch(examples: int, batch_size: int) -> int:
    return -(-examples // batch_size)
