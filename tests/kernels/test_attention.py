import contextlib

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdjax import backends
from kdjax.backends import threads
from kdjax.backends.backend import PORTABLE
from kdjax.backends.cpu import attention
from kdjax.backends.cpu.substitution import with_kernels
from kdjax.models.layers.transformer import kdjax_attention
from tests.kernels.fences import between_fences

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are a CPU's")

# Rows, tokens, heads, their size, texts in a row and dropout's rate.
CASES = [
    (1, 1, 1, 1, 0, 0),
    (2, 33, 3, 5, 0, 0),
    (1, 257, 2, 64, 0, 0),
    (3, 64, 2, 48, 5, 0),
    (2, 17, 1, 16, 17, 0.5),
    (5, 130, 4, 32, 3, 0.1),
]


def case(rows, tokens, heads, size, texts, rate):
    random = np.random.default_rng(tokens)
    qkv = 2 * random.standard_normal((rows, tokens, 3, heads, size), np.float32)
    owners = np.sort(random.integers(texts, size=(rows, tokens))) if texts else None
    seeds = random.integers(2**32, size=(rows, heads, tokens), dtype=np.uint32)
    return qkv, owners, (seeds, random.integers(512, size=(rows, tokens)), rate) if rate else None


def with_gradient(function, qkv, *others):
    y, pull_back = jax.vjp(lambda qkv: function(qkv, *others), qkv)
    return y, *pull_back(np.cos(np.arange(y.size, dtype=np.float32)).reshape(y.shape))


def by_kernel(qkv, owners, dropout):
    return attention.attend(qkv, owners, *dropout or ())


@pytest.mark.parametrize("where", [contextlib.nullcontext, between_fences])
@pytest.mark.parametrize("sizes", CASES)
def test_it_agrees_with_the_plain_form(sizes, where):
    with where():
        found = with_gradient(by_kernel, *case(*sizes))
    for ours, plain in zip(found, with_gradient(kdjax_attention, *case(*sizes)), strict=True):
        chex.assert_trees_all_close(ours, plain, atol=1e-5 * max(np.abs(plain).max(), 1))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("sizes", CASES[1::2])
def test_it_takes_the_plain_forms_place_in_a_trace(sizes, dtype):
    qkv, *others = case(*sizes)

    def run(qkv):
        return with_kernels(kdjax_attention, qkv, *others)

    qkv = qkv.astype(dtype)
    assert "ffi_call" in str(jax.make_jaxpr(run)(qkv))
    chex.assert_trees_all_equal(run(qkv), by_kernel(qkv, *others), strict=True)


def test_a_nan_spoils_its_own_text_and_no_other():
    qkv, owners, _ = case(*CASES[3])
    qkv[1, 20, 1] = np.nan
    expected = (np.arange(3) == 1)[:, None] & (owners == owners[1, 20])
    np.testing.assert_array_equal(np.isnan(by_kernel(qkv, owners, None)).any(-1), expected)


def test_the_bits_do_not_depend_on_the_threads(monkeypatch):
    found = []
    for count in 1, 2, 7:
        monkeypatch.setattr(threads, "THREADS", count)
        jax.clear_caches()
        found.append(with_gradient(by_kernel, *case(*CASES[-1])))
    chex.assert_trees_all_equal(*found)


@pytest.mark.parametrize("where", [contextlib.nullcontext, between_fences])
@pytest.mark.parametrize("shared", [1, 2])
@pytest.mark.parametrize("sizes", [(3, 64, 2, 48, 5, 0), (2, 131, 4, 20, 1, 0)])
def test_causal_attention_agrees_with_jaxs(sizes, shared, where):
    def through(backend):
        def attend(qkv, owners):
            queries, keys, values = jnp.unstack(qkv, axis=2)
            return backend.attend_causally(
                queries, keys[:, :, ::shared], values[:, :, ::shared], owners
            )

        return with_gradient(attend, *case(*sizes)[:2])

    with where():
        found = through(backends.current())
    for ours, plain in zip(found, through(PORTABLE), strict=True):
        chex.assert_trees_all_close(ours, plain, atol=1e-5 * np.abs(plain).max())
