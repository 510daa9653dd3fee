import chex
import jax
import numpy as np
import pytest
from flax import nnx

from kdjax.backends.cpu.substitution import with_kernels
from kdjax.models.layers import Context
from kdjax.models.pure_module import Variables
from tests import helpers
from tests.kernels.test_freezing import conv

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are a CPU's")
PLACES = {
    "plain": conv,
    "under jit": jax.jit(conv),
    "rematerialised": jax.checkpoint(conv),
    "in a scan": lambda x, w: jax.lax.scan(lambda x, _: (conv(x, w), None), x, length=2)[0],
    "before a relu at 0": lambda x, w: nnx.max_pool(jax.nn.relu(conv(0 * x, w)), (2, 2)),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_convolution_is_found_anywhere_in_a_function(place):
    random = np.random.default_rng(0)
    given = random.standard_normal((2, 5, 5, 9), "f"), random.standard_normal((3, 3, 9, 9), "f") / 9
    plain = jax.value_and_grad(lambda given: PLACES[place](*given).mean())
    ours = jax.value_and_grad(lambda given: with_kernels(PLACES[place], *given).mean())
    text = jax.jit(ours).lower(given).as_text()
    assert "kdjax_winograd" in text and "stablehlo.convolution" not in text
    chex.assert_trees_all_close(ours(given), plain(given), atol=1e-5)


@pytest.mark.parametrize("name", ["NnxNet", "LinenNet"])
def test_flaxs_batch_norm_reaches_the_kernel_and_keeps_its_meaning(name):
    own = helpers.predictor(f"tests.own_code:{name}")
    x = np.random.default_rng(0).standard_normal((5, *own.model.preprocessing.shape), np.float32)

    def step(params, mask):
        variables = Variables(params, own.variables.buffers)
        (logits, _), buffers = own.model.module(variables, x, jax.random.key(0), Context(mask))
        return jax.numpy.sin(logits).sum(), buffers

    step, params, mask = (
        jax.value_and_grad(step, has_aux=True),
        own.variables.params,
        np.ones(5, bool),
    )
    assert "kdjax_norm" in jax.jit(step).lower(params, mask).as_text()
    assert "kdjax_norm" not in jax.jit(step).lower(params, None).as_text()  # Flax's own
    chex.assert_trees_all_close(step(params, mask), step(params, None), atol=1e-4, rtol=1e-4)
