"""Multi-label classification and regression, from the data to the exported model."""

import csv
import json
import re

import chex
import hypothesis
import numpy as np
import onnxruntime
import pytest
from hypothesis import strategies as st
from sklearn import metrics

import kdjax
from kdjax import KdjaxError, sweep
from kdjax.data.arrays import read_demo
from kdjax.runs import deployed, evaluation, exporting
from kdjax.tasks.multilabel import Multilabel
from kdjax.tasks.regression import Regression
from tests import helpers

LABELS = {
    "multilabel": lambda y: np.stack([y % 2 == 0, y > 4, np.isin(y, (0, 6, 8, 9))], 1),
    "regression": lambda y: np.stack([1e4 + 100.0 * y, (y % 2) / 1000], 1),
}
NAMES = {"multilabel": ["even", "large", "<b>loop</b>"], "regression": ["price", "parity"]}


def relabelled(task, arrays):
    labels = {name: LABELS[task](y) for name, y in arrays.items() if name[0] == "y"}
    return arrays | labels | {"class_names": np.array(NAMES[task])}


@pytest.fixture(scope="module", params=LABELS)
def job(request, tmp_path_factory):
    """A teacher that has had every label, and a config that gives its student 100."""
    root, task = tmp_path_factory.mktemp("job"), request.param
    np.savez(root / "data.npz", **relabelled(task, read_demo()))
    train = {"epochs": 10, "learning_rate": 3e-3, "schedule": "cosine"}
    config = {
        "task": task,
        "data": {"source": str(root / "data.npz")},
        "teacher": {"model": "mlp", "train": train},
        "student": {"model": "mlp", "options": {"hidden": [32]}},
        "loss": {"hard_weight": 0.1, "temperature": 1},
        "train": train,
    }
    kdjax.distill(config, ["train.epochs=1"], workdir=root / "first", baseline=False)
    config["data"]["labelled"] = 100
    return config | {"teacher": {"weights": str(root / "first/teacher")}}


def test_from_training_to_onnx(job, tmp_path):
    summary, data = (
        kdjax.distill(job, workdir=tmp_path / "run"),
        dict(np.load(job["data"]["source"])),
    )
    student, folder = summary["student"], str(tmp_path / "run/student")
    assert student["verdict"] == "helped"
    assert 0.5 < student["share_of_lead"] < 1.1
    outputs, y = np.array(kdjax.load(folder)(data["x_test"])), data["y_test"]
    if job["task"] == "regression":
        assert student["test_r2"] == pytest.approx(metrics.r2_score(y, outputs), abs=1e-4)
        assert student["test_rmse"] < summary["baseline"]["test_rmse"]
    else:
        assert student["test_macro_f1"] == pytest.approx(
            metrics.f1_score(y, outputs > 0, average="macro")
        )
    scored = evaluation.evaluate(folder, job["data"]["source"], None)
    assert scored == pytest.approx(
        {k: v for k, v in student.items() if "test" in k} | {"examples": 1000}
    )

    exporting.export(folder, "onnx", str(tmp_path / "m.onnx"), None)
    (exported,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(
        None, {"inputs": data["x_test"][..., None]}
    )
    np.testing.assert_allclose(exported, outputs, rtol=1e-4, atol=1e-4)
    helpers.write_images(tmp_path / "images", data["x_test"][:1], [0])
    (line,) = deployed.predict(folder, [str(tmp_path / "images")], None)
    if job["task"] == "regression":
        values = [*json.loads(json.dumps(line))["values"].values()]
        assert (abs(values - outputs[0]) < 1e-4 * outputs.std(0)).all()
    else:
        assert sorted(line["classes"]) == sorted(np.array(NAMES["multilabel"])[outputs[0] > 0])

    page = (tmp_path / "run/report.html").read_text()
    assert NAMES[job["task"]][0] in page
    assert not re.search(r"<b>loop|\bnan\b", page)


def test_a_sweep_ranks_the_best_first_with_mixup(job, tmp_path):
    file = helpers.saved(job | {"confirm": False}, tmp_path / "c.yaml")
    changes = [
        f"workdir={tmp_path}/sweep",
        "data.labelled=500",
        "train.epochs=4",
        "train.augment.mixup=0.2",
    ]
    assert sweep.main(["--config", str(file), *changes]) == 0
    rows = list(csv.DictReader((tmp_path / "sweep/ranking.csv").read_text().splitlines()))
    scores = [float(row["validation_mean"]) for row in rows if row["status"] == "finished"]
    assert scores == sorted(scores, reverse=job["task"] == "multilabel")
    assert ("loss.temperature" in rows[0]) == (job["task"] == "multilabel")


def test_a_teacher_with_its_columns_in_another_order_is_seen(job, tmp_path):
    data = np.load(job["data"]["source"])
    np.save(
        tmp_path / "z.npy",
        np.array(kdjax.load(job["teacher"]["weights"])(data["x_train"]))[:, ::-1],
    )
    with pytest.raises(KdjaxError, match="another order"):
        kdjax.distill(job, teacher={"logits": tmp_path / "z.npy"}, workdir=tmp_path / "run")


def test_regression_does_not_depend_on_the_units(arrays, tmp_path):
    def weights(name, scale, shift):
        data = {key: x * scale + shift if key[0] == "y" else x for key, x in arrays.items()}
        train = {"epochs": 3, "optimizer": "sgd", "learning_rate": 0.003}
        small = {"model": "mlp", "options": {"hidden": [16]}}
        sections = {"teacher": small | {"train": train}, "student": small, "train": train}
        kdjax.distill(
            task="regression", data=data, baseline=False, workdir=tmp_path / name, **sections
        )
        return helpers.weights(tmp_path / name)

    chex.assert_trees_all_close(weights("a", 1.0, 0), weights("b", 1e4, -3e4), atol=1e-4)


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        ("regresion", [], "did you mean regression"),
        ("multilabel", [], "not all 0s and 1s"),
        ("regression", ["metric=accuracy"], "no metric accuracy"),
        ("regression", ["loss.soft=dkd"], "there is no loss dkd"),
        ("regression", ["loss.label_smoothing=0.1"], "no classes or logits"),
    ],
)
def test_what_does_not_suit_a_task_is_refused(task, changes, message, config):
    with pytest.raises(KdjaxError, match=message):
        kdjax.distill(config, changes, task=task, teacher="mlp")


def test_a_classifier_does_not_teach_regression(config):
    with pytest.raises(
        KdjaxError, match=r"has task=classification, but the run has task=regression"
    ):
        kdjax.distill(config, task="regression")


@hypothesis.given(st.integers(0, 99), st.integers(2, 4))
def test_the_metrics_are_scikit_learns(seed, width):
    random, names = np.random.default_rng(seed), tuple("abcd"[:width])
    y, guess = random.standard_normal((2, 30, width))
    assert [*Regression(names, (0,), (1,)).measure(guess, y).values()] == pytest.approx(
        [
            f(y, guess)
            for f in (
                metrics.root_mean_squared_error,
                metrics.mean_absolute_error,
                metrics.r2_score,
            )
        ]
    )
    y, guess = y > 0, guess > 0
    f1 = [metrics.f1_score(y, guess, average=kind) for kind in ("macro", "micro")]
    assert [*Multilabel(names).measure(guess, y * 1).values()] == pytest.approx(
        [*f1, metrics.accuracy_score(y, guess)]
    )
