import os
import tempfile
from pathlib import Path

import huggingface_hub
import hypothesis
import jax
import numpy as np
import pytest

import kdjax
from kdjax.backends.compilation import keep_compilations
from kdjax.data.arrays import read_demo

jax.config.update("jax_default_matmul_precision", "highest")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")

# test_devices.py runs these in a process that has the devices.
collect_ignore = [] if os.environ.get("JAX_NUM_CPU_DEVICES") == "8" else ["eight_devices"]


def pytest_configure(config):
    if "KDJAX_TEST_CACHE" not in os.environ:  # workers inherit it, and share compilations
        cache = tempfile.TemporaryDirectory(prefix="kdjax-tests-", ignore_cleanup_errors=True)
        config.add_cleanup(cache.cleanup)
        os.environ["KDJAX_TEST_CACHE"] = cache.name
    os.environ["KDJAX_CACHE"] = os.environ["KDJAX_TEST_CACHE"]
    keep_compilations()


@pytest.fixture(scope="session")
def shared():
    if "KDJAX_TEST_DATA" not in os.environ:
        pytest.skip("KDJAX_TEST_DATA does not name the folder of real data")
    return Path(os.environ["KDJAX_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def hub():
    """The weights of the Hub's ResNet-18."""
    try:
        return huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    except huggingface_hub.errors.LocalEntryNotFoundError:
        pytest.skip("the Hub cannot be reached")


@pytest.fixture(scope="session")
def arrays():
    """Real digits. No usual batch size divides either count."""
    demo, random = read_demo(), np.random.default_rng(0)
    rows = {"train": random.permutation(4000)[:603], "test": random.permutation(1000)[:301]}
    return {name: array[rows[name[2:]]] for name, array in demo.items()}


@pytest.fixture(scope="session")
def digits(arrays, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "digits.npz"
    np.savez(path, **arrays)
    return path


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    """The folder of an MLP that was trained on all the demo digits."""
    workdir = tmp_path_factory.mktemp("teacher") / "run"
    changes = ["teacher.options={hidden: [96, 48]}", "teacher.train.epochs=12", "train.epochs=1"]
    kdjax.distill("digits", [f"workdir={workdir}", "baseline=false", *changes])
    return workdir / "teacher"


@pytest.fixture
def config(digits, teacher, tmp_path):
    """A run of a second or two."""
    return {
        "workdir": str(tmp_path / "run"),
        "baseline": False,
        "confirm": False,
        "data": {"source": str(digits)},
        "teacher": {"weights": str(teacher)},
        "student": {"model": "mlp", "options": {"hidden": [16]}},
        "train": {"epochs": 2, "batch_size": 32, "learning_rate": 3e-3},
    }
