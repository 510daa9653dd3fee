import json
import shutil
from pathlib import Path

import chex
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event

import kdjax
from kdjax import KdjaxError
from kdjax.runs.workdir import Workdir
from kdjax.tasks.classification import Classification
from tests import helpers


def test_a_whole_run_and_its_folder(config, arrays, tmp_path, capsys):
    config["teacher"] = {
        "model": "mlp",
        "options": {"hidden": [32]},
        "train": {"epochs": 3, "learning_rate": 0.01},
    }
    summary, run = kdjax.distill(config | {"baseline": True}), tmp_path / "run"
    assert summary == json.loads((run / "summary.json").read_text())
    assert {role: entry["parameters"] for role, entry in summary.items()} == {
        "teacher": 25_450,
        "student": 12_730,
        "baseline": 12_730,
    }
    table = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.split()}
    for role, entry in summary.items():  # every example counts, though no batch size divides 301
        correct = kdjax.load(run / role)(arrays["x_test"]).argmax(-1) == arrays["y_test"]
        assert entry["test_accuracy"] == int(correct.sum()) / 301 > 0.6
        metrics = [entry[f"test_{key}"] for key in ("accuracy", "balanced_accuracy", "macro_f1")]
        assert table[role].split()[1:4] == [f"{value:.2%}" for value in metrics]

    student, baseline = (helpers.rows(run, role) for role in ("student", "baseline"))
    assert [row["step"] for row in student] == [row["step"] for row in baseline] == [19, 38]
    assert student[0]["loss"] == pytest.approx(
        student[0]["hard_loss_weighted"] + student[0]["soft_loss"] / 2
    )
    assert (
        summary["student"]["first_step"]["hard_loss"] == summary["baseline"]["first_step"]["loss"]
    )
    (file,) = (run / "tensorboard/student").iterdir()
    events = [Event.FromString(record) for record in RawEventFileLoader(str(file)).Load()]
    losses = [
        value.simple_value
        for event in events
        for value in event.summary.value
        if value.tag == "loss"
    ]
    assert losses == pytest.approx([row["loss"] for row in student])

    kdjax.distill(run / "config.yaml", [f"workdir={tmp_path}/again"])
    assert helpers.untimed(tmp_path / "again") == helpers.untimed(run)


def test_every_example_counts_once_though_batches_are_padded(config, teacher, arrays):
    config["student"] = {"weights": str(teacher)}
    kdjax.distill(config, ["train.learning_rate=0", "train.batch_size=600"])
    expected = kdjax.cross_entropy_loss(kdjax.load(teacher)(arrays["x_train"]), arrays["y_train"])
    assert helpers.rows(config["workdir"])[0]["hard_loss"] == pytest.approx(
        float(expected), rel=1e-5
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.source=missing.npz"], "missing.npz does not exist"),
        (["student.model=resnet21"], r"has no option hidden"),
        (["student={model: resnet21}"], r"6n \+ 2"),
        (["student={model: resnit20}"], "did you mean resnet20"),
        (["student.options.hidden=[0]"], "hidden.0 should be greater"),
        (["student.model=nowhere:net"], "cannot import nowhere:net"),
        (["student.mean=[1, 2]"], "mean and std one value"),
        (["loss.hard_weight=1.5"], "comes to -0.5"),
        (["loss.soft=dkdd"], "did you mean dkd"),
        (["loss.soft=jsd", "loss.soft_options.beta=1"], "strictly between"),
        (["loss.soft=dkd", "loss.soft_options.b=1"], "has no option b"),
        (["loss.soft=dkd", "train.augment.mixup=1"], "needs one label"),
        (["loss.soft=dist", "train.accumulate=2"], "whole batch"),
        (["loss.soft=tests.own_code:unmasked"], "needs a `where` argument"),
        (["loss.soft=tests.own_code:unreduced"], "must return one number"),
        (
            ["loss.feature_weight=0.1", "loss.features=[{student: hidden1, teacher: h}]"],
            r"no feature h; choose from hidden1 \(8,\)",
        ),
        (
            [
                "loss.feature_weight=0.1",
                "loss.features=[{student: hidden1, teacher: hidden1, loss: nst}]",
            ],
            "compares maps",
        ),
        (["data.shape=[784]", "train.augment.shift=1"], "are for images"),
        (["data.validation=603"], "leaves none"),
    ],
)
def test_bad_input_is_refused_before_the_teacher_trains(config, overrides, message):
    config["teacher"] = {"model": "mlp", "options": {"hidden": [8]}}
    with pytest.raises(KdjaxError, match=message):
        kdjax.distill(config, overrides)
    assert not Path(config["workdir"]).exists()


