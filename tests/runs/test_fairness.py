"""The baseline is the best that could be done without a teacher."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import kdjax
from kdjax.data.arrays import read_demo
from kdjax.data.batching import PADDING, epoch_batches
from kdjax.runs.members import baseline_of
from kdjax.runs.planner import Planner
from tests import helpers

SGD = {"optimizer": "sgd", "learning_rate": 0.05, "batch_size": 128}
MLP = {"model": "mlp", "options": {"hidden": [32]}}


@hypothesis.given(st.integers(1, 300), st.integers(0, 3000), st.integers(2, 200))
def test_batches_are_even_and_none_has_only_a_label_or_two(labels, unlabelled, size):
    labelled = np.random.default_rng(0).permutation(labels + unlabelled) < labels
    batches = epoch_batches(0, 1, labelled, len(labelled), size)
    real = batches != PADDING
    assert real.sum() == len(labelled)
    assert np.ptp(real.sum(1)) <= 1
    assert ((labelled[batches] & real).sum(1) >= np.minimum(real.sum(1) // 2, min(labels, 8))).all()
    times = np.bincount(batches[real], minlength=len(labelled))
    assert np.ptp(times[labelled]) <= 1
    assert times[~labelled].max(initial=0) <= 1
    assert unlabelled or (times == 1).all()


def test_a_twin_teacher_and_many_unlabelled_rows_show_no_effect(config, shared, tmp_path):
    mnist = dict(np.load(shared / "mnist.npz"))
    few = {name: mnist[name][:200] for name in ("x_train", "y_train")}
    np.savez(tmp_path / "d.npz", **mnist | few, x_unlabelled=mnist["x_train"][200:20_200])
    config |= {
        "baseline": True,
        "confirm": "auto",
        "data": {"source": str(tmp_path / "d.npz")},
        "teacher": MLP | {"train": SGD | {"epochs": 2}},
        "student": MLP,
        "train": SGD | {"epochs": 2},
    }
    summary = kdjax.distill(config)
    assert summary["baseline"]["test_accuracy"] == pytest.approx(0.76, abs=0.03)
    assert summary["student"]["verdict"] == "unclear"


def test_a_teacher_trains_as_well_with_unlabelled_rows_as_without(config, arrays, tmp_path):
    few = arrays | {name: arrays[name][:128] for name in ("x_train", "y_train")}
    config["teacher"] = MLP | {"train": SGD | {"steps": 60, "batch_size": 32}}
    scores = []
    for extra in ({}, {"x_unlabelled": read_demo()["x_train"]}):
        np.savez(tmp_path / "d.npz", **few, **extra)
        changes = [f"data.source={tmp_path}/d.npz", f"workdir={tmp_path}/run{len(extra)}"]
        scores.append(kdjax.distill(config, changes)["teacher"]["test_accuracy"])
    assert scores[1] == pytest.approx(scores[0], abs=0.04)


def test_a_teacher_whose_weight_comes_to_nothing_gets_no_credit(config):
    changes = ["baseline=true", "confirm=true", "loss.hard_weight=1", "data.labelled=50"]
    student = kdjax.distill(config, changes)["student"]
    assert (student["verdict"], student["gap"]) == ("unclear", 0)


def test_the_baseline_has_the_students_steps_and_a_new_view_each_time(config, tmp_path):
    changes = ["data.labelled=50", "train.augment={shift: 3, views: 1}"]
    planner = Planner(kdjax.load_config(config, changes))
    setup = planner.setup(planner.config, tmp_path)
    student = planner.stage("student", planner.config, setup)
    baseline = planner.stage("baseline", baseline_of(planner.config, student.data), setup)
    assert baseline.timetable.steps_per_epoch == student.timetable.steps_per_epoch == 19
    loader = baseline.loader()
    assert loader.split.labelled.all()
    assert loader.augment.distinct_views is None
    assert (
        len(np.unique(loader.view(0).shift[loader.split.rows == loader.split.rows[0]], axis=0)) > 5
    )


@pytest.mark.parametrize(
    ("student", "train", "rows"),
    [
        (MLP, SGD | {"epochs": 3}, 3840),
        ({"model": "tests.own_code:NormedMLP"}, {"epochs": 5, "learning_rate": 0.01}, 1024),
    ],
)
def test_one_more_row_changes_little(student, train, rows, config, tmp_path):
    demo, order = read_demo(), np.random.default_rng(0).permutation(4000)
    config |= {"student": student, "train": train, "loss": {"hard_weight": 1, "soft_weight": 0}}
    scores = []
    for count in (rows, rows + 1):
        some = {name: demo[name][order[:count]] for name in ("x_train", "y_train")}
        np.savez(tmp_path / "d.npz", **demo | some)
        changes = [f"data.source={tmp_path}/d.npz", f"workdir={tmp_path}/{count}"]
        scores.append(kdjax.distill(config, changes)["student"]["test_accuracy"])
    assert scores[1] == pytest.approx(scores[0], abs=0.015)


def test_a_pretrained_student_must_beat_its_own_features_under_a_new_head(config, tmp_path):
    kdjax.distill(
        config, ["student={model: resnet8}", f"workdir={tmp_path}/first", "train.epochs=3"]
    )
    changes = [
        f"student={{weights: {tmp_path}/first/student}}",
        "train.learning_rate=1",
        "train.epochs=1",
    ]
    summary = kdjax.distill(config, [*changes, "baseline=true"])
    head, whole, student = (
        summary[x]["test_accuracy"] for x in ("head_only", "baseline", "student")
    )
    assert head > whole and summary["student"]["gap"] == pytest.approx(student - head)
    kept = [helpers.weights(tmp_path / "first"), helpers.weights(tmp_path / "run", "head_only")]
    assert {name for name in kept[0] if (kept[0][name] != kept[1][name]).any()} == {
        "fc.weight",
        "fc.bias",
    }
