import functools
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdjax import cache
from kdjax.backends import threads
from kdjax.backends.cpu import machine_code
from tests.kernels.fences import between_fences
from tests.kernels.through import convolve

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the kernels are a CPU's")
CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")


def case(seed):
    """Inputs, weights and settings. Seeds take Winograd, direct and depthwise windows in turn."""
    random, kind = np.random.default_rng(seed), seed % 3
    few = [8, 9, 16, 33, 70, 130] if kind == 0 else [1, 2, 3, 16, 17, 48, 70, 260]
    inputs, outputs = (int(count) for count in random.choice(few, 2))
    window = (3, 3) if kind == 0 else random.choice([1, 1, 2, 3, 5, 7], 2)
    padding = random.integers(4 if seed % 2 else np.c_[window] // 2 + 1, size=(2, 2))
    least = np.maximum(window - padding.sum(1), 1)
    sides = least + random.choice([0, 1, 2, 5, 12], 2) + 2 * (kind == 0)
    groups, outputs = (inputs, inputs) if kind == 2 else (1, outputs)
    settings = {
        "window_strides": (1 if kind == 0 else int(random.integers(1, 4)),) * 2,
        "padding": padding.tolist(),
        "dimension_numbers": CHANNELS_LAST,
        "feature_group_count": groups,
    }
    x = random.standard_normal((random.choice([1, 2, 7]), *sides, inputs), np.float32)
    return x, random.standard_normal((*window, inputs // groups, outputs), np.float32), settings


def with_gradients(function, x, weights, settings):
    y, pull_back = jax.vjp(functools.partial(function, **settings), x, weights)
    return y, *pull_back(np.random.default_rng(0).standard_normal(y.shape).astype(y.dtype))


def compiled(function, x, weights, settings):
    return jax.jit(lambda *both: with_gradients(function, *both, settings))(x, weights)


def assert_as_xla(found, x, weights, settings, within=2e-5):
    expected = compiled(jax.lax.conv_general_dilated, x, weights, settings)
    for ours, wanted in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (wanted.shape, wanted.dtype)
        ours, wanted = np.float32(ours), np.float32(wanted)
        np.testing.assert_allclose(ours, wanted, atol=within * np.abs(wanted).max(), rtol=0)


def reaches_a_kernel(x, weights, settings):
    return "ffi_call" in str(jax.make_jaxpr(lambda *both: convolve(*both, **settings))(x, weights))


def large(window, stride, groups):
    random = np.random.default_rng(0)
    x = random.standard_normal((9, 19, 22, 80), np.float32)
    weights = random.standard_normal((window, window, 80 // groups, 80), np.float32)
    settings = {"window_strides": (stride,) * 2, "padding": "SAME", "feature_group_count": groups}
    return x, weights, settings | {"dimension_numbers": CHANNELS_LAST}


LARGE = [(3, 1, 1), (3, 2, 1), (1, 1, 1), (5, 1, 80)]


@pytest.mark.parametrize("seed", range(36))
def test_any_shape_agrees_with_xla(seed):
    assert reaches_a_kernel(*case(seed))
    assert_as_xla(compiled(convolve, *case(seed)), *case(seed))


@pytest.mark.parametrize("seed", range(100, 118))
def test_no_kernel_leaves_its_buffers_or_trusts_what_they_held(seed):
    with between_fences():
        found = with_gradients(convolve, *case(seed))
    assert_as_xla(found, *case(seed))


@pytest.mark.parametrize("kind", LARGE)
def test_the_bits_depend_neither_on_the_threads_nor_on_other_calls(kind, monkeypatch):
    x, weights, settings = large(*kind)
    found = []
    for count in 1, 2, 7:
        monkeypatch.setattr(threads, "THREADS", count)
        jax.clear_caches()
        run = jax.jit(lambda *both: with_gradients(convolve, *both, settings))
        with ThreadPoolExecutor(4) as pool:
            found += pool.map(lambda run: jax.device_get(run(x, weights)), [run] * 8)
    assert_as_xla(found[0], x, weights, settings)
    for other in found[1:]:
        np.testing.assert_equal(other, found[0])


@pytest.mark.parametrize("kind", LARGE)
def test_an_example_is_not_touched_by_the_rest_of_its_batch(kind):
    x, weights, settings = large(*kind)
    alone = convolve(x[4:5], weights, **settings)
    x[:4] = x[5:] = np.nan
    np.testing.assert_array_equal(convolve(x, weights, **settings)[4:5], alone)


@pytest.mark.parametrize(
    "change",
    [
        {"rhs_dilation": (2, 2)},
        {"window_strides": (1, 2)},
        {"lhs_dilation": (2, 2), "padding": [(1, 1)] * 2},
        {"dimension_numbers": ("NHWC", "HWOI", "NHWC")},
        {"feature_group_count": 2},
    ],
)
def test_xla_has_what_the_kernels_do_not_cover(change):
    x, weights, settings = large(3, 1, change.get("feature_group_count", 1))
    given = x[:1], weights, settings | change
    assert not reaches_a_kernel(*given)
    assert_as_xla(compiled(convolve, *given), *given)


def test_an_unknown_ffi_never_reaches_a_kernel(monkeypatch):
    assert reaches_a_kernel(*case(0))
    monkeypatch.setattr(machine_code, "KNOWN_APIS", {("0", "2")})
    monkeypatch.setattr(machine_code, "is_usable", machine_code.is_usable.__wrapped__)
    assert not reaches_a_kernel(*case(0))


def test_half_precision_and_vmap():
    x, weights, settings = case(3)
    halves = x.astype(jnp.bfloat16), weights.astype(jnp.bfloat16), settings
    assert_as_xla(compiled(convolve, *halves), *halves, within=1e-2)
    both = jax.vmap(lambda weights: convolve(x, weights, **settings))(np.stack([weights, -weights]))
    np.testing.assert_array_equal(-both[1], convolve(x, weights, **settings))


def python(code):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.parametrize("registers", [(8, 6), (4, 8)], ids=["avx2", "arm"])
def test_other_cpus_vectors(registers):
    python(f"""
from kdjax.backends.cpu import plan
plan.registers = lambda: plan.Registers{registers}
from tests.kernels.test_convolution import *
for seed in range(12):
    test_any_shape_agrees_with_xla(seed)
from tests.kernels import test_attention as heads, test_normalization as norm
from tests.kernels import test_pooling as pooling
heads.test_it_agrees_with_the_plain_form(heads.CASES[-1], heads.between_fences)
norm.test_it_agrees_with_the_plain_form((9, 33, 31, 40), jax.nn.relu6, True, norm.between_fences)
pooling.test_it_agrees_with_xla_even_where_inputs_tie(3, pooling.between_fences)
""")


CONVOLVE = """
import logging, sys
from tests.kernels.test_convolution import *
logging.getLogger("kdjax").addHandler(logging.StreamHandler(sys.stdout))
logging.getLogger("kdjax").setLevel("INFO")
test_any_shape_agrees_with_xla(0)
assert "numba" not in sys.modules
"""


def test_the_code_is_compiled_once_and_again_if_it_is_damaged(tmp_path, monkeypatch):
    keys = []
    monkeypatch.setattr(cache, "read", lambda key, read=cache.read: keys.append(key) or read(key))
    machine_code._code(machine_code.host_machine()[1])  # into the cache that all tests share
    (tmp_path / "arrays").mkdir()
    file = Path(shutil.copy(cache.folder("arrays") / f"{keys[0]}.npy", tmp_path / "arrays"))
    monkeypatch.setenv("KDJAX_CACHE", str(tmp_path))
    assert python(CONVOLVE) == []
    file.write_bytes(file.read_bytes()[:-900] + bytes(900))
    assert "Compiling" in python(CONVOLVE)


def test_the_kernels_run_where_nothing_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KDJAX_CACHE", str(tmp_path / "file" / "cache"))
    assert "Compiling" in python(CONVOLVE)


def test_an_mlps_run_imports_neither_numba_nor_llvm(config):
    code = f"import kdjax, sys; kdjax.distill({config}); print('llvmlite' in sys.modules)"
    assert python(code)[-1] == "False"
