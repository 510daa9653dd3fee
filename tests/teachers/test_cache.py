"""The cache detects damage, and an estimator is called once for each distinct input."""

import collections
import importlib
import os
import sqlite3
import subprocess
import sys
import threading

import numpy as np
import pytest

import kdjax
from kdjax import cache
from kdjax.backends.mesh import Devices
from kdjax.config.schema import TeacherConfig
from kdjax.config.training import AugmentConfig
from kdjax.data.loader import Loader
from kdjax.teachers.live import FlaxTeacher
from kdjax.teachers.object_fingerprint import fingerprint_object
from kdjax.teachers.objects import Estimator
from tests import helpers

KEY = "a" * 32
MODULE = """
import functools
SCALE = {scale}
WORDS = set("a few words whose order depends on the hash seed".split())

@functools.cache
def get_bias():
    return {bias}

class Teacher:
    def predict_proba(self, inputs):
        return [[SCALE * x + get_bias() + {constant} + len(WORDS) for x in row] for row in inputs]
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KDJAX_CACHE", str(tmp_path / "cache"))


class CountingEstimator:
    def __init__(self, scale=1.0):
        self.scale, self.counts, self.lock = scale, collections.Counter(), threading.Lock()

    def predict_proba(self, inputs):
        self.counts.update(row.tobytes() for row in inputs)
        probability = 1 / (1 + np.exp(-self.scale * inputs[:, 0]))
        return np.stack([1 - probability, probability], 1)


def make_arrays(row_count=60):
    x = np.random.default_rng(0).normal(size=(row_count, 3)).astype(np.float32)
    x[5] = x[6]
    y = (x[:, 0] > 0).astype(int)
    return {"x_train": x[:-20], "y_train": y[:-20], "x_test": x[-20:], "y_test": y[-20:]}


def make_loader(data):
    return Loader(data.train, data.modality, Devices.first(), 1, AugmentConfig())


def compute_logits(estimator, arrays):
    data = helpers.dataset(arrays)
    teacher = Estimator(TeacherConfig(model="object:E"), data, estimator, lambda rows: rows)
    return teacher.logits(make_loader(data), lambda fraction: None)


def test_a_change_to_any_byte_of_an_entry_is_detected():
    values = np.arange(12, dtype=np.float32).reshape(4, 3)
    cache.write(KEY, values.shape, np.float32, [values[:1], values[1:]])
    path = cache.folder("arrays") / f"{KEY}.npy"
    content = path.read_bytes()
    for index in range(len(content)):
        path.write_bytes(content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :])
        assert cache.read(KEY) is None
    for size in 0, 3, len(content) - 1:
        path.write_bytes(content[:size])
        assert cache.read(KEY) is None
    path.write_bytes(content)
    np.testing.assert_array_equal(cache.read(KEY), values)
    path.rename(path.with_stem("b" * 32))
    assert cache.read("b" * 32) is None


def test_a_large_entry_is_verified_again_only_after_a_modification(monkeypatch):
    verified_paths, verify = [], cache._verify_checksum
    monkeypatch.setattr(cache, "_MAX_ALWAYS_VERIFIED_BYTES", 0)
    monkeypatch.setattr(cache, "_verify_checksum", lambda p: verified_paths.append(p) or verify(p))
    cache.write(KEY, (9,), np.uint8, [np.ones(9)])
    assert cache.read(KEY).sum() == cache.read(KEY).sum() == 9
    assert not verified_paths
    path = cache.folder("arrays") / f"{KEY}.npy"
    path.write_bytes(path.read_bytes().replace(b"\1" * 9, bytes(9)))
    os.utime(path, (0, 0))  # the clock may not have advanced
    assert cache.read(KEY) is None


def test_zeroed_teacher_outputs_are_recomputed():
    data = helpers.dataset(make_arrays())
    predictor = helpers.predictor("mlp", (3,), classes=2, kind="numbers", hidden=[4])
    teacher = FlaxTeacher(predictor, "float32")
    expected = teacher.logits(make_loader(data), lambda fraction: None)
    (path,) = cache.folder("arrays").glob("*.npy")
    table = np.load(path, mmap_mode="r+")
    table[:] = 0
    table.flush()
    np.testing.assert_array_equal(teacher.logits(make_loader(data), lambda _: None), expected)
    np.testing.assert_array_equal(np.load(path), expected)


def test_two_runs_pass_each_distinct_input_to_an_estimator_once(tmp_path):
    arrays, estimator = make_arrays(), CountingEstimator()
    for name in "first", "second":
        summary = kdjax.distill(
            data=arrays | {"validation": 8},
            teacher=estimator,
            student={"model": "mlp", "options": {"hidden": [4]}},
            train={"epochs": 2},
            baseline=False,
            workdir=tmp_path / name,
        )
        assert summary["teacher"]["test_accuracy"] == 1
        assert summary["teacher"]["latency_ms"] > 0
        assert list(estimator.counts.values()) == [1] * 59


def test_an_equal_estimator_is_asked_only_about_new_inputs():
    compute_logits(CountingEstimator(), make_arrays(600))
    estimator, arrays = CountingEstimator(), make_arrays(610)
    logits = compute_logits(estimator, arrays)
    assert estimator.counts.total() == 10
    np.testing.assert_allclose(logits[:, 1] - logits[:, 0], arrays["x_train"][:, 0], atol=1e-4)


@pytest.mark.parametrize("is_picklable", [True, False])
def test_a_changed_estimator_is_asked_again(is_picklable):
    arrays, estimator = make_arrays(), CountingEstimator()
    if not is_picklable:
        estimator.connection = sqlite3.connect(":memory:")
        estimator.connection.close()
    for estimator.scale in 1, 2:
        logits = compute_logits(estimator, arrays)
        expected = estimator.scale * arrays["x_train"][:, 0]
        np.testing.assert_allclose(logits[:, 1] - logits[:, 0], expected, atol=1e-4)
        assert set(estimator.counts.values()) == {estimator.scale}


def test_a_fingerprint_covers_code_globals_and_named_files(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def compute_fingerprint(scale=1, bias=0, constant=0, weights="1"):
        source = MODULE.format(scale=scale, bias=bias, constant=constant)
        (tmp_path / "user_teacher.py").write_text(source)
        importlib.invalidate_caches()
        teacher = importlib.import_module("user_teacher").Teacher()
        del sys.modules["user_teacher"]
        teacher.path = tmp_path / "weights.bin"
        teacher.path.write_text(weights)
        os.utime(teacher.path, (0, 0))
        return fingerprint_object(teacher)

    changes = [{"scale": 2}, {"bias": 1}, {"constant": 1}, {"weights": "22"}, {}]
    fingerprints = [compute_fingerprint(**change) for change in changes]
    assert len(set(fingerprints) - {None}) == len(changes)
    code = (
        "import pathlib, user_teacher\n"
        "from kdjax.teachers.object_fingerprint import fingerprint_object\n"
        "teacher = user_teacher.Teacher()\n"
        "teacher.path = pathlib.Path('weights.bin').absolute()\n"
        "print(fingerprint_object(teacher))"
    )
    environment = os.environ | {"PYTHONPATH": str(helpers.ROOT)}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment)
    assert output.decode().strip() == fingerprints[-1]
