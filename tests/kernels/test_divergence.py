import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kdjax
from kdjax.backends.cpu import divergence
from tests.kernels.fences import between_fences

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are a CPU's")

ROWS = 7
FIRST = np.arange(ROWS) == 0


def case(width):
    random = np.random.default_rng(width)
    student, teacher = 5 * random.standard_normal((2, ROWS, width), np.float32)
    return student, teacher, random.integers(width // 2, width, size=ROWS)


def both_ways(monkeypatch, student, *others, inside=contextlib.nullcontext, **settings):
    def loss(student):
        return kdjax.distillation_loss(student, *others, hard_weight=0.3, **settings)

    plain = jax.value_and_grad(loss, has_aux=True)(student)
    monkeypatch.setattr(divergence, "FEWEST_LOGITS", 1)
    assert "ffi_call" in str(jax.make_jaxpr(lambda x: loss(x))(student))
    with inside():
        return jax.value_and_grad(loss, has_aux=True)(student), plain


def assert_agree(found, plain, tolerance=1e-5):
    for ours, theirs in zip(*map(jax.tree.leaves, (found, plain)), strict=True):
        assert ours.dtype == theirs.dtype
        assert np.isfinite(ours).all()
        ours, theirs = np.float32(ours), np.float32(theirs)
        np.testing.assert_allclose(ours, theirs, atol=tolerance * np.abs(theirs).max())


@pytest.mark.parametrize("inside", [contextlib.nullcontext, between_fences])
@pytest.mark.parametrize(("width", "temperature"), [(256, 1.0), (257, 0.3), (1003, 8.0)])
def test_it_agrees_with_the_plain_form(width, temperature, inside, monkeypatch):
    assert_agree(*both_ways(monkeypatch, *case(width), temperature=temperature, inside=inside))


def test_rows_that_do_not_count_may_hold_anything(monkeypatch):
    student, teacher, labels = case(257)
    student[0], teacher[0], labels[:2] = np.nan, np.inf, -100
    masks = {"where": ~FIRST, "labelled": np.arange(ROWS) > 1}
    assert_agree(*both_ways(monkeypatch, student, teacher, labels, **masks))


def test_classes_may_be_ruled_out(monkeypatch):
    student, teacher, labels = case(257)
    student[:, :10] = teacher[:, :20] = -np.inf
    assert_agree(*both_ways(monkeypatch, student, teacher, labels))


def test_half_precision_and_no_teacher(monkeypatch):
    student, _, labels = case(257)
    assert_agree(*both_ways(monkeypatch, student.astype(jnp.bfloat16), None, labels), 1e-2)


@pytest.mark.parametrize("side", [0, 1])
def test_a_nan_that_counts_is_not_hidden(side, monkeypatch):
    given = case(257)
    given[side][3, 5] = np.nan
    found, plain = both_ways(monkeypatch, *given)
    assert np.isnan(found[0][0])
    chex.assert_trees_all_equal(*jax.tree.map(np.isnan, (found[0], plain[0])))
