"""No score counts a training example, and no model directory reveals one."""

import csv
import shutil

import numpy as np
import pytest

import kdjax
from kdjax import KdjaxError
from kdjax.runs.evaluation import evaluate
from tests import helpers

MLP = {"model": "mlp", "options": {"hidden": [8]}}
TRAIN = {"epochs": 2, "batch_size": 64, "learning_rate": 0.02}


def write_table(path, rows, columns=("mass", "town", "label")):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, columns)
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


@pytest.fixture(scope="module")
def rows():
    masses = np.random.default_rng(0).normal(70, 10, 400).round(3)
    towns = np.resize(["Oslo", "Paris", "Rome"], 400)
    return [
        {"mass": mass, "town": town, "label": "yes" if mass > 70 else "no"}
        for mass, town in zip(masses, towns, strict=True)
    ]


@pytest.fixture(scope="module")
def run(rows, tmp_path_factory):
    directory = tmp_path_factory.mktemp("table")
    data = {"source": write_table(directory / "table.csv", rows), "validation": 30}
    teacher = MLP | {"train": TRAIN, "min_accuracy": 0}
    config = {"data": data, "teacher": teacher, "student": MLP, "train": TRAIN, "baseline": False}
    kdjax.distill(config, workdir=directory / "run")
    return directory / "run"


def test_evaluate_recognises_training_rows_in_any_order_or_subset(run, rows, tmp_path):
    test_size = len(np.load(run / "predictions/student.npy"))
    reversed_table = write_table(tmp_path / "all.csv", rows[::-1], ("label", "town", "mass"))
    scores = evaluate(str(run / "student"), reversed_table, None)
    assert scores["test_accuracy"] == helpers.summary(run)["student"]["test_accuracy"]
    assert (scores["examples"], scores["training_examples_left_out"]) == (
        test_size,
        400 - test_size,
    )

    by_town = [write_table(tmp_path / f"{start}.csv", rows[start::3]) for start in range(3)]
    counts = [evaluate(str(run / "student"), table, None)["examples"] for table in by_town]
    assert sum(counts) == test_size


def test_a_model_directory_holds_no_record_of_examples(run):
    for role in "teacher", "student":
        assert {path.name for path in (run / role).iterdir()} == {"model.json", "model.safetensors"}


def test_away_from_its_run_a_model_has_a_test_score_only_on_a_test_split(
    run, rows, tmp_path, caplog
):
    model = str(shutil.copytree(run / "student", tmp_path / "shipped"))
    scores = evaluate(model, write_table(tmp_path / "table.csv", rows), None)
    assert (scores["examples"], "accuracy" in scores) == (400, True)
    assert not any(key.startswith("test") for key in scores)
    assert "may include the model's training examples" in caplog.text

    (tmp_path / "splits").mkdir()
    write_table(tmp_path / "splits/test.csv", rows[:50])
    for source in "splits", "splits/test.csv":
        assert "test_accuracy" in evaluate(model, str(tmp_path / source), None)


def test_a_damaged_record_is_an_error(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    for path in (copy / "training_examples").iterdir():
        np.save(path, np.load(path)[1:])
    with pytest.raises(KdjaxError, match="is damaged; restore a copy, or remove it"):
        evaluate(str(copy / "student"), str(run.parent / "table.csv"), None)


def test_the_report_says_what_the_teacher_may_have_seen(config, teacher, arrays, tmp_path, capsys):
    images = tmp_path / "images"
    helpers.write_images(images, arrays["x_train"], arrays["y_train"])
    student = kdjax.distill(config, [f"data.source={images}"])["student"]
    assert "The teacher was trained on" in capsys.readouterr().out  # it saw these as arrays
    scores = evaluate(str(tmp_path / "run/student"), str(images), None)
    assert scores["test_accuracy"] == student["test_accuracy"]
    assert scores["examples"] + scores["training_examples_left_out"] == 603
    with pytest.raises(KdjaxError, match="trained on all of"):
        evaluate(str(teacher), str(images), None)

    config["teacher"] = {"weights": str(shutil.copytree(teacher, tmp_path / "shipped"))}
    kdjax.distill(config, [f"data.source={images}", f"workdir={tmp_path}/held-out"])
    assert "the teacher may have seen them" in (tmp_path / "held-out/report.html").read_text()
    kdjax.distill(config, [f"workdir={tmp_path}/given"])
    assert "may have seen" not in (tmp_path / "given/report.html").read_text()
