"""Runs of 0.2.0 keep the tokens that it gave them, where transformers gives others.

In `texts`, the checkpoint has added_tokens.json and `truncation_side: left`. In `chat`, the
records have `tools` and `weight`, many prompts are too long, some test records are training
records too, and the template tests `strftime_now is defined`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import kdjax
from kdjax.runs.evaluation import data_named, read_evaluation_data
from tests.runs.test_resume import unfinish


@pytest.mark.parametrize("run", ["texts", "chat"])
def test_a_run_opens_and_resumes_with_its_own_tokens(run, tmp_path, monkeypatch, capsys):
    cases = Path(__file__).parent / "cases-0.2.0/text"
    monkeypatch.chdir(shutil.copytree(cases, tmp_path / "copy"))
    inputs, outputs = json.loads(Path("expected.json").read_text())[run].values()
    np.testing.assert_allclose(kdjax.load(f"{run}/student")(inputs), outputs, atol=1e-4)
    kdjax.distill(f"{run}/config.yaml")
    assert "nothing was trained" in capsys.readouterr().out
    shutil.rmtree(unfinish(Path(run))[0])
    student = kdjax.distill(f"{run}/config.yaml").load()
    assert "Resuming student after step" in capsys.readouterr().out
    np.testing.assert_allclose(student(inputs), outputs, atol=1e-3)


def test_evaluate_leaves_out_the_documents_that_a_stored_model_was_trained_on():
    release = Path(__file__).parent / "0.2.0"
    directory, data = release / "language/student", data_named(str(release / "language.jsonl"))
    split, seen_count, is_test = read_evaluation_data(directory, kdjax.load(directory), data)
    assert is_test
    assert seen_count == len(np.load(release / "language/student/trained_on.npy")) > 0
    assert len(split.packed_from) == 60 - seen_count
