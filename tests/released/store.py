"""Stores this release's formats for later ones to open: python -m tests.released.store

Run it once for each release that changes a format. What earlier releases stored never changes.
"""

import contextlib
import importlib.metadata
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

import kdjax
from kdjax import sweep
from kdjax.formats import model_folder
from tests import helpers
from tests.language import tiny as language
from tests.text import tiny as text

SMALL = {
    "confirm": False,
    "data": {"source": "data.npz", "validation": 16},
    "teacher": {
        "model": "mlp",
        "options": {"hidden": [8]},
        "train": {"epochs": 6, "batch_size": 16, "learning_rate": 0.02},
    },
    "student": {"model": "mlp", "options": {"hidden": [4], "dropout": 0.1}},
    "train": {"epochs": 2, "batch_size": 16, "learning_rate": 0.02},
}
# These put every kind of state into a checkpoint.
RICH = [
    "checkpoint_seconds=0",
    "train.average=0.9",
    "train.augment={shift: 1, flip: true, mixup: 0.2}",
    "loss.feature_weight=0.1",
    "loss.features=[{student: hidden1, teacher: hidden1, loss: fitnet}]",
]


def write():
    y = np.arange(120) % 3
    x = helpers.images(120, (6, 6, 3)) // 2 + 127 * np.eye(3, dtype=np.uint8)[y, None, None]
    splits = {"x_train": x[:96], "y_train": y[:96], "x_test": x[96:], "y_test": y[96:]}
    np.savez("data.npz", **splits, class_names=["red", "green", "blue"])

    config = helpers.saved(SMALL, Path("config.yaml"))
    kdjax.distill(config, ["workdir=run", *RICH])
    assert not sweep.main(["--config", str(config), "workdir=sweep", "--grid=loss.temperature=2"])
    config.unlink()

    cnn = helpers.predictor("resnet8", (6, 6, 3), classes=3)
    for name, buffer in cnn.variables.buffers.items():
        cnn.variables.buffers[name] = buffer + np.linspace(0, 1, len(buffer), dtype=np.float32)
    model_folder.save(cnn, Path("resnet8"))
    np.save("resnet8-logits.npy", cnn(splits["x_test"]))


def write_other_kinds():
    """A run on a table, one on texts and one of a language model, and what each student gives."""
    texts, labels = text.reviews(80)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 8}
    text.saved(Path("bert"), **sizes, max_position_embeddings=32)
    language.saved(Path("llama"), **sizes, max_position_embeddings=32)
    text.write_rows(Path("texts.csv"), ["text", "label"], texts, labels)
    language.write_records(Path("language.jsonl"), language.texts(60))
    towns, ages = np.resize(["Oslo", "Rome", ""], 80), ["", *np.arange(79) % 50]
    text.write_rows(Path("table.csv"), ["town", "age", "label"], towns, ages, np.arange(80) % 50)

    def cut_from(weights):
        student = {"from_teacher": {"hidden": 4}}
        return {"teacher": {"weights": weights, "min_accuracy": 0}, "student": student}

    table = SMALL | {"task": "regression", "data": {"source": "table.csv"}}
    rows = {"source": "language.jsonl", "sequence_length": 32}
    jobs = {
        "table": (table, [{"town": "Rome", "age": 7}, {"town": None, "age": None}]),
        "texts": (cut_from("bert") | {"data": {"source": "texts.csv"}}, texts[:3]),
        "language": (cut_from("llama") | {"task": "language_model", "data": rows}, ["ba be"]),
    }
    expected = {}
    for name, (job, inputs) in jobs.items():
        brief = {"workdir": name, "baseline": False, "checkpoint_seconds": 0}
        student = kdjax.distill(job | brief | {"train": SMALL["train"]}).load()
        expected[name] = {"inputs": inputs, "outputs": student(inputs).tolist()}
    Path("other-kinds.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write()
        write_other_kinds()
        for file in Path().rglob("*"):
            if file.suffix in (".yaml", ".txt", ".json"):  # relative paths open anywhere
                file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
        target = Path(__file__).parent / importlib.metadata.version("kdjax")
        never_read = shutil.ignore_patterns(".lock", "tensorboard", "report.html")
        shutil.copytree(scratch, target, ignore=never_read)
