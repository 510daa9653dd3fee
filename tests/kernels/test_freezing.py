import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdjax.backends.cpu.freezing import freeze
from tests import helpers

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are a CPU's")


def conv(x, weights):
    numbers = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, weights, (1, 1), "SAME", dimension_numbers=numbers)


ENDINGS = {
    "norm, shortcut and relu6": lambda y, x, w: jax.nn.relu6((y - w["a"]) * w["b"] + w["a"] + x),
    "a scale after the shortcut": lambda y, x, w: (y + x) * w["b"],
    "a bias after the relu": lambda y, x, w: jax.nn.relu(y) + w["a"],
    "limits the other way round": lambda y, x, w: jnp.maximum(jnp.minimum(y, -1.0), 1.0),
    "limits that cross": lambda y, x, w: jnp.minimum(jnp.maximum(y, 1.0), -1.0),
    "a limit for each channel": lambda y, x, w: jnp.maximum(y, w["a"]),
    "subtracted from a bias": lambda y, x, w: w["a"] - y,
    "a bias for each column": lambda y, x, w: y + w["a"][:, None],
    "added to itself": lambda y, x, w: y + y,
    "two shortcuts": lambda y, x, w: y + x + jnp.sin(x),
    "a gate": lambda y, x, w: y * x,
    "a pooled shortcut": lambda y, x, w: y + x.mean((1, 2), keepdims=True),
    "used twice": lambda y, x, w: (y, jax.nn.relu(y)),
    "two branches": lambda y, x, w: jax.nn.relu(y * w["b"] + conv(x, -w["kernel"][::-1]) * w["a"]),
    "weights that follow the input": lambda y, x, w: conv(y, w["kernel"] * x.mean()),
    "in a loop": lambda y, x, w: jax.lax.fori_loop(0, 2, lambda _, y: conv(y, w["kernel"]), y),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_whatever_follows_a_convolution_keeps_its_meaning(name):
    def function(weights, x):
        return ENDINGS[name](conv(x, weights["kernel"]), x, weights)

    random, bind = np.random.default_rng(0), freeze(function)
    for batch in 2, 2, 3:  # the program is shared, and the weights must not be
        shapes = {"kernel": (3, 3, 9, 9), "a": 9, "b": 9, "x": (batch, 9, 9, 9)}
        weights = {key: random.standard_normal(shape, np.float32) for key, shape in shapes.items()}
        x = weights.pop("x")
        expected = np.array(function(weights, x))
        np.testing.assert_allclose(bind(weights)(x), expected, atol=1e-5 * np.abs(expected).max())


def test_a_nan_is_not_hidden_by_a_relu():
    run = freeze(lambda kernel, x: jax.nn.relu6(conv(x, kernel)))(np.ones((1, 1, 2, 2), "f"))
    assert np.isnan(run(np.full((1, 2, 2, 2), np.nan, "f"))).all()


def test_a_resnets_norms_shortcuts_and_relus_all_go_into_its_kernels():
    model = helpers.predictor("resnet8", (16, 16, 3))
    run = freeze(lambda *both: model.model.portable(*both).logits)(model.variables)
    pixels = np.zeros((2, 16, 16, 3), np.uint8)
    run(pixels)
    text = jax.jit(run).lower(pixels).as_text()
    assert "kdjax_winograd" in text
    assert not any(word in text for word in ("convolution", "maximum", "rsqrt"))


@pytest.mark.parametrize("name", ["tests.own_code:NnxNet", "tests.own_code:LinenNet"])
def test_users_own_convolutions_reach_the_kernels_except_in_a_portable_trace(name):
    own = helpers.predictor(name)
    pixels = np.zeros((2, *own.model.preprocessing.inputs.shape), np.uint8)
    assert "ffi_call" in str(jax.make_jaxpr(own.model.apply)(own.variables, pixels))
    assert "ffi_call" not in str(jax.make_jaxpr(own.model.portable)(own.variables, pixels))
