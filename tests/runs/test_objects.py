"""`kdjax.distill` with objects and no files."""

import copy
import functools
import json

import chex
import jax
import numpy as np
import pandas as pd
import pytest
import torch
from flax import linen, nnx
from sklearn import datasets, ensemble, linear_model

import kdjax
from kdjax import KdjaxError
from kdjax.data.arrays import read_demo
from tests import helpers, own_code

QUICK = {"baseline": False, "train": {"epochs": 2, "optimizer": "sgd", "learning_rate": 0.003}}
SMALL = {"model": "mlp", "options": {"hidden": [8]}}


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def linear():
    """A teacher for flat digits from 0 to 1."""
    demo = read_demo()
    return linear_model.LogisticRegression(C=0.05).fit(
        demo["x_train"].reshape(-1, 784) / 255, demo["y_train"]
    )


class Nnx(nnx.Module):
    def __init__(self, fitted):
        self.head = nnx.Linear(784, 10, rngs=nnx.Rngs(0))
        self.head.kernel[...], self.head.bias[...] = (
            np.float32(fitted.coef_.T),
            np.float32(fitted.intercept_),
        )

    def __call__(self, x):
        return self.head(x.reshape(len(x), -1)), {"pixels": x.reshape(len(x), -1)[:, :5]}


def twins(fitted):
    weight, bias = np.float32(fitted.coef_), np.float32(fitted.intercept_)
    module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Dropout(), torch.nn.Linear(784, 10))
    module[2].load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
    bound = linen.Dense(10).bind({"params": {"kernel": weight.T, "bias": bias}})
    return [Nnx(fitted), module, bound]


def test_every_kind_of_teacher_gives_one_student_and_is_left_as_it_was(linear, arrays):
    data = {name: x.reshape(-1, 784) / 255 if name[0] == "x" else x for name, x in arrays.items()}
    teachers = [linear, *twins(linear)]
    runs = [kdjax.distill(data=data, teacher=one, student=SMALL, **QUICK) for one in teachers]
    assert [run.workdir.name for run in runs] == ["run-1", "run-2", "run-3", "run-4"]
    for run in runs:
        assert run["teacher"]["test_accuracy"] == linear.score(data["x_test"], data["y_test"])
        chex.assert_trees_all_close(
            helpers.weights(run.workdir), helpers.weights(runs[0].workdir), atol=1e-4
        )
    assert teachers[2].training


def test_a_teacher_gets_images_in_the_layout_and_scale_that_they_were_given_in():
    x = helpers.images(40, (3, 6, 5)) / np.float32(255)
    seen = []

    class Spy:
        def predict_proba(self, inputs):
            seen.append(inputs)
            return np.eye(2)[(inputs[:, 0, 0, 0] > 0.5) * 1]

    y = (x[:, 0, 0, 0] > 0.5) * 1
    kdjax.distill(
        data={"x_train": x[:30], "y_train": y[:30], "x_test": x[30:], "y_test": y[30:]},
        teacher=Spy(),
        student=SMALL,
        **QUICK,
    )
    np.testing.assert_allclose(np.concatenate(seen), x, atol=1e-6)


def test_a_refitted_teacher_is_not_served_from_the_cache(linear, arrays):
    data = {name: x.reshape(-1, 784) / 255 if name[0] == "x" else x for name, x in arrays.items()}
    fitted = copy.deepcopy(linear)
    run = functools.partial(kdjax.distill, data=data, teacher=fitted, student=SMALL, **QUICK)
    first = run(workdir="a")
    assert run(workdir="a") == first
    fitted.fit(data["x_train"][:50], data["y_train"][:50])
    assert run(workdir="b")["teacher"]["test_accuracy"] < first["teacher"]["test_accuracy"] - 0.1
    with pytest.raises(KdjaxError, match="the teacher is not the same"):
        run(workdir="a")


