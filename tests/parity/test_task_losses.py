"""The losses of multi-label classification and regression, and the unreduced forms."""

import jax
import numpy as np
import pytest
import torch
from torch.distributions import Bernoulli, kl_divergence
from torch.nn import functional as F

import kdjax
from tests import helpers

WEIGHTS = np.linspace(0.5, 3, 7)
PAIRS = {
    "binary_cross_entropy": (
        lambda z, t, **more: kdjax.binary_cross_entropy_loss(
            z, t > 0, positive_weight=WEIGHTS, **more
        ),
        lambda z, t: F.binary_cross_entropy_with_logits(
            z, (t > 0).double(), pos_weight=torch.tensor(WEIGHTS), reduction="none"
        ).mean(-1),
    ),
    "binary_kl": (
        lambda z, t, **more: kdjax.binary_kl_loss(z, t, 2.5, **more),
        lambda z, t: (
            2.5**2 * kl_divergence(Bernoulli(logits=t / 2.5), Bernoulli(logits=z / 2.5)).mean(-1)
        ),
    ),
    "squared_error": (
        lambda z, t, **more: kdjax.squared_error_loss(z, t, scale=WEIGHTS, **more),
        lambda z, t: F.mse_loss(
            z / torch.tensor(WEIGHTS), t / torch.tensor(WEIGHTS), reduction="none"
        ).mean(-1),
    ),
    "cross_entropy": (
        lambda z, t, **more: kdjax.cross_entropy_loss(z, t.argmax(-1), **more),
        lambda z, t: F.cross_entropy(z.movedim(-1, 1), t.argmax(-1), reduction="none"),
    ),
    "kl_div": (
        lambda z, t, **more: kdjax.kl_div_loss(z, t, 1.0, **more),
        lambda z, t: F.kl_div(z.log_softmax(-1), t.softmax(-1), reduction="none").sum(-1),
    ),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", PAIRS)
def test_rows_means_and_gradients(name, seed):
    (ours, theirs), random = PAIRS[name], np.random.default_rng(seed)
    z, t = 4**seed * random.standard_normal((2, 5, 3, 7), np.float32)
    mask = random.random((5, 3)) < 0.7
    leaf = torch.tensor(z, dtype=torch.float64, requires_grad=True)
    rows = theirs(leaf, torch.tensor(t).double()) * torch.tensor(mask)
    (mean := rows.sum() / mask.sum()).backward()

    z[~mask] = t[~mask] = np.nan
    np.testing.assert_allclose(
        ours(z, t, where=mask, reduction="none"), rows.detach(), rtol=1e-5, atol=1e-6
    )
    value, gradient = jax.value_and_grad(lambda z: ours(z, t, where=mask))(z)
    np.testing.assert_allclose(value, mean.item(), rtol=1e-5)
    np.testing.assert_allclose(gradient, leaf.grad, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["reverse_kl", "jsd", "dkd", "mse_feature", "attention", "nst"])
def test_the_other_unreduced_forms_average_to_their_means(name):
    shape = (6, 3, 3, 4) if name in ("attention", "nst") else (6, 4)
    student, teacher = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    given, mask = (student, teacher, *[np.arange(6) % 4] * (name == "dkd")), np.arange(6) < 4
    loss = getattr(kdjax, f"{name}_loss")
    rows = loss(*given, where=mask, reduction="none")
    assert rows.shape == (6,)
    assert float(rows.sum()) / 4 == pytest.approx(float(loss(*given, where=mask)), rel=1e-5)


def test_label_smoothing():
    batch, student = helpers.random_batch(12), helpers.predictor("mlp", hidden=[4])
    recipe, state = helpers.recipe_and_state(student, loss={"label_smoothing": 0.2})
    logits, labels = (
        torch.tensor(np.array(student(batch.inputs))),
        torch.tensor(batch.labels).long(),
    )
    expected = F.cross_entropy(logits, labels, label_smoothing=0.2).item()
    assert recipe.step(state, batch)[1]["hard_loss"] == pytest.approx(expected, rel=1e-5)