@pytest.mark.parametrize("soft", [*Classification.soft_losses, "tests.own_code:logit_mse"])
def test_every_soft_loss_teaches_by_itself(config, soft):
    config["train"]["precision"] = "bfloat16"
    changes = [f"loss.soft={soft}", "loss.hard_weight=0", f"loss.standardize={soft == 'dkd'}"]
    assert kdjax.distill(config, [*changes, "train.epochs=6"])["student"]["test_accuracy"] > 0.5


def test_unlabelled_examples_help_only_the_student(config, arrays, tmp_path):
    few = np.concatenate([np.flatnonzero(arrays["y_train"] == digit)[:1] for digit in range(10)])
    labelled = {"x_train": arrays["x_train"][few], "y_train": arrays["y_train"][few]}
    np.savez(tmp_path / "few.npz", **arrays | labelled, x_unlabelled=arrays["x_train"])
    summary = kdjax.distill(
        config, [f"data.source={tmp_path}/few.npz", "baseline=true", "train.epochs=8"]
    )
    assert summary["student"]["test_accuracy"] > summary["baseline"]["test_accuracy"] + 0.15


def test_users_own_models_on_tokens_with_features(config, tmp_path):
    tokens = np.random.default_rng(0).integers(50, size=(600, 6))
    tokens[:, :3] = tokens[:, :1]
    arrays = {
        "x_train": tokens[:500],
        "y_train": tokens[:500, 0] % 2,
        "x_test": tokens[500:],
        "y_test": tokens[500:, 0] % 2,
    }
    np.savez(tmp_path / "tokens.npz", **arrays)
    train = {"epochs": 10, "batch_size": 32, "learning_rate": 0.03}
    config |= {
        "data": {"source": str(tmp_path / "tokens.npz"), "tokens": True},
        "teacher": {"model": "tests.own_code:TokenNet", "train": train},
        "student": {"model": "tests.own_code:TokenNet", "options": {"width": 4}},
        "loss": {"preset": "similar", "features": [{"student": "states", "teacher": "states"}]},
        "train": train,
    }
    assert kdjax.distill(config)["student"]["test_accuracy"] > 0.85
    assert not any("linear" in name for name in helpers.weights(config["workdir"]))  # no projection


def test_a_finished_run_is_left_alone_and_a_changed_one_refused(
    config, arrays, digits, teacher, tmp_path
):
    summary, run = kdjax.distill(config), tmp_path / "run"
    shutil.copy(digits, tmp_path / "moved.npz")
    assert kdjax.distill(config, [f"data.source={tmp_path}/moved.npz"]) == summary

    before = {file: file.read_bytes() for file in run.rglob("*") if file.is_file()}
    np.savez(tmp_path / "moved.npz", **arrays | {"y_train": arrays["y_train"][::-1]})
    refused = {
        "loss.temperature=2": "loss.temperature was 4.0 and is now 2.0",
        f"data.source={tmp_path}/moved.npz": "the data is not the same",
        f"teacher.weights={run}/student": "the teacher is not the same",
    }
    for change, message in refused.items():
        with pytest.raises(KdjaxError, match=message):
            kdjax.distill(config, [change])
    with Workdir(run).locked(), pytest.raises(KdjaxError, match="another process"):
        kdjax.distill(config)
    assert {file: file.read_bytes() for file in run.rglob("*") if file.is_file()} == before

    (run / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(KdjaxError, match="upgrade kdjax"):
        kdjax.distill(config)


def test_someone_elses_files_are_not_overwritten(config, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text("mine")
    with pytest.raises(KdjaxError, match=r"config\.yaml would be overwritten"):
        kdjax.distill(config)


def test_a_diverging_run_names_the_term_and_step_and_keeps_its_last_good_state(config, tmp_path):
    with pytest.raises(
        KdjaxError, match=r"(hard|soft)_loss.* became (nan|inf) at step \d"
    ) as caught:
        kdjax.distill(config, ["train.optimizer=sgd", "train.learning_rate=1e12"])
    step = int(str(caught.value).split("at step ")[1].split(";")[0])
    assert [path.name for path in (tmp_path / "run/checkpoints/student").iterdir()] == [
        str(step - 1)
    ]
    assert not (tmp_path / "run/student").exists()


def test_streaming_from_a_folder_gives_the_same_student(config, arrays, tmp_path):
    for part in ("train", "test"):
        helpers.write_images(tmp_path / "images" / part, arrays[f"x_{part}"], arrays[f"y_{part}"])
    changes = [f"data.source={tmp_path}/images", "train.augment={shift: 1, mixup: 1}"]
    kdjax.distill(config, changes)
    kdjax.distill(config, [*changes, "data.memory_gb=0", f"workdir={tmp_path}/streamed"])
    chex.assert_trees_all_equal(
        helpers.weights(tmp_path / "streamed"), helpers.weights(tmp_path / "run")
    )
