"""Every random choice about the data, made on the host from seed, epoch and example alone."""

from typing import Any, NamedTuple

import numpy as np

from kdjax.config.training import AugmentConfig

ORDER, _VIEWS = range(2)  # separate streams of one seed


class View(NamedTuple):
    """How each example is shown. A field is None where the augmentation is off.

    An example is made of one image, or of two when it is mixed with another.
    """

    rows: Any
    """(examples, images): which rows of the split."""
    shift: Any = None
    """(examples, images, 2): the corner of the crop in the padded image."""
    box: Any = None
    """(examples, images, 4): top, left, height and width of the box to zoom into."""
    flip: Any = None
    """(examples, images)"""
    blend: Any = None
    """(examples,): the second image's share outside the patch."""
    patch: Any = None
    """(examples, 4): top, left, bottom and right of what is pasted from the second image."""
    edits: Any = None
    """(examples, 3): a seed, and the shares of its words or cells to mask and to replace."""

    def of(self, indices: np.ndarray) -> "View":
        """The view of some examples only."""
        return View(*(None if field is None else field[indices] for field in self))

    def shares(self, shape: tuple[int, ...]) -> np.ndarray:
        """How much of each example comes from its second image."""
        if self.patch is None:
            return self.blend
        area = np.prod(self.patch[..., 2:] - self.patch[..., :2], axis=-1) / (shape[0] * shape[1])
        return (self.blend + area).astype(np.float32)


def uniform(numbers: np.ndarray) -> np.ndarray:
    """A draw from [0, 1) that is a function of each uint64 alone."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return (numbers >> np.uint64(11)) / 2**53


def view_number(augment: AugmentConfig, epoch: int) -> int:
    return epoch % augment.distinct_views if augment.distinct_views else epoch


def draw_view(
    augment: AugmentConfig, seed: int, number: int, labelled: np.ndarray, shape: tuple[int, ...]
) -> View:
    """View `number` of each example in a split; `labelled` says which have labels."""
    random = np.random.default_rng([_VIEWS, seed, number])
    rows = np.arange(len(labelled), dtype=np.int32)[:, None]
    view = _draw_mix(augment, random, labelled, shape) if augment.mixes else View(rows)
    images = view.rows.shape
    if augment.edits:
        seeds = random.integers(2**40, size=len(rows))
        view = view._replace(
            edits=np.stack(np.broadcast_arrays(seeds, augment.mask, augment.replace), 1)
        )
    if augment.shift:
        view = view._replace(
            shift=random.integers(2 * augment.shift + 1, size=(*images, 2), dtype=np.int32)
        )
    if augment.flip:
        view = view._replace(flip=random.random(images) < 0.5)
    if augment.crop < 1:
        area = random.uniform(augment.crop, 1, (*images, 1))
        aspect = np.exp(random.uniform(-1, 1, (*images, 1)) * np.log(4 / 3))
        sides = np.minimum(np.sqrt(area * aspect ** np.array([-1, 1])), 1) * shape[:2]
        corner = random.random((*images, 2)) * (shape[:2] - sides)
        view = view._replace(box=np.concatenate([corner, sides], -1, dtype=np.float32))
    return view


def _draw_mix(
    augment: AugmentConfig,
    random: np.random.Generator,
    labelled: np.ndarray,
    shape: tuple[int, ...],
) -> View:
    # Partners come from the whole split and not from the batch, so that a view is the same in any
    # order and on any number of devices, and its targets can be cached.
    count = len(labelled)
    rows = np.arange(count, dtype=np.int32).repeat(2).reshape(count, 2)
    for group in (labelled, ~labelled):
        rows[group, 1] = random.permutation(rows[group, 1])
    blend = random.beta(augment.mixup, augment.mixup, count) if augment.mixup else np.zeros(count)
    if not augment.cutmix:
        return View(rows, blend=blend.astype(np.float32))
    pasted = random.random(count) < (0.5 if augment.mixup else 1)
    half = np.sqrt(random.beta(augment.cutmix, augment.cutmix, count) * pasted)[:, None] / 2
    centre = random.random((count, 2))
    edges = np.concatenate([centre - half, centre + half], -1).clip(0, 1) * np.tile(shape[:2], 2)
    return View(rows, blend=np.float32(blend * ~pasted), patch=np.rint(edges).astype(np.int32))
