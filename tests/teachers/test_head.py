import numpy as np
import pytest
import torch
from scipy import special
from sklearn.linear_model import LogisticRegression

import kdjax
from kdjax import KdjaxError
from kdjax.formats.model_folder import save
from kdjax.formats.onnx import to_onnx, write_onnx
from kdjax.teachers import targets
from kdjax.teachers.linear_head import fit_head
from tests import helpers


def fitted(count, signal, seed=0):
    random = np.random.default_rng(seed)
    y = np.arange(count + 4000) % 4
    x = (50 + signal * np.eye(4, 60)[y] + random.normal(size=(len(y), 60))).astype(np.float32)
    data = helpers.dataset(
        {"x_train": x[:count], "y_train": y[:count], "x_test": x[count:], "y_test": y[count:]}
    )
    head = fit_head(x[:count], data.train, data.task, ())
    return head, x, y, special.softmax(x[count:] @ head.weight.T + head.bias, axis=1)


@pytest.mark.parametrize("signal", [0, 1.5, 3])
def test_the_head_is_as_sure_as_it_is_right(signal):
    head, _, y, found = fitted(200, signal)
    accuracy = np.mean(found.argmax(1) == y[200:])
    assert found.max(1).mean() == pytest.approx(accuracy, abs=0.07)
    assert head.facts["cross_validated_accuracy"] == pytest.approx(accuracy, abs=0.08)


def test_it_is_scikit_learns_logistic_regression_at_its_penalty():
    head, x, y, found = fitted(200, 1.5)
    x = (x - x[:200].mean(0)) / np.sqrt(x[:200].var(0).sum())
    theirs = LogisticRegression(C=1 / head.facts["head_penalty"], tol=1e-8).fit(x[:200], y[:200])
    assert np.mean(found.argmax(1) == theirs.predict(x[200:])) > 0.995


@pytest.fixture
def letters(config, arrays):
    """Three classes that the teacher of digits never saw."""
    relabelled = {name: np.array([*"abc"])[y % 3] for name, y in arrays.items() if name[0] == "y"}
    return config | {"data": arrays | relabelled}


def test_a_built_in_teacher_is_saved_with_its_head_and_runs_once(
    letters, arrays, tmp_path, monkeypatch
):
    save(helpers.predictor("resnet8", (28, 28, 1), seed=77), tmp_path / "random")
    passes, original = [], targets.outputs_in_order
    monkeypatch.setattr(
        targets,
        "outputs_in_order",
        lambda *given: passes.append(len(given[1].split)) or original(*given),
    )
    train = letters["train"] | {"augment": {"shift": 2, "student_only": True}}
    teacher = {"weights": str(tmp_path / "random"), "finetune": "head"}
    summary = kdjax.distill(**letters | {"teacher": teacher, "train": train})
    assert sorted(passes) in ([301, 603], [])  # or an earlier run of the tests left them cached
    saved = kdjax.load(tmp_path / "run/teacher")
    assert saved.class_names == [*"abc"] and summary["teacher"]["test_accuracy"] > 0.45
    np.testing.assert_allclose(
        saved(arrays["x_test"]), np.load(tmp_path / "run/predictions/teacher.npy"), atol=2e-3
    )


def test_onnx_and_pytorch_teachers_get_the_head_that_the_flax_one_does(letters, teacher, tmp_path):
    flax = kdjax.load(teacher)
    write_onnx(to_onnx(flax), tmp_path / "t.onnx")
    module = torch.nn.Sequential(torch.nn.Flatten())
    for number in 1, 2, 3:
        weight, bias = (
            torch.tensor(flax.variables.params[f"fc{number}.{x}"]) for x in ("weight", "bias")
        )
        module.append(layer := torch.nn.Linear(*weight.shape[::-1]))
        layer.load_state_dict({"weight": weight, "bias": bias})
        module.append(torch.nn.ReLU() if number < 3 else torch.nn.Identity())
    steps = flax.model.preprocessing
    sections = {
        "flax": {"weights": str(teacher), "head_on": "hidden2"},
        "onnx": {"weights": str(tmp_path / "t.onnx")},
        "torch": {"model": module, "mean": steps.mean, "std": steps.std},
    }
    found = []
    for name, section in sections.items():
        changes = {"workdir": str(tmp_path / name), "teacher": section | {"finetune": "head"}}
        assert kdjax.distill(**letters | changes)["teacher"]["test_accuracy"] > 0.85
        found.append(np.load(tmp_path / name / "predictions/teacher.npy"))
    np.testing.assert_allclose(found[1:], [found[0]] * 2, atol=0.02 * np.abs(found[0]).max())


def test_pytorchs_own_onnx_file_teaches_whatever_its_batch_size(config, arrays, tmp_path):
    torch.manual_seed(0)
    module = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 5, 4), torch.nn.Flatten(), torch.nn.Linear(144, 10)
    )
    torch.onnx.export(module, (torch.zeros(3, 3, 28, 28),), tmp_path / "t.onnx", dynamo=False)
    section = {"weights": str(tmp_path / "t.onnx"), "min_accuracy": 0, "classes": [*range(10)]}
    with pytest.raises(KdjaxError, match="set `mean` and `std`"):
        kdjax.distill(config, teacher=section)
    kdjax.distill(config, teacher=section | {"mean": 0.1, "std": 0.3})
    x = torch.tensor((arrays["x_test"] / 255 - 0.1) / 0.3).float()[:, None].expand(-1, 3, -1, -1)
    np.testing.assert_allclose(
        np.load(tmp_path / "run/predictions/teacher.npy"), module(x).detach(), atol=1e-4
    )


@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_other_tasks(task, config, arrays):
    def labels(y):
        return 100.0 + 7 * y if task == "regression" else np.stack([y % 2, y > 4], 1).astype(int)

    data = arrays | {name: labels(y) for name, y in arrays.items() if name[0] == "y"}
    teacher = config["teacher"] | {"finetune": "head", "head_on": "hidden2"}
    found = kdjax.distill(**config | {"task": task, "data": data, "teacher": teacher})["teacher"]
    assert found["test_rmse"] < 12 if task == "regression" else found["test_macro_f1"] > 0.85


def test_a_missing_feature_is_named_with_those_that_there_are(config):
    with pytest.raises(KdjaxError, match=r"teacher\.head_on to one of hidden1, hidden2"):
        kdjax.distill(config, ["teacher.finetune=head"])


@pytest.mark.parametrize("cache_gb", ["10", "0"])
def test_with_student_only_the_targets_are_those_of_the_unchanged_examples(
    cache_gb, config, teacher, monkeypatch
):
    monkeypatch.setenv("KDJAX_CACHE_GB", cache_gb)
    start = {"student": {"weights": str(teacher)}, "loss": {"temperature": 1}}
    losses = []
    for only in False, True:
        train = {"epochs": 1, "learning_rate": 0, "augment": {"flip": True, "student_only": only}}
        kdjax.distill(config | start, train=train, workdir=(run := f"{config['workdir']}{only}"))
        losses.append(helpers.rows(run)[0]["soft_loss"])
    assert losses[0] < 1e-5 and losses[1] > 0.3
