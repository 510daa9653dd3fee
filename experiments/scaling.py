"""Reads a step's operations and communication from its compiled form, and estimates scaling.

It compiles for eight CPU devices and runs nothing, so every time that it prints is an estimate.
"""

import math
import re
from unittest import mock

import jax
import numpy as np

from experiments import common
from kdjax import backends
from kdjax.backends.backend import PORTABLE
from kdjax.backends.mesh import Devices
from kdjax.config.loss import LossConfig
from kdjax.config.training import TrainConfig
from kdjax.data.images.pixels import Pixels
from kdjax.data.preprocessing import Preprocessing
from kdjax.models.model import build_model
from kdjax.tasks.classification import Classification
from kdjax.training import Batch, Recipe, Settings, Targets
from kdjax.training.learner import compiled_steps

# Assumed of each device: sustained FLOP/s, all-reduce bytes/s, and seconds for one hop of a tree.
RATE, BANDWIDTH, HOP = 50e12, 25e9, 5e-6


def collectives(compiled):
    """The kind of each collective in a compiled program, and how many values it carries."""
    kinds = (
        "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute|collective-broadcast"
    )
    return [
        (
            kind,
            sum(
                math.prod(map(int, re.findall(r"\d+", shape)))
                for shape in re.findall(r"\[(.*?)\]", shapes)
            ),
        )
        for shapes, kind in re.findall(rf" = (.*?) ({kinds})(?:-start)?\(", compiled.as_text())
    ]


def compile_step(recipe, state, batch, devices, steps=1):
    rows = jax.tree.map(lambda x: np.stack([x] * steps), batch._replace(settings=None))
    settings = devices.replicate(jax.tree.map(lambda x: np.array([x] * steps), batch.settings))
    batches = devices.shard(rows, axis=1)._replace(settings=settings)
    return compiled_steps(recipe, devices).lower(devices.replicate(state), batches).compile()


def estimate(name, side, classes, per_device):
    shape = (side, side, 3)
    steps = Preprocessing(inputs=Pixels(shape=shape), shape=shape, mean=(0,), std=(1,))
    model = build_model(name, {}, steps, Classification(tuple(map(str, range(classes)))))
    recipe = Recipe.of(model, TrainConfig(optimizer="sgd"), LossConfig())
    targets = Targets(np.zeros((16, classes), np.float32), {})
    batch = Batch(
        np.zeros((16, *shape), np.uint8),
        np.zeros(16, np.int32),
        np.ones(16, bool),
        targets,
        None,
        Settings(0.1),
    )
    with mock.patch.object(backends, "current", lambda: PORTABLE):  # as on an accelerator
        found = collectives(
            compile_step(recipe, recipe.init(model.module.init(0), 0), batch, Devices.first())
        )
    size, flops = 4 * sum(values for _, values in found), 3 * model.cost.flops * per_device

    def efficiency(devices):
        talking = (
            2 * (devices - 1) / devices * size / BANDWIDTH
            + len(found) * 2 * math.log2(devices) * HOP
        )
        return f"{flops / RATE / (flops / RATE + talking):.0%}"

    return [
        f"{name}, {side} px",
        per_device,
        f"{flops / 1e9:,.0f}",
        len(found),
        f"{size / 1e6:.1f}",
        efficiency(8),
        efficiency(64),
    ]


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    cases = [("resnet20", 32, 10, 128), ("resnet8x4", 32, 100, 256), ("resnet18", 224, 1000, 256)]
    headings = [
        "student",
        "batch a device",
        "GFLOP a device",
        "all-reduces",
        "MB",
        "8 devices",
        "64 devices",
    ]
    common.print_table(headings, [estimate(*case) for case in cases])


if __name__ == "__main__":
    main()