@pytest.mark.parametrize(
    "student",
    [
        own_code.NnxNet,
        own_code.LinenNet,
        own_code.LinenNet(10),
        own_code.NnxNet((28, 28, 1), 10, nnx.Rngs(3), dropout=0.1),
        lambda rngs: own_code.NormedMLP(10, rngs),
        functools.partial(own_code.NnxNet, width=4),
        {"model": own_code.NnxNet, "options": {"width": 4}},
        "mlp",
    ],
    ids=["nnx class", "linen class", "linen", "nnx", "lambda", "partial", "section", "name"],
)
def test_every_kind_of_student(student, arrays, teacher):
    before = (
        jax.tree.map(np.array, nnx.state(student, nnx.Param))
        if isinstance(student, nnx.Module)
        else None
    )
    train = {"epochs": 4, "batch_size": 32, "learning_rate": 3e-3}
    summary = kdjax.distill(
        data=arrays, teacher=teacher, student=student, train=train, baseline=False
    )
    answers = summary.load()(arrays["x_test"]).argmax(-1)
    assert (
        summary["student"]["test_accuracy"] == np.mean(np.array(answers) == arrays["y_test"]) > 0.6
    )
    if before:
        chex.assert_trees_all_equal(before, jax.tree.map(np.array, nnx.state(student, nnx.Param)))


def test_a_class_is_trained_first_and_a_loaded_model_teaches_as_it_is(arrays, teacher):
    section = {"model": own_code.NormedMLP, "train": {"epochs": 5, "learning_rate": 0.01}}
    assert (
        kdjax.distill(data=arrays, teacher=section, student=SMALL, **QUICK)["teacher"]["epochs"]
        == 5
    )
    runs = [
        kdjax.distill(data=arrays, teacher=one, student=SMALL, **QUICK)
        for one in (teacher, kdjax.load(teacher))
    ]
    chex.assert_trees_all_equal(*(helpers.weights(run.workdir) for run in runs))


def test_tables_text_labels_and_the_result_in_a_notebook(capsys):
    wine = datasets.load_wine(as_frame=True)
    x, y = wine.data, pd.Series(np.array(["z", "<i>", "a"])[wine.target], dtype=object)
    data = {
        "x_train": x[::2],
        "y_train": y[::2],
        "x_test": x[1::2],
        "y_test": y[1::2],
        "classes": ["z", "a", "<i>"],
    }
    forest = ensemble.RandomForestClassifier(20, random_state=0).fit(x[::2], y[::2])
    summary = kdjax.distill("digits", data=data, teacher=forest, confirm=False, train={"epochs": 1})
    assert summary["teacher"]["test_accuracy"] == forest.score(x[1::2], y[1::2])
    assert "confirm=True" in capsys.readouterr().out
    assert (
        summary
        == json.loads((summary.workdir / "summary.json").read_text())
        == copy.deepcopy(summary)
    )
    assert "<table>" in summary._repr_html_()
    assert "Unconfirmed" in summary._repr_html_()
    assert "<i>" not in summary._repr_html_()

    with pytest.raises(KdjaxError, match="passed from Python"):
        kdjax.distill(summary.workdir / "config.yaml")
    with pytest.raises(KdjaxError, match="x_test must have the columns alcohol"):
        kdjax.distill("digits", data=data | {"x_test": x[x.columns[::-1]][1::2]}, teacher=forest)


def test_a_forest_teaches_several_labels():
    x, y = datasets.make_multilabel_classification(300, random_state=0)
    forest = ensemble.RandomForestClassifier(20, random_state=0).fit(x[:200], y[:200])
    data = {"x_train": x[:200], "y_train": y[:200], "x_test": x[200:], "y_test": y[200:]}
    summary = kdjax.distill(task="multilabel", data=data, teacher=forest, student=SMALL, **QUICK)
    assert summary["teacher"]["test_accuracy"] == forest.score(x[200:], y[200:])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher": object()}, "has no predict_proba"),
        ({"teacher": linear_model.LogisticRegression()}, "not fitted yet"),
        ({"student": torch.nn.Linear(1, 1)}, "pass a Flax module"),
        ({"data": [1, 2]}, "a dict with x_train"),
        ({"teacher": torch.nn.Linear(5, 10)}, r"cannot use object:Linear on float32\(2, 28, 28\)"),
        ({"trian": {}}, "did you mean train"),
    ],
)
def test_what_cannot_be_used_is_named(changes, message, arrays, teacher, tmp_path):
    with pytest.raises(KdjaxError, match=message):
        kdjax.distill(**{"data": arrays, "teacher": teacher, "student": "mlp"} | changes)
    assert not list(tmp_path.iterdir())
