from pathlib import Path

import chex
import numpy as np
import pytest

import kdjax
from kdjax import KdjaxError
from kdjax.formats import model_folder, pytorch
from tests import helpers

AUGMENT = "train.augment={shift: 2, flip: true, crop: 0.7, mixup: 0.4, cutmix: 1}"
FEATURES = ["loss.features=[{student: hidden1, teacher: hidden2}]", "loss.feature_weight=0.2"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KDJAX_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/arrays"


@pytest.fixture
def student(config, tmp_path):
    """Distils in a new folder, and returns the student's weights."""
    runs = []

    def run(*overrides):
        runs.append(tmp_path / f"run{len(runs)}")
        kdjax.distill(config, [f"workdir={runs[-1]}", *overrides])
        return helpers.weights(runs[-1])

    return run


@pytest.mark.parametrize("views", ["null", 2])
@pytest.mark.parametrize("memory_gb", [0, 1])
def test_targets_belong_to_the_very_view_that_the_student_sees(config, teacher, views, memory_gb):
    config["student"] = {"weights": str(teacher)}
    changes = [
        AUGMENT,
        f"train.augment.views={views}",
        f"data.memory_gb={memory_gb}",
        "data.validation=50",
    ]
    kdjax.distill(config, [*changes, "train.learning_rate=0", "train.epochs=3"])
    found = helpers.rows(config["workdir"])
    assert max(abs(row["soft_loss"]) for row in found) < 1e-5
    assert found[0]["hard_loss"] != pytest.approx(found[1]["hard_loss"], rel=1e-4)
    assert (found[0]["hard_loss"] == pytest.approx(found[2]["hard_loss"], rel=1e-5)) == (views == 2)


def test_cached_and_live_targets_agree_and_the_cache_is_reused(student, cache, monkeypatch):
    changes = [AUGMENT, "train.augment.views=2", "train.epochs=3", "train.optimizer=sgd", *FEATURES]
    cached = student(*changes)
    files = {file: file.stat().st_ino for file in cache.iterdir()}
    assert len(files) == 3  # two views and the test split
    student(*changes, "loss.temperature=2", "seed=5", "student.mean=0.9", "student.std=3")
    assert {file: file.stat().st_ino for file in cache.iterdir()} == files

    monkeypatch.setenv("KDJAX_CACHE_GB", "0")
    for file in files:
        file.unlink()
    chex.assert_trees_all_close(student(*changes), cached, atol=1e-6)
    assert len(list(cache.iterdir())) == 1


def test_a_stale_or_half_written_cache_is_never_used(student, cache, teacher, arrays, tmp_path):
    expected = student()
    for file in cache.iterdir():
        file.write_bytes(file.read_bytes()[:1000])
    chex.assert_trees_all_equal(student(), expected)

    other = kdjax.load(teacher)
    other.variables.params["fc3.bias"] = other.variables.params["fc3.bias"] + np.float32(
        np.arange(10) / 10
    )
    model_folder.save(other, tmp_path / "other")
    np.savez(tmp_path / "other.npz", **arrays | {"x_train": arrays["x_train"] // 2})
    for change in (
        f"teacher.weights={tmp_path}/other",
        f"data.source={tmp_path}/other.npz",
        "teacher.std=0.5",
        "teacher.precision=bfloat16",
    ):
        before = set(cache.iterdir())
        student(change)
        assert any(np.load(file).shape == (603, 10) for file in set(cache.iterdir()) - before), (
            change
        )


def test_the_teacher_ignores_the_students_preprocessing(student, tmp_path, monkeypatch):
    for name, change in (
        ("a", "seed=0"),
        ("b", "student={model: mlp, mean: 0.9, std: 3, input_size: 14}"),
    ):
        monkeypatch.setenv("KDJAX_CACHE", str(tmp_path / name))
        student(change)
    first, second = (
        {f.name: f.read_bytes() for f in (tmp_path / name / "arrays").iterdir()} for name in "ab"
    )
    assert first == second


def test_the_teachers_batch_norm_and_dropout_stay_in_inference_mode(config, arrays, tmp_path):
    config["teacher"] = {
        "model": "tests.own_code:NormedMLP",
        "train": {"epochs": 3, "learning_rate": 0.01},
    }
    kdjax.distill(config, ["train.augment.shift=1"])  # a live teacher
    run = Path(config["workdir"])
    loaded = kdjax.load(run / "teacher", trust="tests.own_code:NormedMLP")
    np.testing.assert_allclose(
        loaded(arrays["x_test"][:1]), np.load(run / "predictions/teacher.npy")[:1], atol=1e-5
    )
    again = [f"teacher.weights={run}/teacher", f"workdir={tmp_path}/again", "train.augment.shift=1"]
    kdjax.distill(config, again)
    for role in ("teacher", "student"):
        chex.assert_trees_all_equal(
            helpers.weights(tmp_path / "again", role), helpers.weights(run, role)
        )


def test_a_pytorch_module_teaches_as_its_flax_twin_does(student, teacher, tmp_path):
    loaded = kdjax.load(teacher)
    pytorch.write_state_dict(loaded.variables, tmp_path / "t.pt")
    steps, changes = (
        loaded.model.preprocessing,
        ["train.augment.shift=2", "train.optimizer=sgd", *FEATURES],
    )
    section = [
        "teacher={model: 'torch:experiments.torch_models:MLP', options: {hidden: [96, 48]}}",
        f"teacher.weights={tmp_path}/t.pt",
        f"teacher.mean={steps.mean[0]}",
        f"teacher.std={steps.std[0]}",
    ]
    chex.assert_trees_all_close(student(*section, *changes), student(*changes), atol=1e-5)


def test_a_file_of_logits_teaches_as_its_model_does(student, teacher, arrays, tmp_path):
    logits, changes = (
        np.asarray(kdjax.load(teacher)(arrays["x_train"])),
        ["data.validation=50", "train.optimizer=sgd"],
    )
    section = f"teacher={{logits: {tmp_path}/logits.npy}}"
    np.save(tmp_path / "logits.npy", logits)
    chex.assert_trees_all_close(student(section, *changes), student(*changes), atol=1e-5)
    student(section)  # with no held-out logits at all
    with pytest.raises(KdjaxError, match="unaugmented"):
        student(section, "train.augment.shift=1")
    wrong = {
        "a row for each": logits[1:],
        "chance": logits[::-1],
    }
    for message, values in wrong.items():
        np.save(tmp_path / "logits.npy", values)
        with pytest.raises(KdjaxError, match=message):
            student(section)


def test_an_ensemble_averages_logits(student, config, teacher, arrays, tmp_path):
    student("train.epochs=5")
    members = [teacher, tmp_path / "run0/student"]
    student(f"teacher={{ensemble: [{{weights: {members[0]}}}, {{weights: {members[1]}}}]}}")
    expected = np.mean([kdjax.load(member)(arrays["x_test"]) for member in members], axis=0)
    np.testing.assert_allclose(
        np.load(tmp_path / "run1/predictions/teacher.npy"), expected, atol=1e-4
    )


def test_a_teacher_near_chance_stops_the_run_and_leaves_the_folder_free(config, teacher, tmp_path):
    model_folder.save(helpers.predictor("mlp", (28, 28, 1)), tmp_path / "untrained")
    with pytest.raises(KdjaxError, match=r"where chance is 10\.0%"):
        kdjax.distill(config, [f"teacher.weights={tmp_path}/untrained"])
    assert not (tmp_path / "run/checkpoints").exists()
    assert kdjax.distill(config)["teacher"]["test_accuracy"] > 0.9
