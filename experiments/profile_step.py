"""Prints where a student's training step spends its time, kernel by kernel."""

import argparse
import collections
import re
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from experiments import common
from kdjax import backends
from kdjax.backends import allocator
from kdjax.config.loss import LossConfig
from kdjax.config.training import TrainConfig
from kdjax.data.preprocessing import Preprocessing
from kdjax.models.model import build_model
from kdjax.tasks.classification import Classification
from kdjax.training import Batch, Recipe, Settings, Targets

STEPS, CLASSES = 5, 10


def model_for(name, side):
    shape = side, side, 3
    inputs = {"kind": "pixels", "shape": shape}
    preprocessing = Preprocessing(inputs=inputs, shape=shape, mean=(0.5,), std=(0.25,))
    return build_model(name, {}, preprocessing, Classification(tuple(map(str, range(CLASSES)))))


def compile_step(name, size, side):
    model, shape, random = model_for(name, side), (side, side, 3), np.random.default_rng(0)
    recipe = Recipe.of(model, TrainConfig(optimizer="sgd"), LossConfig())
    batch = Batch(
        random.integers(256, size=(size, *shape), dtype=np.uint8),
        random.integers(CLASSES, size=size, dtype=np.int32),
        np.ones(size, bool),
        Targets(random.standard_normal((size, CLASSES), np.float32), {}),
        None,
        Settings(learning_rate=0.01),
    )
    given = jax.device_put((recipe.init(model.module.init(0), 0), batch))
    step = jax.jit(recipe.step, compiler_options=backends.current().compiler_options())
    return step.lower(*given).compile(), given


def seconds_by_kernel(folder, program):
    """Our kernels go by their own names, and XLA's by the operations that they end in."""
    ours = dict(re.findall(r'%(\S+) = .*custom_call_target="(\w+)"', program))
    profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    found = collections.Counter()
    for event in (e for plane in profile.planes for line in plane.lines for e in line.events):
        if "hlo_op" in dict(event.stats) and not event.name.startswith("end:"):
            name = ours.get(event.name) or re.sub(r"\.(\d+|clone)", "", event.name)
            found[name] += event.duration_ns / 1e9
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("student", help="a built-in model, or package.module:factory")
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--side", type=int, default=32, help="of the images, in pixels")
    given = parser.parse_args()
    allocator.keep_freed_memory()
    step, arguments = compile_step(given.student, given.batch, given.side)
    jax.block_until_ready(step(*arguments))
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            started = time.perf_counter()
            for _ in range(STEPS):
                jax.block_until_ready(step(*arguments))
            whole = time.perf_counter() - started
        found = seconds_by_kernel(folder, step.as_text())
    rows = [("the whole step", whole), *found.most_common(12)]
    common.print_table(["kernel", "ms"], [(name, f"{1e3 * s / STEPS:.1f}") for name, s in rows])
    print("\nKernels may run side by side, so their times can add up to more than the step.")


if __name__ == "__main__":
    main()
