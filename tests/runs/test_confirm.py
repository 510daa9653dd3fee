"""Firm verdicts, from real runs."""

import csv
import json
import shlex

import chex
import numpy as np
import pytest

import kdjax
from kdjax import sweep, train
from kdjax.data.arrays import read_demo
from kdjax.runs import conclusion, contest, single
from kdjax.runs.planner import Planner
from tests import helpers


@pytest.fixture
def config(config):
    config["train"] |= {"epochs": 6, "batch_size": 128, "learning_rate": 0.01}
    return config | {"baseline": True, "confirm": "auto", "data": {"source": "demo:few_labels"}}


def stamps(folder):
    return {file: file.stat().st_mtime_ns for file in folder.glob("**/model.safetensors")}


def test_one_seed_is_unconfirmed_and_the_printed_command_confirms_it(config, tmp_path, capsys):
    run = tmp_path / "a run"
    first = kdjax.distill(config | {"confirm": False, "workdir": str(run)})["student"]
    command = capsys.readouterr().out.split("To confirm it")[1].splitlines()[1]
    assert (first["verdict"], first["gap"] > 0.05) == ("unconfirmed", True)
    assert not (run / "confirm").exists()

    before = stamps(run)
    assert train.main(shlex.split(command)[2:]) == 0
    second = json.loads((run / "summary.json").read_text())["student"]
    assert (second["verdict"], second["test_accuracy"]) == ("helped", first["test_accuracy"])
    assert before.items() < stamps(run).items()
    # The student is far ahead, so it needs no search and no more seeds.
    names = [path.name for path in (run / "confirm").iterdir()]
    assert all(name.startswith("baseline") and "seed0" in name for name in names)
    assert len({name.split("-")[1] for name in names if "search" in name}) >= 3
    assert "baseline-rate0.01-seed0" not in names  # the run's own baseline is that

    # Once it is confirmed it stays so, at no cost.
    before, _ = stamps(run), capsys.readouterr()
    assert kdjax.distill(config | {"confirm": False, "workdir": str(run)})["student"] == second
    assert (stamps(run), "nothing was trained" in capsys.readouterr().out) == (before, True)


def test_the_default_baseline_is_the_one_that_validation_data_chose(config, tmp_path, capsys):
    config["train"] |= {"epochs": 30, "schedule": "cosine", "warmup_epochs": 3}
    run, summary = tmp_path / "run", kdjax.distill(config)
    trial = run / "confirm" / summary["baseline"]["member"]
    searched = {path.name: helpers.summary(path)["student"] for path in run.glob("*/*-search")}
    best_score = max(entry["validation_accuracy"] for entry in searched.values())
    assert searched[f"{trial.name}-search"]["validation_accuracy"] == best_score
    assert len({name.partition("-steps")[2][:3] for name in searched}) > 1

    assert not (run / "checkpoints/baseline").exists()
    chex.assert_trees_all_equal(helpers.weights(run, "baseline"), helpers.weights(trial))
    predictions = np.load(run / "predictions/baseline.npy").argmax(1)
    assert (predictions == read_demo()["y_test"]).mean() == summary["baseline"]["test_accuracy"]
    rows = helpers.rows(run, "baseline")
    assert rows[-1]["step"] == helpers.rows(trial)[-1]["step"]
    assert rows[-1]["learning_rate"] < 1e-4  # a shorter schedule still ends

    before, _ = stamps(run), capsys.readouterr()
    assert kdjax.distill(config, ["baseline=false"]) == summary
    assert (stamps(run), "nothing was trained" in capsys.readouterr().out) == (before, True)


def test_a_student_loses_only_after_its_own_search(config, tmp_path):
    config["teacher"] = {"model": "mlp", "options": {"hidden": [8]}, "train": {"steps": 16}}
    student = kdjax.distill(config, ["loss.hard_weight=0", "teacher.min_accuracy=0"])["student"]
    assert student["verdict"] == "hurt"
    assert len(list(tmp_path.glob("run/confirm/student-*-search"))) >= 3


def test_the_kept_student_is_the_configs_and_a_better_rate_is_named(config, tmp_path, capsys):
    config["train"]["learning_rate"] = 1e-4
    best = kdjax.distill(config)["student"]["best_learning_rates"]["student"]
    assert best > 3e-4
    assert f"train.learning_rate={best:g} did better" in capsys.readouterr().out
    assert (
        "verdict"
        not in kdjax.distill(config, [f"workdir={tmp_path}/b", "baseline=false"])["student"]
    )
    assert not (tmp_path / "b/confirm").exists()
    chex.assert_trees_all_equal(helpers.weights(tmp_path / "run"), helpers.weights(tmp_path / "b"))


def test_auto_goes_by_counted_operations(config, tmp_path):
    changes = ["student.options.hidden=[2048, 2048]", "train.epochs=7", "data.source=demo"]
    assert kdjax.distill(config, changes)["student"]["verdict"] == "unconfirmed"
    assert not (tmp_path / "run/confirm").exists()


