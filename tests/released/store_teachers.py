"""Stores a run for each kind of teacher, a confirmed run, and the splits of some sources.

Run it with a release's own code: python -m tests.released.store_teachers OUTPUT_DIRECTORY
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

import kdjax
from kdjax import export
from kdjax.runs.planner import Planner
from tests import helpers
from tests.released.teachers import create_teachers

CONFIG = {
    "confirm": False,
    "baseline": False,
    "checkpoint_seconds": 0,
    "data": {"source": "data.npz", "labelled": 60, "validation": 12},
    "student": {"model": "mlp", "options": {"hidden": [4]}},
    "train": {"epochs": 2, "batch_size": 16, "learning_rate": 0.02},
}
# Between them, these draw with every `purpose` of the splitter, and have copies of each kind.
SPLITS = {
    "held_out": {"source": "repeated.csv"},
    "all_options": {"source": "repeated.csv", "labelled": 12, "validation": 4, "limit": 100},
    "given": {"source": "copies.npz", "validation": 0.2},
}


def write_data():
    labels = np.arange(120) % 3
    images = helpers.images(120, (4, 4, 3)) // 2
    images += 127 * np.eye(3, dtype=np.uint8)[labels, None, None]
    test = {"x_test": images[96:], "y_test": labels[96:]}
    np.savez("data.npz", x_train=images[:96], y_train=labels[:96], **test)
    np.savez(
        "copies.npz", x_train=images[:100], y_train=labels[:100], x_unlabelled=images[110:], **test
    )
    np.save("logits.npy", 3 * np.eye(3, dtype=np.float32)[labels[:96]])
    rows = [f"{index % 25 * 1.5},{index % 25 * 7},{index % 25 % 2}" for index in range(300)]
    Path("repeated.csv").write_text("\n".join(["mass,income,label", *rows]))


def write_runs():
    teacher = {"model": "mlp", "options": {"hidden": [8]}, "train": CONFIG["train"]}
    kdjax.distill(CONFIG | {"workdir": "source", "teacher": teacher})
    assert not export.main(["source/teacher", "--format", "onnx", "--output", "teacher.onnx"])
    for name, teacher in create_teachers().items():
        kdjax.distill(CONFIG, teacher=teacher, workdir=name)
        shutil.rmtree(Path(name, "checkpoints/student", max(_list_steps(name), key=int)))
    shutil.rmtree("source/checkpoints")

    changes = ["baseline=true", "confirm=true", "data.labelled=15", "data.validation=6"]
    kdjax.distill(CONFIG, changes, teacher="source/teacher", workdir="confirmed")
    for directory in list(Path("confirmed").rglob("checkpoints")):
        shutil.rmtree(directory)  # a finished run does not need them


def write_splits():
    expected = {}
    for name, data in SPLITS.items():
        config = kdjax.load_config(CONFIG | {"data": data, "teacher": {"model": "mlp"}})
        dataset = Planner(config).dataset(config.data)
        rows = {split: examples.rows.tolist() for split, examples in dataset.splits.items()}
        expected[name] = {"data": data, "fingerprint": dataset.fingerprint, "rows": rows}
    Path("splits.json").write_text(json.dumps(expected))


def _list_steps(run):
    return [path.name for path in Path(run, "checkpoints/student").iterdir()]


if __name__ == "__main__":
    output_directory = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_data()
        write_runs()
        write_splits()
        for file in Path().rglob("*"):
            if file.suffix in (".yaml", ".txt", ".json"):  # relative paths open anywhere
                file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
        never_read = shutil.ignore_patterns(".lock", "tensorboard", "report.html")
        shutil.copytree(scratch, output_directory, ignore=never_read)
