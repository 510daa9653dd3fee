import json
import sys

import jax
import numpy as np
import pytest

import kdjax
from kdjax import KdjaxError
from kdjax.formats import model_folder
from tests import helpers


def edited(tmp_path, **changes):
    model_folder.save(helpers.predictor("mlp", hidden=[4]), tmp_path / "m")
    file = tmp_path / "m/model.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return tmp_path / "m"


@pytest.mark.parametrize("name", ["mlp", "tests.own_code:NnxNet", "tests.own_code:LinenNet"])
def test_a_round_trip_at_any_batch_size_and_under_jit(name, tmp_path):
    original, pixels = helpers.predictor(name), helpers.images(5)
    model_folder.save(original, tmp_path / "m")
    loaded = kdjax.load(tmp_path / "m", trust=name)
    np.testing.assert_array_equal(loaded(pixels), original(pixels))
    np.testing.assert_allclose(jax.jit(loaded)(pixels[:1]), original(pixels)[:1], atol=1e-5)
    assert loaded(pixels[:0]).shape == (0, 10)
    assert loaded.class_names == original.class_names
    with pytest.raises(KdjaxError, match="should be a batch"):
        loaded(pixels[0])


def test_nothing_that_a_folder_names_is_imported_unasked(tmp_path, monkeypatch, config):
    (tmp_path / "stranger.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    path = edited(tmp_path, model="stranger:build")
    with pytest.raises(KdjaxError, match="needs the code of 'stranger:build'"):
        kdjax.load(path, trust="friend:build")
    with pytest.raises(KdjaxError, match="needs the code of"):
        kdjax.distill(config, [f"teacher.weights={path}"])
    assert "stranger" not in sys.modules


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 99}, "format version 99 .* upgrade kdjax"),
        ({"options": {"hidden": [5]}}, "wrong shape"),
        ({"options": {"hidden": [10**6] * 3}}, "limit of 4,294,967,296 parameters"),
        ({"options": {"init": 1}}, "init"),
        ({"class_names": None}, "damaged"),
    ],
)
def test_folders_that_are_refused(changes, message, tmp_path):
    with pytest.raises(KdjaxError, match=message):
        kdjax.load(edited(tmp_path, **changes))
