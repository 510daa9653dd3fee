"""Table runs that 0.2.0 stored keep its reading of columns, its splits and its fingerprints.

`table.csv` has decimal commas, dates, Unix times, a category of one row, and floats in
`body_mass_index`. 0.2.0 made `trained` from it, `given` with that run's teacher as its weights,
and `estimator` with a `Threshold` as its teacher. `outputs.npy` has the outputs of
`trained/student` for every row.
"""

import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pandas as pd
import pytest

import kdjax
from kdjax.config.schema import DataConfig, TeacherConfig
from kdjax.formats.pretrained import prepare_predictor
from tests import helpers
from tests.runs.test_resume import unfinish

STORED = Path(__file__).parent / "cases-0.2.0/columns"


class Threshold:
    def predict_proba(self, rows):
        is_heavy = rows[:, 0].astype(float) > 70
        return np.where(is_heavy[:, None], [0.1, 0.9], [0.9, 0.1])


@pytest.fixture(autouse=True)
def working_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def test_a_model_gives_the_outputs_that_it_gave():
    rows = pd.read_csv("table.csv", sep=";", dtype=str)
    outputs = kdjax.load("trained/student")(rows)
    np.testing.assert_allclose(outputs, np.load("outputs.npy"), atol=1e-5)


@pytest.mark.parametrize("run", ["trained", "given", "estimator"])
def test_a_run_resumes_with_its_own_columns_and_splits(run, capsys):
    shutil.rmtree(unfinish(Path(run))[0])
    objects = {"teacher": Threshold()} if run == "estimator" else {}
    summary = kdjax.distill(f"{run}/config.yaml", **objects)
    assert "Resuming student after step" in capsys.readouterr().out
    chex.assert_trees_all_close(helpers.weights(run), helpers.weights(STORED / run), atol=1e-4)
    expected = json.loads((STORED / run / "summary.json").read_text())
    assert summary["student"]["test_accuracy"] == expected["student"]["test_accuracy"]


def test_its_teacher_teaches_a_new_run():
    data = helpers.open_dataset(DataConfig(source="table.csv"))
    teacher = prepare_predictor(TeacherConfig(weights="trained/student"), data, 0, False)
    outputs = teacher.logits(data.train.source.examples)
    # 0.2.0 rounded the Unix times to float32.
    np.testing.assert_allclose(outputs, np.load("outputs.npy"), atol=1e-3)
