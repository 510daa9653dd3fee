import numpy as np
import pytest

from kdjax import backends
from kdjax.backends.backend import PORTABLE
from kdjax.backends.mesh import Devices
from kdjax.config.training import AugmentConfig
from kdjax.data.dataset import Source, Split
from kdjax.data.images.pixels import Pixels
from kdjax.data.loader import Loader, Request
from tests import helpers

SPEC = Pixels(shape=(8, 10, 3))
IMAGES = helpers.images(200, SPEC.shape)
EVERYTHING = {"shift": 2, "flip": True, "crop": 0.5, "mixup": 1, "cutmix": 1}


def loader(pictures=IMAGES, labels=None, memory_gb=1, **augment):
    split = Split.whole(
        Source.of(pictures), helpers.numbered(3), np.zeros(200) if labels is None else labels, "x"
    )
    return Loader(split, SPEC, Devices.first(), memory_gb, AugmentConfig(**augment))


def shown(one, batch_size=64, view=0):
    parts = [
        np.asarray(x)[0, : rows.stop - rows.start] for rows, x in one.in_order(batch_size, view)
    ]
    return np.concatenate(parts)


def test_every_example_comes_once():
    np.testing.assert_array_equal(shown(loader(), 37), IMAGES)


def test_shift_and_flip_give_every_padded_crop_and_nothing_else():
    padded, seen = np.pad(IMAGES, ((0, 0), (1, 1), (1, 1), (0, 0))), set()
    for source, image in zip(padded, shown(loader(shift=1, flip=True)), strict=True):
        crops = {
            (y, x, d): source[y : y + 8, x : x + 10][:, ::d]
            for y in range(3)
            for x in range(3)
            for d in (1, -1)
        }
        (choice,) = [choice for choice, crop in crops.items() if (crop == image).all()]
        seen.add(choice)
    assert len(seen) == 18


def test_crop_zooms_into_its_box():
    ramp = np.broadcast_to((20 * np.arange(10, dtype=np.uint8))[:, None], IMAGES.shape).copy()
    one = loader(ramp, crop=0.3)
    left, width = one.view(0).box[:, 0, 1], one.view(0).box[:, 0, 3]
    np.testing.assert_allclose(shown(one)[:, 4, 5, 0], 20 * (left + 0.55 * width - 0.5), atol=0.01)


@pytest.mark.parametrize("augment", [{"mixup": 1}, {"cutmix": 1}, {"mixup": 1, "cutmix": 1}])
def test_a_mixed_label_has_the_share_that_its_image_has(augment):
    greys = np.arange(200, dtype=np.uint8)
    one = loader(
        np.broadcast_to(greys[:, None, None, None], IMAGES.shape).copy(),
        np.arange(200) % 3 - 1,
        **augment,
    )
    view = one.view(0)
    share, (first, second) = view.shares(SPEC.shape), view.rows.T
    np.testing.assert_allclose(
        shown(one).mean((1, 2, 3)), (1 - share) * first + share * second, atol=1e-3
    )
    assert 0.1 < share.std() < 0.5
    np.testing.assert_array_equal(first % 3 == 0, second % 3 == 0)  # the unlabelled keep together


def test_a_view_depends_on_nothing_but_its_number_and_example(monkeypatch):
    expected = shown(loader(**EVERYTHING), view=3)
    assert not np.allclose(shown(loader(**EVERYTHING), view=4), expected)
    order = np.random.default_rng(0).permutation(200).reshape(5, 40)
    (streamed,) = loader(memory_gb=0, **EVERYTHING).load(lambda _: Request(3, order), range(1))
    np.testing.assert_allclose(streamed, expected[order], atol=1e-3)
    monkeypatch.setattr(
        backends, "current", lambda: PORTABLE
    )  # gathers on the device, as a GPU does
    np.testing.assert_allclose(shown(loader(**EVERYTHING), view=3), expected, atol=1e-3)
