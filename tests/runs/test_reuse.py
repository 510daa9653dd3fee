"""Work is not repeated, and can be looked at before and after."""

import chex
import numpy as np
import pytest

import kdjax
from kdjax import KdjaxError, compare, sweep, train
from tests import helpers


@pytest.fixture
def config(config, tmp_path, monkeypatch):
    monkeypatch.setenv("KDJAX_CACHE", str(tmp_path / "cache"))
    teacher = {
        "model": "mlp",
        "options": {"hidden": [16]},
        "train": {"epochs": 2, "learning_rate": 0.01},
    }
    return config | {"baseline": True, "teacher": teacher}


def reused(summary):
    return {role for role, entry in summary.items() if entry.get("reused")}


def test_a_teacher_and_baseline_from_the_same_inputs_are_reused(config, tmp_path, capsys):
    assert not reused(kdjax.distill(config))
    second = kdjax.distill(config, ["loss.temperature=2"], workdir=tmp_path / "b")
    assert reused(second) == {"teacher", "baseline"}
    assert "Reusing the teacher" in capsys.readouterr().out
    for role in ("teacher", "baseline"):
        chex.assert_trees_all_equal(
            *(helpers.weights(tmp_path / run, role) for run in ("run", "b"))
        )
        assert helpers.rows(tmp_path / "b", role) == helpers.rows(tmp_path / "run", role)


def test_nothing_else_is(config, arrays, tmp_path):
    kdjax.distill(config)
    np.savez(tmp_path / "d.npz", **arrays | {"y_test": np.r_[arrays["y_test"][:-1], 0]})
    changes = {
        "seed=1": set(),
        f"data.source={tmp_path}/d.npz": set(),
        "loss.label_smoothing=0.1": set(),
        "teacher.train.beta2=0.9": {"baseline"},
        "teacher.options.dropout=0.1": {"baseline"},
        "student.std=2": {"teacher"},
        "train.augment.shift=1": {"teacher"},
    }
    for number, (change, expected) in enumerate(changes.items()):
        assert (
            reused(kdjax.distill(config, [change], workdir=tmp_path / f"{number:02}x")) == expected
        )


def test_more_epochs_continue_a_run_where_its_schedule_allows(config, tmp_path, capsys):
    config["train"] |= {"schedule": "step", "milestones": [1, 3], "warmup_epochs": 0.5}
    kdjax.distill(config)
    longer = kdjax.distill(config, ["train.epochs=4"])
    assert "Resuming student after step 38" in capsys.readouterr().out
    assert [longer[role]["epochs"] for role in ("student", "baseline")] == [4, 4]
    kdjax.distill(config, ["train.epochs=4", "baseline=false"], workdir=tmp_path / "whole")
    chex.assert_trees_all_equal(
        helpers.weights(tmp_path / "run"), helpers.weights(tmp_path / "whole")
    )
    with pytest.raises(KdjaxError, match="was 4 and is now 3"):
        kdjax.distill(config, ["train.epochs=3"])


@pytest.mark.parametrize(
    "moving", ["train.schedule=cosine", "loss.temperature={schedule: linear, start: 4, end: 1}"]
)
def test_and_not_where_it_does_not(moving, config):
    kdjax.distill(config, [moving])
    with pytest.raises(KdjaxError, match="would change its earlier steps"):
        kdjax.distill(config, [moving, "train.epochs=4"])


def test_a_lengthened_sweep_keeps_no_model_or_verdict_of_the_shorter_one(config, tmp_path):
    config |= {"confirm": True, "sweep": {"grid": {"loss.temperature": [2]}}}
    arguments = ["--config", str(helpers.saved(config, tmp_path / "c.yaml"))]
    for name, epochs in (("run", 1), ("run", 2), ("whole", 2)):
        assert sweep.main([*arguments, f"train.epochs={epochs}", f"workdir={tmp_path / name}"]) == 0
    chex.assert_trees_all_equal(
        helpers.weights(tmp_path / "run"), helpers.weights(tmp_path / "whole")
    )
    first, second = (helpers.summary(tmp_path / name)["student"] for name in ("run", "whole"))
    assert first["gap"] == second["gap"]


def test_a_dry_run_shows_the_plan_and_writes_nothing(config, tmp_path, capsys):
    arguments = ["--config", str(helpers.saved(config, tmp_path / "c.yaml")), "--dry-run"]

    def plan(command, *more):
        assert command.main([*arguments, *more]) == 0
        lines = capsys.readouterr().out.splitlines()
        return {line.split()[0]: line.split()[1:] for line in lines if line.split()}

    shown = plan(train, "--devices", "4")
    assert shown["student"][:5] == ["mlp", "12,730", "2", "38", "8"]
    assert (shown["teacher"][-1], shown["train"][0]) == ("train", "603")
    assert "baseline-seed0" in plan(sweep)
    assert not list(tmp_path.glob("run*"))
    assert train.main([*arguments, "--devices", "5"]) == 1

    kdjax.distill(config)
    assert plan(train)["student"][-1] == "finished"
    assert plan(train, f"workdir={tmp_path}/b")["baseline"][-1] == "reuse"
    assert train.main([*arguments, "seed=1"]) == 1


def test_compare(config, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runs = {"<b>": [], "hot": ["loss.temperature=9"], "few": ["data.labelled=300"]}
    scores = [
        kdjax.distill(config, one, workdir=name)["student"]["test_accuracy"]
        for name, one in runs.items()
    ]
    capsys.readouterr()
    assert compare.main(["<b>", "hot"]) == 0
    assert "different data" not in capsys.readouterr().out
    assert compare.main([*runs]) == 0
    page = (tmp_path / "compare.html").read_text()
    for shown in (capsys.readouterr().out, page):
        assert all(f"{100 * score:.2f}" in shown for score in scores)
        assert (
            "loss.temperature" in shown,
            "train.epochs" in shown,
            "different data" in shown,
        ) == (True, False, True)
    assert "<b>" not in page

    (tmp_path / "compare.html").write_text(mine := page.replace("Results", "Mine"))
    assert (compare.main([*runs]), compare.main(["cache"])) == (1, 1)
    assert (tmp_path / "compare.html").read_text() == mine
