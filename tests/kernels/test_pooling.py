import contextlib
import functools

import jax
import numpy as np
import pytest
from flax import nnx

from tests.kernels.fences import between_fences
from tests.kernels.through import through_kernel

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are a CPU's")


@pytest.mark.parametrize("where", [contextlib.nullcontext, between_fences])
@pytest.mark.parametrize("seed", range(10))
def test_it_agrees_with_xla_even_where_inputs_tie(seed, where):
    random = np.random.default_rng(seed)
    window = tuple(random.integers(1, 4, 2).tolist())
    padding = [tuple(random.integers(side, size=2).tolist()) for side in window]
    shape = random.choice([1, 5]), *(window + random.choice([0, 1, 30], 2)), random.choice([1, 40])
    x = random.integers(-3, 0, shape).astype(np.float32)
    pool = functools.partial(
        nnx.max_pool, window_shape=window, strides=(seed % 3 + 1,) * 2, padding=padding
    )
    ours = functools.partial(through_kernel, pool)
    assert "ffi_call" in str(jax.make_jaxpr(ours)(x))

    def with_gradient(function):
        y, pull_back = jax.vjp(function, x)
        return y, *pull_back(np.arange(y.size, dtype=np.float32).reshape(y.shape) % 7)

    with where():
        found = with_gradient(ours)
    np.testing.assert_equal(*jax.device_get((found, with_gradient(pool))))


def test_a_nan_is_not_hidden():
    x = np.where(np.eye(4).reshape(4, 2, 2, 1), np.nan, 1).astype(np.float32)
    assert np.isnan(through_kernel(lambda x: nnx.max_pool(x, (2, 2)), x)).all()
