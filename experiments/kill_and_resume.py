"""Kills training with SIGKILL at seeded moments, and compares each run with one left in peace."""

import json
import os
import shutil
import subprocess
import sys
import time

import numpy as np

from experiments import common

ROLES = ("teacher", "student", "baseline")
# Everything that has state: batch order, dropout, projections, schedules, a loss scale, a cache.
CHANGES = {
    "checkpoint_seconds": 0.05,
    "confirm": False,
    "teacher.options.hidden": [64],
    "teacher.train.epochs": 6,
    "teacher.train.batch_size": 8,
    "loss.hard_weight": {"schedule": "linear", "start": 0.7, "end": 0.1},
    "loss.feature_weight": 0.2,
    "loss.features": [{"student": "hidden1", "teacher": "hidden1"}],
    "train.epochs": 8,
    "train.batch_size": 6,
    "train.precision": "float16",
    "train.average": 0.9,
    "train.augment": {"shift": 1, "views": 3},
    "data.memory_gb": 0,
}


def start(workdir):
    overrides = common.assignments(CHANGES | {"workdir": workdir})
    command = [sys.executable, "-m", "kdjax.train", "--config", "digits", *overrides]
    # A cache of its own, or it would reuse the undisturbed run's teacher and baseline.
    own = {
        "KDJAX_CACHE": f"{workdir}-cache",
        "JAX_COMPILATION_CACHE_DIR": f"{workdir.parent}/compiled",
    }
    own["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | own)


def result(workdir):
    rows = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    untimed = [{key: value for key, value in row.items() if "second" not in key} for row in rows]
    return untimed, [(workdir / role / "model.safetensors").read_bytes() for role in ROLES]


def saves(workdir, pattern):
    try:
        return {path: path.stat().st_ctime_ns for path in workdir.glob(f"checkpoints/*/{pattern}")}
    except FileNotFoundError:  # renamed as we looked
        return saves(workdir, pattern)


def kill_once(workdir, random):
    """Where the kill fell, or None if the run finished first."""
    aims_at_save, delay = random.random() < 0.4, random.exponential(0.25)
    before, process = saves(workdir, "*"), start(workdir)

    def wait_for_new(pattern):
        while process.poll() is None and not saves(workdir, pattern).items() - before.items():
            time.sleep(0.001)

    wait_for_new("*")
    time.sleep(delay)
    if aims_at_save:
        before = saves(workdir, "*")
        wait_for_new("*tmp*")
    process.kill()
    if process.wait() == 0:
        return None
    assert process.returncode == -9, "the run failed by itself"
    summary = workdir / "summary.json"
    done = len(json.loads(summary.read_text())) if summary.exists() else 0
    return (*ROLES, "report")[done], bool(saves(workdir, "*tmp*"))


def experiment(root, kills, seed=0):
    """Each kill's stage and whether it was inside a save, and the number of runs compared."""
    shutil.rmtree(root, ignore_errors=True)
    assert start(root / "undisturbed").wait() == 0
    expected, random, fell, runs = result(root / "undisturbed"), np.random.default_rng(seed), [], 0
    while len(fell) < kills:
        workdir = root / f"killed-{(runs := runs + 1)}"
        while len(fell) < kills and (where := kill_once(workdir, random)):
            fell.append(where)
        assert start(workdir).wait() == 0
        assert result(workdir) == expected, f"{workdir} differs from the undisturbed run"
    return fell, runs


def main():
    parser = common.parser(__doc__, "kill-and-resume")
    parser.add_argument("--kills", type=int, default=50)
    arguments = parser.parse_args()
    fell, runs = experiment(arguments.workdir / "attempts", arguments.kills)
    rows = [
        [stage, fell.count((stage, False)), fell.count((stage, True))]
        for stage in (*ROLES, "report")
    ]
    common.print_table(["killed during", "between saves", "inside a save"], rows)
    print(f"\nAll {runs} runs ended with the undisturbed run's weights and metrics, bit for bit.")


if __name__ == "__main__":
    main()
