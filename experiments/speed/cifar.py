"""Whole runs on CIFAR-10, from empty caches. The compiling of torch.compile is not counted."""

import functools
import math

from experiments.speed.bench import STYLES, Row, in_turns

EPOCHS, SWEEP_EPOCHS = 12, 2
GRID = ["--grid", "loss.temperature=2,4", "--grid", "loss.hard_weight=0.1,0.5"]


def time_to_accuracy(bench):
    """kdjax gets a longer schedule each time that it falls short; only the last run is counted."""
    rivals = {
        style: functools.partial(bench.rival, "torch_cifar", **_given(bench, style, EPOCHS))
        for style in STYLES
    }
    first = {style: run() for style, run in rivals.items()}
    fastest = min(first, key=lambda style: first[style].seconds)
    goal, epochs = first[fastest].facts["accuracy"], EPOCHS
    while True:
        # A view for every three epochs, as in the config.
        changes = {"train.epochs": epochs, "train.augment.views": math.ceil(epochs / 3)}
        changes |= bench.cifar() | {"train.evaluate_every": epochs}
        first["kdjax"] = (run := functools.partial(bench.train, "cifar10", changes))()
        if (reached := first["kdjax"].facts["accuracy"] >= goal) or epochs > 1.4 * EPOCHS:
            break
        epochs = math.ceil(1.2 * epochs)
    rivals = in_turns({fastest: rivals[fastest], "kdjax": run}, bench.rounds - 1, first)
    ours = rivals.pop("kdjax")
    work = f"CIFAR-10 to {goal:.1%} ({ours.facts['accuracy']:.1%} in {epochs} epochs)"
    yield Row(work, "3×", ours, rivals, result=None if reached else "not reached")


def sweep(bench):
    """kdjax also trains a baseline, and both sides train on 3,968 images."""
    changes = {"train.epochs": SWEEP_EPOCHS, "train.evaluate_every": SWEEP_EPOCHS}
    changes |= {"train.augment.views": None, "data.validation": 32}
    ours = functools.partial(
        bench.train, "cifar10", bench.cifar() | changes, *GRID, command="sweep"
    )
    rivals = {
        style: functools.partial(
            bench.on_each_core, "torch_cifar", 4, **_given(bench, style, SWEEP_EPOCHS)
        )
        for style in STYLES
    }
    sides = in_turns(rivals | {"kdjax": ours}, bench.rounds)
    yield Row("CIFAR-10, sweep of 4", "3×", sides.pop("kdjax"), sides)


def _given(bench, style, epochs):
    data, weights = bench.cifar().values()
    return {
        "data": data,
        "weights": weights,
        "student": "resnet20",
        "style": style,
        "epochs": epochs,
    }
