import csv
import json
import signal

import chex
import numpy as np
import pytest

import kdjax
from kdjax import KdjaxError, backends, sweep
from kdjax.backends.backend import PORTABLE
from kdjax.training import learner
from tests import helpers

GRID = ["--grid", "loss.temperature=1,4", "--grid", "train.learning_rate=0.001,0.01"]


@pytest.fixture
def run(config, tmp_path):
    """Sweeps through the command, and returns the ranking."""

    def run(*arguments, name="sweep"):
        file = helpers.saved(config, tmp_path / "c.yaml")
        assert sweep.main(["--config", str(file), f"workdir={tmp_path / name}", *arguments]) == 0
        with (tmp_path / name / "ranking.csv").open() as ranking:
            return list(csv.DictReader(ranking))

    return run


def test_members_share_a_teacher_and_a_compilation_and_equal_their_solo_runs(run, config, tmp_path):
    config["teacher"] = {
        "model": "mlp",
        "options": {"hidden": [32]},
        "train": {"epochs": 3, "learning_rate": 0.01},
    }
    learner.compiled_steps.cache_clear()
    ranking, root = run(*GRID, "--grid", "seed=0,1", "train.augment.shift=1"), tmp_path / "sweep"
    assert learner.compiled_steps.cache_info().misses == 3  # teacher, students, baselines
    assert len(list(root.glob("**/checkpoints/teacher"))) == 1
    assert sorted(row["member"] for row in ranking) == [
        "1",
        "2",
        "3",
        "4",
        "baseline-1",
        "baseline-2",
    ]
    scores = [float(row["validation_mean"]) for row in ranking]
    assert scores == sorted(scores, reverse=True)
    assert all(row["seeds"] == "2" and row["test_std"] for row in ranking)

    kdjax.distill(root / "best.yaml")
    chex.assert_trees_all_close(
        helpers.weights(tmp_path / "sweep-best"), helpers.weights(root), atol=1e-5
    )
    alone = [
        "loss.temperature=4",
        "train.learning_rate=0.001",
        "data.validation=0.1",
        "train.augment.shift=1",
    ]
    kdjax.distill(config, alone)
    chex.assert_trees_all_close(
        helpers.weights(tmp_path / "run"), helpers.weights(root / "members/3-seed0"), atol=1e-5
    )


def test_the_test_labels_play_no_part_in_the_choice(run, arrays, tmp_path):
    np.savez(tmp_path / "scrambled.npz", **arrays | {"y_test": arrays["y_test"][::-1]})
    honest, scrambled = (
        run(*GRID),
        run(*GRID, f"data.source={tmp_path}/scrambled.npz", name="other"),
    )
    assert [row["member"] for row in honest] == [row["member"] for row in scrambled]
    assert float(scrambled[0]["test_mean"]) < 0.3 < float(honest[0]["test_mean"])


def test_stacked_members_equal_separate_ones(run, tmp_path, monkeypatch):
    run(*GRID, "train.optimizer=sgd")
    monkeypatch.setattr(backends, "current", lambda: PORTABLE)  # as on an accelerator
    run(*GRID, "train.optimizer=sgd", name="stacked")
    assert learner._compiled_together.cache_info().misses
    for member in (tmp_path / "sweep/members").iterdir():
        twin = tmp_path / "stacked/members" / member.name
        chex.assert_trees_all_close(helpers.weights(twin), helpers.weights(member), atol=1e-5)


def test_one_diverging_member_does_not_stop_the_rest(run):
    ranking = run(
        "train.optimizer=sgd", "--grid", "loss.hard_weight=1e30,0.5", "loss.soft_weight=0.5"
    )
    assert [row["status"].split(":")[0] for row in ranking] == ["finished", "finished", "diverged"]
    assert ranking[-1]["member"] == "1"


def test_any_key_can_vary(run):
    ranking = run("--grid", "student.options.hidden=[4],[8,8]", "--grid", "train.batch_size=32,50")
    assert len(ranking) == 8
    assert {row["student.options.hidden"] for row in ranking} == {"[4]", "[8, 8]"}


def test_the_default_grid_drops_poor_members_and_resumes(run, config, tmp_path):
    config["train"]["epochs"] = 8
    whole = run()
    statuses = [row["status"] for row in whole]
    assert statuses[:6] == ["finished"] * 6
    assert [statuses.count(f"dropped after epoch {n}") for n in (2, 4)] == [10, 5]
    assert "baseline" in [row["member"] for row in whole[:6]]

    process = helpers.start("sweep", "--config", tmp_path / "c.yaml", f"workdir={tmp_path}/killed")
    helpers.wait_for(
        lambda: list(tmp_path.glob("killed/members/*/checkpoints/student/72")), process
    )
    process.kill()
    assert helpers.finish(process).returncode == -signal.SIGKILL
    assert run(name="killed") == whole


def test_a_bad_member_or_a_changed_grid_is_refused(run, config, tmp_path, capsys):
    file = str(helpers.saved(config, tmp_path / "c.yaml"))
    assert sweep.main(["--config", file, "--grid", "loss.soft=kl,kll"]) == 1
    assert not list(tmp_path.glob("run*"))
    run(*GRID[:2])
    assert (
        sweep.main(
            ["--config", file, f"workdir={tmp_path}/sweep", "--grid", "loss.temperature=1,5"]
        )
        == 1
    )
    assert "was [1, 4] and is now [1, 5]" in capsys.readouterr().err
    with pytest.raises(KdjaxError, match="holds a sweep"):
        kdjax.distill(config, [f"workdir={tmp_path}/sweep"])


def test_the_published_settings_train_on_every_example(run, config, tmp_path):
    for student in ("resnet20", "resnet8x4", "wrn_16_2"):
        published = kdjax.load_config(f"cifar100_{student}").sweep
        dkd = [loss for loss in published.grid["loss"] if loss.get("soft") == "dkd"]
        assert ([loss["hard_weight"] for loss in dkd], published.choose) == ([1, 1], False)
    config["sweep"] = {"grid": {"loss.temperature": [4, 1]}, "choose": False}
    assert [row["member"] for row in run()] == ["1", "2", "baseline"]
    assert helpers.rows(tmp_path / "sweep/members/1-seed0")[0]["step"] == 19  # of all 603
    assert not (tmp_path / "sweep/best.yaml").exists()


def test_the_metric_decides_the_ranking(run, tmp_path):
    for row in run(*GRID[:2], "metric=macro_f1"):
        file = tmp_path / f"sweep/members/{row['member']}-seed0/summary.json"
        expected = json.loads(file.read_text())["student"]["validation_macro_f1"]
        assert float(row["validation_mean"]) == pytest.approx(expected, abs=1e-6)
