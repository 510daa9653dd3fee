"""What each release stored opens whole in this one."""

import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest

import kdjax
from kdjax import sweep
from kdjax.formats import model_folder
from kdjax.runs.deployed import predict
from tests import helpers
from tests.runs.test_resume import unfinish

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    """The release's folder. The working directory is a copy of it."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))
    return request.param


def test_model_folders_give_the_logits_that_they_gave(stored):
    expected = {f"run/{path.stem}": path for path in Path("run/predictions").iterdir()}
    assert len(expected) == 3
    for model, logits in (expected | {"resnet8": "resnet8-logits.npy"}).items():
        found = kdjax.load(model)(np.load("data.npz")["x_test"])
        np.testing.assert_allclose(found, np.load(logits), atol=1e-5)
    assert kdjax.load("run/student").class_names == ["red", "green", "blue"]


def assert_keeps(summary, stored):
    """Entries may gain keys, and the baseline takes the student's latency."""
    before = json.loads(stored.read_text())
    del before["baseline"]["latency_ms"]
    for role, entry in before.items():
        assert entry.items() <= summary[role].items()


def test_a_finished_run_is_not_trained_again(stored, capsys):
    assert not Path("run/report.html").exists()
    for _ in range(2):
        assert_keeps(summary := kdjax.distill("run/config.yaml"), stored / "run/summary.json")
        assert "nothing was trained" in capsys.readouterr().out
    assert helpers.rows("run") == helpers.rows(stored / "run")
    assert (Path("run/report.html").exists(), summary["student"]["verdict"]) == (
        True,
        "unconfirmed",
    )
    assert kdjax.distill("run/config.yaml", ["confirm=true"])["student"]["verdict"] == "unclear"


def test_a_run_continues_from_its_checkpoint(stored, capsys):
    newest, _ = unfinish(Path("run"))
    shutil.rmtree(newest)
    kdjax.distill("run/config.yaml")
    assert "Resuming student after step 5" in capsys.readouterr().out
    chex.assert_trees_all_close(helpers.weights("run"), helpers.weights(stored / "run"), atol=1e-4)


def test_a_finished_sweep_keeps_its_ranking(stored):
    Path("sweep/ranking.csv").unlink()
    assert sweep.main(["--config", "sweep/config.yaml"]) == 0
    for name in ("ranking.csv", "best.yaml"):
        assert Path("sweep", name).read_text() == (stored / "sweep" / name).read_text()
    assert_keeps(json.loads(Path("sweep/summary.json").read_text()), stored / "sweep/summary.json")


@pytest.mark.parametrize("kind", ["table", "texts", "language"])
@pytest.mark.parametrize("stored", RELEASES[1:], ids=lambda path: path.name, indirect=True)
def test_other_kinds_of_run_open_and_resume(stored, kind, capsys):
    inputs, outputs = json.loads(Path("other-kinds.json").read_text())[kind].values()
    np.testing.assert_allclose(kdjax.load(f"{kind}/student")(inputs), outputs, atol=1e-4)
    kdjax.distill(f"{kind}/config.yaml")
    assert "nothing was trained" in capsys.readouterr().out
    shutil.rmtree(unfinish(Path(kind))[0])
    student = kdjax.distill(f"{kind}/config.yaml").load()
    assert "Resuming student after step" in capsys.readouterr().out
    np.testing.assert_allclose(student(inputs), outputs, atol=1e-2)


@pytest.fixture
def cases(tmp_path, monkeypatch):
    """Runs whose data 0.1.0 read or trained on in another way than today's release would.

    `deep` has 12-bit images, a held-out tenth, unlabelled images and a CNN under Muon, and lacks
    its last checkpoints. `flat` has flattened images.
    """
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "cases-0.1.0", tmp_path / "copy"))


def test_runs_whose_rules_have_changed_open(cases, capsys):
    for run in ("flat", "deep"):
        before = json.loads(Path(run, "summary.json").read_text())["student"]
        assert before.items() <= kdjax.distill(f"{run}/config.yaml")["student"].items()
    assert "part-empty batches" in capsys.readouterr().out
    expected = json.loads(Path("predictions.json").read_text())
    found = predict("deep/teacher", ["images/0"], None)
    assert [row["probability"] for row in found] == pytest.approx(
        [row["probability"] for row in expected], abs=1e-4
    )


def test_and_they_resume(cases, capsys):
    Path("deep/summary.json").unlink()
    summary, printed = kdjax.distill("deep/config.yaml"), capsys.readouterr().out
    assert "Resuming teacher after step 18" in printed
    assert "Resuming student after step 11" in printed
    assert [summary[role]["epochs"] for role in ("teacher", "student")] == [4, 2]


def test_a_resnet26_of_version_1_is_still_the_narrow_one(tmp_path):
    model_folder.save(narrow := helpers.predictor("cifar_resnet26"), tmp_path / "m")
    file = tmp_path / "m/model.json"
    changes = {"format_version": 1, "model": "resnet26"}
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    assert kdjax.load(tmp_path / "m").model.parameters == narrow.model.parameters < 400_000
