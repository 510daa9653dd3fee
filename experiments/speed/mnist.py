"""The reference distillation as a whole process, and a 4 × 5 sweep of it.

kdjax starts with empty caches and runs all 50 epochs, with its evaluations, checkpoint and report.
PyTorch runs one epoch, which is scaled to 50, and evaluates nothing.
"""

import functools
import os

from experiments import common
from experiments.speed.bench import Row, in_turns

GRID = ["--grid", "loss.temperature=1,3,7,10", "--grid", "loss.hard_weight=0.1,0.3,0.5,0.7,0.9"]


def single(bench):
    rival = functools.partial(bench.rival, "torch_mnist", data=bench.data / "mnist.npz")
    cores = os.cpu_count()
    contenders = {
        "kdjax": functools.partial(bench.train, "mnist", _changes(bench)),
        "usual": functools.partial(rival, style="usual", threads=cores),
        "eager": functools.partial(rival, style="tuned", threads=1),
        "eager, all cores": functools.partial(rival, style="tuned", threads=cores),
        "compiled": functools.partial(rival, style="compiled", threads=1),
    }
    sides = in_turns(contenders, bench.rounds)
    ours, usual = sides.pop("kdjax"), sides.pop("usual")
    yield Row("MNIST, against the usual loop", "50×", ours, {"eager": usual})
    yield Row("MNIST, against the tuned loop", "10×", ours, sides)


def sweep(bench):
    # One validation example, so that both sides take the same 250,000 steps for each member.
    ours = bench.train("mnist", _changes(bench) | {"data.validation": 1}, *GRID, command="sweep")
    theirs = bench.on_each_core("torch_mnist", 20, data=bench.data / "mnist.npz", style="tuned")
    yield Row("MNIST, sweep of 20", "10×", ours, {"eager": theirs})


def _changes(bench):
    changes, folder = {"data.source": bench.data / "mnist.npz"}, bench.workdir / "mnist"
    if not (folder / "student").exists():
        common.train("mnist", folder, changes | {"train.epochs": 1, "baseline": False})
    return changes | {"teacher.weights": folder / "teacher"}
