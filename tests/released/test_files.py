"""Runs that 0.2.0 started keep its reading of files.

`parquet/` has ClassLabel columns, the label -1, a column of lists, and the files `eval` and
`test_predictions`. `quotes.tsv` has stray quotes, and `images/` has an `eval` directory.
"""

import json
import shutil
from pathlib import Path

import chex
import pytest

import kdjax
from kdjax.config.schema import DataConfig
from kdjax.data.sources import read_source
from kdjax.runs.deployed import predict
from kdjax.tasks import find_task
from tests import helpers
from tests.runs.test_resume import unfinish

STORED = Path(__file__).parent / "cases-0.2.0/files"
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def working_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def test_a_run_on_parquet_files_resumes(capsys):
    shutil.rmtree(unfinish(Path("run"))[0])
    student = kdjax.distill("run/config.yaml").load()
    assert "Resuming student after step" in capsys.readouterr().out
    assert student.class_names == ["-1", "0", "1", "2"]
    chex.assert_trees_all_close(helpers.weights("run"), helpers.weights(STORED / "run"), atol=1e-4)


def test_its_model_predicts_as_it_did():
    predictions = predict("run/student", ["parquet/test.parquet"], None)
    for prediction, expected in zip(predictions, EXPECTED["predictions"], strict=True):
        assert prediction == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("source", EXPECTED["fingerprints"])
def test_only_old_runs_keep_the_old_examples(source):
    def compute_fingerprints(run_version):
        config = DataConfig(source=source).with_run_version(run_version)
        splits = read_source(config, find_task("classification")).splits
        return {name: split.fingerprint for name, split in splits.items()}

    assert compute_fingerprints(2) == EXPECTED["fingerprints"][source] != compute_fingerprints(3)
