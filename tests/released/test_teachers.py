"""Runs that 0.2.0 stored open with every kind of teacher, and keep their splits and verdicts."""

import json
import shutil
import types
from pathlib import Path

import chex
import pytest
import torch

import kdjax
from kdjax import storage
from kdjax.config.loading import override
from kdjax.runs.planner import Planner
from kdjax.teachers import libraries
from tests import helpers
from tests.released.teachers import create_teachers

STORED = Path(__file__).parent / "cases-0.2.0/teachers"


@pytest.fixture(autouse=True)
def in_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


@pytest.mark.parametrize("name", create_teachers())
def test_a_run_opens_and_resumes_with_its_teacher(name, capsys):
    config, teacher = f"{name}/config.yaml", create_teachers()[name]
    objects = {"teacher": teacher} if "object:" in Path(config).read_text() else {}
    summary = kdjax.distill(config, **objects)
    assert "nothing was trained" in capsys.readouterr().out
    for role, entry in helpers.summary(STORED / name).items():
        assert entry.items() <= summary[role].items()

    Path(name, "summary.json").unlink()
    shutil.rmtree(Path(name, "student"))
    kdjax.distill(config, **objects)
    assert "Resuming student after step" in capsys.readouterr().out
    chex.assert_trees_all_close(helpers.weights(name), helpers.weights(STORED / name), atol=1e-4)


@pytest.mark.parametrize("confirm", ["true", "false"])
def test_a_firm_verdict_stands_without_training(confirm, capsys):
    student = kdjax.distill("confirmed/config.yaml", [f"confirm={confirm}"])["student"]
    assert "nothing was trained" in capsys.readouterr().out
    assert student["verdict"] != "unconfirmed"
    assert student == helpers.summary(STORED / "confirmed")["student"]


@pytest.mark.parametrize("name", ["held_out", "all_options", "given"])
def test_a_stored_run_keeps_its_splits(name):
    expected = json.loads(Path("splits.json").read_text())[name]
    config = override("source/config.yaml", [("data", expected["data"])])
    dataset = Planner(config).dataset(config.data)
    rows = {name: split.rows.tolist() for name, split in dataset.splits.items()}
    assert rows == expected["rows"]
    assert dataset.fingerprint == expected["fingerprint"]


def test_the_hashes_that_runs_store_are_stable():
    """`storage.fingerprint` hashes `repr`, so the names of classes and fields are stored too."""
    model = kdjax.load("source/teacher").model
    assert (
        storage.fingerprint(model.preprocessing, model.task) == "c8a90383553496291471ac4fa91ba277"
    )


def test_the_wrappers_of_transformers_models_keep_their_repr():
    """A PyTorch teacher's fingerprint holds its `repr`."""
    images = libraries._Images(torch.nn.Identity(), has_pooler=False, takes_bgr=False)
    assert repr(images) == "_Images(\n  (model): Identity()\n)"
    reader = libraries._Reader.__new__(libraries._Reader)
    torch.nn.Module.__init__(reader)
    reader.limit, reader.tokenizer = 8, types.SimpleNamespace(get_vocab=lambda: {"a": 0})
    assert repr(reader) == f"_Reader(8 tokens of {storage.fingerprint([('a', 0)])})"
