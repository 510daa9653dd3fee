import numpy as np
import pytest

from kdjax import KdjaxError
from kdjax.config.loss import LossConfig
from kdjax.config.training import TrainConfig
from kdjax.training.schedule import Timetable

STEPS = np.arange(300)
EPOCHS = STEPS // 10


def settings(**loss):
    return Timetable(TrainConfig(epochs=30), LossConfig(**loss), 10)(STEPS, True)


def test_soft_weight_rising_on_a_cosine():
    found = settings(
        soft_weight={"schedule": "cosine", "start": 0.1, "end": 0.5}, hard_weight="rest"
    )
    expected = 0.1 + 0.4 * (1 - np.cos(np.pi * STEPS / 300)) / 2
    np.testing.assert_allclose(
        [found.soft_weight, found.hard_weight], [expected, 1 - expected], rtol=1e-6
    )


def test_hard_weight_falling_by_whole_epochs():
    falling = {
        "schedule": "linear",
        "start": 0.7,
        "end": 0,
        "epochs": 10,
        "per": "epoch",
        "floor": 0.3,
    }
    found, expected = settings(hard_weight=falling), np.maximum(0.3, 0.7 * (1 - EPOCHS / 10))
    np.testing.assert_allclose(
        [found.hard_weight, found.soft_weight], [expected, 1 - expected], rtol=1e-6
    )


def test_the_published_ramp_of_dkd():
    found = settings(
        soft_weight={"schedule": "linear", "start": 0.05, "end": 1, "epochs": 19, "per": "epoch"}
    )
    np.testing.assert_allclose(found.soft_weight, np.minimum((EPOCHS + 1) / 20, 1), rtol=1e-6)


def test_the_temperature_can_move():
    found = settings(temperature={"schedule": "linear", "start": 8, "end": 2, "epochs": 10})
    assert found.temperature[[0, 50, 100, 299]].tolist() == [8, 5, 2, 2]


def test_rest_never_goes_negative():
    with pytest.raises(KdjaxError, match=r"soft_weight is `rest`, which comes to -0.5"):
        settings(hard_weight={"schedule": "linear", "start": 0.5, "end": 1.5, "epochs": 5})
