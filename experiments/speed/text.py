"""Text classifiers on SST-2's sentences, and on long texts that are several of them joined."""

import functools
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from experiments.speed.bench import Row, in_turns, step_seconds

TEACHER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TINY, MINILM = "google/bert_uncased_L-2_H-128_A-2", "sentence-transformers/all-MiniLM-L6-v2"
BATCH, EPOCHS, LONG = 32, 3, 16
# The student, the sentences in a text and the steps in an epoch.
STEPS = {(TINY, 1, 200): "2×", (MINILM, 1, 20): "1.2×", (TINY, LONG, 12): ""}


def sample(data, count, joined=1):
    """Labels and texts."""
    lines = Path(data, "sst2/train.tsv").read_text(encoding="utf-8").splitlines()[1:]
    rows = np.random.default_rng(0).permutation(lines)[: count and count * joined]
    labels, texts = zip(*(str(row).split("\t") for row in rows), strict=True)
    starts = range(0, len(texts), joined)
    return [int(labels[n]) for n in starts], [" ".join(texts[n : n + joined]) for n in starts]


def steps(bench, targets=STEPS):
    """With cached logits. PyTorch groups its batches by length, and kdjax's are random."""
    for (student, joined, count), target in targets.items():
        with tempfile.TemporaryDirectory() as folder:
            labels, texts = sample(bench.data, count * BATCH, joined)
            for name, size in ("train", len(texts)), ("test", 8):
                rows = ({"label": y, "text": x} for y, x in zip(labels, texts[:size], strict=False))
                Path(folder, f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
            np.save(f"{folder}/logits.npy", np.float32(4 * np.eye(2)[labels] - 2))
            changes = {
                "data.source": folder,
                "teacher": {"logits": f"{folder}/logits.npy"},
                "student.weights": bench.model(student, "hf:"),
                "train": {"epochs": 5, "batch_size": BATCH, "evaluate_every": 5},
            }
            given = {
                "data": bench.data,
                "student": bench.model(student),
                "joined": joined,
                "steps": count,
            }
            sides = in_turns(
                {
                    "kdjax": functools.partial(_our_step, bench, changes),
                    "grouped": functools.partial(bench.rival, "torch_text", what="step", **given),
                },
                bench.rounds,
            )
        name = "BERT-Tiny" if student == TINY else "MiniLM-L6"
        yield Row(f"step: {name}{_size(joined)}", target, sides.pop("kdjax"), sides)


def passes(bench):
    for joined, count, target in (1, 2048, "1.2×"), (LONG, 128, ""):
        run = functools.partial(bench.rival, data=bench.data, count=count, joined=joined)
        sides = in_turns(
            {
                "kdjax": functools.partial(run, "text", python=sys.executable),
                "sorted": functools.partial(run, "torch_text", what="teacher_pass"),
            },
            bench.rounds,
        )
        yield Row(f"DistilBERT's pass, a text{_size(joined)}", target, sides.pop("kdjax"), sides)


def job(bench):
    """It needs `accelerate` beside transformers."""
    changes = {
        "data.source": bench.data / "sst2",
        "teacher.weights": f"hf:{TEACHER}",
        "train.epochs": EPOCHS,
        "train.augment": {},
    }
    rival = functools.partial(bench.rival, "torch_text", what="trainer", data=bench.data)
    ours = functools.partial(bench.train, "text", changes)
    sides = in_turns({"kdjax": ours, "Trainer": rival}, bench.rounds)
    yield Row("SST-2, three epochs of BERT-Tiny", "6×", sides.pop("kdjax"), sides)


def _our_step(bench, changes):
    return step_seconds(bench.train("text", changes, probed=bench.on_gpu), BATCH)


def _size(joined):
    return f", of {joined} sentences" * (joined > 1)


def _our_pass(data, count, joined):
    from kdjax.backends.mesh import Devices
    from kdjax.config.schema import DataConfig, TeacherConfig
    from kdjax.data import arrays
    from kdjax.data.dataset import Dataset
    from kdjax.data.loader import Loader
    from kdjax.formats.pretrained import prepare_predictor
    from kdjax.models.inference import predict_logits
    from kdjax.tasks.classification import Classification

    y, x = map(np.array, sample(data, count, joined))
    given = {"x_train": x, "y_train": y, "x_test": x, "y_test": y}
    config = DataConfig(source="demo")
    contents = arrays.from_arrays(given, config, Classification)
    data = Dataset(contents.modality, contents.task, **contents.splits)
    teacher = prepare_predictor(TeacherConfig(weights=f"hf:{TEACHER}"), data, 0, trains=False)
    loader = Loader(data.train, data.modality, Devices.first(), 1)
    for _ in range(2):  # the first compiles
        started = time.perf_counter()
        predict_logits(teacher.model, teacher.variables, loader)
    return (time.perf_counter() - started) / count


if __name__ == "__main__":
    print(json.dumps({"seconds": _our_pass(**json.loads(sys.argv[1]))}))
