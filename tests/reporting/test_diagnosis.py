"""Each symptom is provoked by a real run."""

import re
import shlex

import numpy as np
import pytest

import kdjax
from kdjax.tasks import Task
from kdjax.training.schedule import Timetable

SYMPTOMS = {
    "below": "The student is below its baseline",
    "flat": "The loss falls but accuracy does not rise",
    "slow": "Slow convergence, no better than the baseline",
    "overfit": "The student overfits",
    "stall": "A quick start, then a stall",
    "scale": "The feature loss starts above 10",
}


@pytest.fixture
def findings(config, capsys, tmp_path):
    def run(*overrides):
        kdjax.distill(config | {"baseline": True}, ["train.epochs=12", *overrides])
        printed, page = capsys.readouterr().out, (tmp_path / "run/report.html").read_text()
        found = {name for name, symptom in SYMPTOMS.items() if symptom in printed}
        assert found == {name for name, symptom in SYMPTOMS.items() if symptom in page}
        advice = [shlex.split(line) for line in re.findall("Try: (.*)", printed)]
        assert len(advice) == len(found)
        for changes in advice:  # each gives a config that can train
            changed = kdjax.load_config(config, [*overrides, *changes])
            Timetable(changed.train, changed.loss, 10)
        print(printed)
        return found

    return run


@pytest.fixture
def poor_teacher(teacher, arrays, tmp_path):
    """The settings for a teacher that never answers 4, 5, 8 or 9."""
    logits = np.array(kdjax.load(teacher)(arrays["x_train"]))
    logits[:, [4, 5, 8, 9]] = logits.min(1, keepdims=True)
    np.save(tmp_path / "poor.npy", logits)
    return [f"teacher={{logits: {tmp_path}/poor.npy}}", "loss.hard_weight=0"]


def test_a_healthy_run_gets_none(findings):
    assert not findings(
        "data.source=demo",
        "train.schedule=cosine",
        "train.learning_rate=0.01",
        "loss.hard_weight=0.2",
    )


def test_a_student_that_inherits_errors(findings, poor_teacher):
    assert "below" in findings(*poor_teacher)


def test_a_temperature_so_high_that_only_the_loss_improves(findings, poor_teacher):
    assert "flat" in findings(
        *poor_teacher, "loss.temperature=30", "train.epochs=40", "train.learning_rate=0.01"
    )


def test_slow_convergence(findings):
    assert findings("loss.temperature=1", "train.learning_rate=4e-5") == {"slow"}


def test_overfitting(findings):
    assert findings("loss.hard_weight=0.99", "train.epochs=40") == {"overfit"}


def test_a_stall_under_too_much_soft_weight(findings, poor_teacher):
    assert "stall" in findings(
        *poor_teacher, "loss.temperature=1", "train.epochs=24", "train.learning_rate=4e-4"
    )


def test_features_of_another_scale(findings):
    features = "loss.features=[{student: hidden1, teacher: hidden2, loss: fitnet}]"
    assert "scale" in findings(features, "loss.feature_weight=0.1")


def test_advice_beside_a_large_feature_weight(findings):
    features = "loss.features=[{student: hidden1, teacher: hidden2, loss: fitnet}]"
    assert "below" in findings(
        features, "loss.feature_weight=100", "loss.soft_weight=0", "loss.hard_weight=0"
    )


def test_the_margin_is_that_of_the_split_that_is_read(findings, monkeypatch):
    sizes, standard_error = set(), Task.standard_error

    def noting(task, metric, score, labels):
        sizes.add(len(labels))
        return standard_error(task, metric, score, labels)

    monkeypatch.setattr(Task, "standard_error", noting)
    findings("data.validation=100")
    assert sizes == {100}
