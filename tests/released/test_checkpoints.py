"""Runs that 0.2.0 started keep its reading of their teachers' and students' checkpoints."""

import shutil
from pathlib import Path

import chex
import pytest
from huggingface_hub import constants

import kdjax
from tests import helpers

STORED = Path(__file__).parent / "cases-0.2.0/checkpoints"


@pytest.fixture(autouse=True)
def in_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "copy/inputs/hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("name", ["unsorted", "tokens", "llama", "timm", "vit"])
def test_a_run_opens_with_the_same_teacher_and_starting_weights(name, capsys):
    """A run is refused if the fingerprint of either has changed."""
    kdjax.distill(f"{name}/config.yaml")
    assert "nothing was trained" in capsys.readouterr().out


def test_a_student_that_is_trained_again_starts_from_the_unsorted_head():
    shutil.rmtree("unsorted/student")
    kdjax.distill("unsorted/config.yaml")
    expected = helpers.weights(STORED / "unsorted")
    actual = helpers.weights("unsorted")
    chex.assert_trees_all_close(actual["head.weight"], expected["head.weight"], atol=1e-3)
