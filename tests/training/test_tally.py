import jax
import numpy as np
import pytest

from kdjax.training import Settings
from kdjax.training.tally import LOSSES, Tally


def test_rows_are_means_over_examples_however_the_steps_were_cut():
    losses, examples = np.float32([4, 3, 2, 9, 1]), np.array([8, 8, 8, 8, 3])
    metrics = dict.fromkeys(LOSSES, losses) | {"score": examples - 1}
    settings = Settings(*[np.full(5, 0.25, np.float32)] * 8)
    tally = Tally()
    for part in (slice(0, 2), slice(2, 5)):
        tally.add(
            *jax.tree.map(lambda x, part=part: x[part], (metrics, settings, examples, examples))
        )
    row, average = tally.close_epoch("accuracy", {}), 4
    for loss in losses.tolist():
        average = 0.99 * average + 0.01 * loss
    assert row["soft_loss"] == pytest.approx(147 / 35)
    assert row["soft_loss_weighted"] == pytest.approx(147 / 35 / 4)
    assert row["soft_loss_ema"] == pytest.approx(average)
    assert (row["step"], row["train_accuracy"]) == (5, 30 / 35)