def test_a_search_stops_at_its_budget_and_confirm_true_continues_it(config, tmp_path, monkeypatch):
    config["train"]["learning_rate"] = 1e-4  # the search has far to go
    single._plan(planner := Planner(kdjax.load_config(config)))
    baseline = list(planner.stages)[1]
    budget = contest.estimate_search_operations(baseline)
    monkeypatch.setattr(conclusion, "AUTO_MIN_OPERATIONS", budget)
    summary = kdjax.distill(config)
    assert summary["student"]["verdict"] == "unconfirmed"
    assert 3 <= len(list(tmp_path.glob("run/confirm/*"))) <= budget / baseline.operations + 1
    assert kdjax.distill(config, ["confirm=true"])["student"]["verdict"] == "helped"


@pytest.mark.parametrize("soft_weight", [0, 1e-6])
def test_a_larger_step_is_not_credited_to_the_teacher(soft_weight, config):
    config["train"] |= {"optimizer": "sgd", "learning_rate": 1e-3}
    config |= {"data": {"source": "demo"}, "loss": {"hard_weight": 4, "soft_weight": soft_weight}}
    summary = kdjax.distill(config, ["confirm=false"])
    assert summary["student"]["test_accuracy"] > summary["baseline"]["test_accuracy"] + 0.02
    assert kdjax.distill(config)["student"]["verdict"] == "unclear"


def test_nor_is_the_soft_terms_larger_gradient(config):
    config["train"] |= {"optimizer": "sgd", "learning_rate": 3e-4}
    config |= {"data": {"source": "demo"}}
    summary = kdjax.distill(config, ["confirm=false"])
    assert summary["student"]["test_accuracy"] > summary["baseline"]["test_accuracy"] + 0.04
    assert abs(kdjax.distill(config)["student"]["gap"]) < 0.025


def test_a_pruned_sweep_keeps_both_sides_at_every_rate(config, tmp_path):
    grid = {"train.learning_rate": [1e-4, 1e-3, 1e-2, 1e-1], "loss.temperature": [1, 2, 3]}
    config |= {"sweep": {"grid": grid, "prune": True}}
    assert sweep.main(["--config", str(helpers.saved(config, tmp_path / "c.yaml"))]) == 0
    rows = list(csv.DictReader((tmp_path / "run/ranking.csv").read_text().splitlines()))
    finished = {
        (r["baseline"], r["train.learning_rate"]) for r in rows if r["status"] == "finished"
    }
    assert len(finished) == 8
    assert any("dropped" in row["status"] for row in rows)
    assert json.loads((tmp_path / "run/summary.json").read_text())["student"]["verdict"] == "helped"


def test_a_rare_class_that_is_never_found_is_not_hidden(config, tmp_path, capsys):
    demo, arrays = read_demo(), {}
    for part, count in (("train", 12), ("test", 3)):  # fours, and three nines for each 97
        y = demo[f"y_{part}"]
        rows = np.r_[np.flatnonzero(y == 4), np.flatnonzero(y == 9)[:count]]
        arrays |= {
            f"x_{part}": demo[f"x_{part}"][rows],
            f"y_{part}": np.where(y[rows] == 4, "common", "rare"),
        }
    np.savez(tmp_path / "d.npz", **arrays)
    config |= {
        "confirm": False,
        "data": {"source": str(tmp_path / "d.npz")},
        "teacher": {"model": "mlp", "train": {"epochs": 3}, "min_accuracy": 0},
        "train": {"epochs": 4, "learning_rate": 2e-3},
    }
    student = kdjax.distill(config)["student"]
    assert (student["test_accuracy"], student["test_balanced_accuracy"]) == (100 / 103, 0.5)
    for shown in (capsys.readouterr().out, (tmp_path / "run/report.html").read_text()):
        assert "The student never finds the class rare" in shown
        assert "50.00%" in shown

    changes = ["loss.class_weights=balanced", "metric=balanced_accuracy", f"workdir={tmp_path}/b"]
    assert (
        min(one["test_balanced_accuracy"] for one in kdjax.distill(config, changes).values()) > 0.6
    )


def test_a_weak_teacher_is_the_first_thing_said(config, tmp_path, capsys):
    config["teacher"] = {"model": "mlp", "options": {"hidden": [8]}, "train": {"steps": 16}}
    kdjax.distill(config | {"confirm": False})
    printed, page = capsys.readouterr().out, (tmp_path / "run/report.html").read_text()
    assert printed.index("The teacher is no better") < printed.index("macro-F1")
    assert page.index("The teacher is no better") < page.index("<h1>")


def test_a_baseline_that_starts_from_weights_is_described_so(config, teacher, tmp_path, capsys):
    kdjax.distill(config | {"confirm": False, "student": {"weights": str(teacher)}})
    for shown in (capsys.readouterr().out, (tmp_path / "run/report.html").read_text()):
        assert "from the same weights" in shown
        assert "labels alone" not in shown


def test_one_architecture_has_one_latency_and_a_readable_size(config, capsys):
    summary = kdjax.distill(
        config | {"confirm": False},
        ["student={model: mlp, input_size: 4}", "student.options.hidden=[8]"],
    )
    assert summary["student"]["latency_ms"] == summary["baseline"]["latency_ms"] > 0
    printed = capsys.readouterr().out
    assert printed.count(" 1.2 kB ") == 2
    assert "× fewer parameters" in printed
