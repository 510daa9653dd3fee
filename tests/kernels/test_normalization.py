import contextlib

import chex
import jax
import numpy as np
import pytest

from kdjax import backends
from kdjax.backends import threads
from kdjax.backends.backend import PORTABLE
from tests.kernels.fences import between_fences

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are a CPU's")


def with_gradients(backend, shape, activation, has_shortcut):
    random = np.random.default_rng(0)
    x, shortcut, direction = random.standard_normal((3, *shape), np.float32)
    affine = tuple(3 * random.standard_normal((2, shape[-1]), np.float32))
    real = np.arange(len(x)) % 3 != 1

    def normalize(x, affine, shortcut):
        shortcut = shortcut if has_shortcut else None
        found = backend.normalize(x, affine, 1e-2, real, None, activation, shortcut)
        return found.outputs, found

    _, pull_back, found = jax.vjp(normalize, x + 2, affine, shortcut, has_aux=True)
    return jax.tree.leaves((found, pull_back(direction)))


@pytest.mark.parametrize("where", [contextlib.nullcontext, between_fences])
@pytest.mark.parametrize("has_shortcut", [False, True])
@pytest.mark.parametrize(
    ("shape", "activation"),
    [
        ((1, 1, 1, 1), jax.nn.relu),
        ((3, 1, 5, 17), jax.nn.identity),
        ((2, 7, 9, 80), jax.nn.silu),
        ((4, 6, 6, 16), jax.nn.relu),
        ((9, 33, 31, 40), jax.nn.relu6),
    ],
)
def test_it_agrees_with_the_plain_form(shape, activation, has_shortcut, where):
    with where():
        found = with_gradients(backends.current(), shape, activation, has_shortcut)
    expected = with_gradients(PORTABLE, shape, activation, has_shortcut)
    for ours, plain in zip(found, expected, strict=True):
        chex.assert_trees_all_close(ours, plain, atol=2e-5 * max(np.abs(plain).max(), 1))


def test_the_bits_do_not_depend_on_the_threads(monkeypatch):
    found = []
    for count in 1, 2, 7:
        monkeypatch.setattr(threads, "THREADS", count)
        jax.clear_caches()
        found.append(with_gradients(backends.current(), (9, 33, 31, 40), jax.nn.relu, False))
    chex.assert_trees_all_equal(*found)


def test_neither_a_large_mean_nor_a_padded_nan_harms_the_variance():
    x = 1000 + np.random.default_rng(0).standard_normal((3, 40, 40, 3), np.float32)
    x[0] = np.nan
    found = backends.current().normalize(x, (np.ones(3), np.ones(3)), 0, np.arange(3) > 0)
    np.testing.assert_allclose(found.variance, x[1:].var((0, 1, 2), np.float64), rtol=1e-4)
