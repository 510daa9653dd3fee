import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from PIL import Image

from kdjax.config import text
from kdjax.config.loss import LossConfig
from kdjax.config.schema import DataConfig
from kdjax.config.training import TrainConfig
from kdjax.data.arrays import from_arrays
from kdjax.data.preprocessing import Preprocessing
from kdjax.data.sources import divide, read_source
from kdjax.models.model import build_model
from kdjax.models.predictor import Predictor
from kdjax.tasks.classification import Classification
from kdjax.training import Batch, Recipe, Settings, Targets

ROOT = Path(__file__).parents[1]


def start(command, *arguments, cwd=ROOT, **environment):
    return subprocess.Popen(
        [sys.executable, "-m", f"kdjax.{command}", *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=cwd,
        env=os.environ | environment,
    )


def finish(process):
    try:
        output, errors = process.communicate(timeout=400)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)


def run(command, *arguments, **options):
    """Runs a command that must succeed, and returns what it printed."""
    result = finish(start(command, *arguments, **options))
    assert result.returncode == 0, result.stderr
    return result.stdout


def wait_for(condition, *processes):
    deadline = time.monotonic() + 300
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.01)


def saved(config, path):
    path.write_text(text.dump(config))
    return path


def rows(workdir, stage=None):
    found = map(json.loads, (Path(workdir) / "metrics.jsonl").read_text().splitlines())
    return [row for row in found if stage in (None, row["stage"])]


def summary(workdir):
    return json.loads((Path(workdir) / "summary.json").read_text())


def untimed(workdir):
    return [{k: v for k, v in row.items() if "second" not in k} for row in rows(workdir)]


def weights(workdir, role="student"):
    return safetensors.numpy.load_file(Path(workdir) / role / "model.safetensors")


def numbered(classes):
    return Classification(tuple(map(str, range(classes))))


def predictor(name, shape=(8, 8, 3), classes=10, seed=0, kind="pixels", **options):
    inputs = {"shape": shape, "kind": kind}
    preprocessing = Preprocessing(inputs=inputs, shape=shape, mean=(0.5,), std=(0.25,))
    model = build_model(name, options, preprocessing, numbered(classes))
    return Predictor(model, jax.device_get(model.module.init(seed)))


def images(count, shape=(8, 8, 3), seed=0):
    return np.random.default_rng(seed).integers(256, size=(count, *shape), dtype=np.uint8)


def recipe_and_state(student, features=None, loss=None, **train):
    """`features` are the teacher's, by name and shape."""
    train = TrainConfig(**{"optimizer": "sgd"} | train)
    recipe = Recipe.of(student.model, train, LossConfig(**loss or {}), features)
    return recipe, recipe.init(student.variables, 0)


def random_batch(count, shape=(8, 8, 3), features=None, seed=0, mask=None, **settings):
    random = np.random.default_rng(seed)
    targets = Targets(
        3 * random.standard_normal((count, 10), np.float32),
        {k: random.standard_normal((count, *v), np.float32) for k, v in (features or {}).items()},
    )
    mask = np.ones(count, bool) if mask is None else np.asarray(mask, bool)
    labels = random.integers(10, size=count, dtype=np.int32)
    numbers = Settings(**{"learning_rate": 0.05} | settings)
    return Batch(images(count, shape, seed), labels, mask, targets, None, numbers)


def dataset(arrays, **section):
    config = DataConfig(source="demo", **section)
    return divide(from_arrays(arrays, config, Classification), config)


def write_images(root, pictures, labels, names=None):
    for row, (picture, label) in enumerate(zip(pictures, labels, strict=True)):
        folder = root / (names[label] if names else str(label))
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(folder / f"{row:05}.png")


def open_dataset(config, kind=Classification):
    return divide(read_source(config, kind), config)
