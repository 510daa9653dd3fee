"""GPT-2 teaching DistilGPT-2 on WikiText-2."""

import functools
import tempfile
from pathlib import Path

import numpy as np

from experiments.speed.bench import STYLES, Row, in_turns

TEACHER, STUDENT = "openai-community/gpt2", "distilbert/distilgpt2"
BATCH, EPOCHS, TOP_K = 8, 3, 64
CHARACTERS = 4  # in a token, or a few fewer


def step(bench):
    """With a live teacher. An accelerator gets longer rows, in bfloat16."""
    length, precision = (1024, "bfloat16") if bench.on_gpu else (256, "float32")

    def ours():
        changes = {"train.epochs": 4, "train.precision": precision}
        side = _train(bench, length, 20 if bench.on_gpu else 2, changes)
        seconds, steps = (
            np.diff([row[key] for row in side.facts["rows"][:-1]]) for key in ("seconds", "step")
        )
        return side._replace(seconds=np.median(seconds / steps))

    sides = in_turns({"kdjax": ours} | _rivals(bench, length, precision), bench.rounds)
    name = f"step: gpt2 → distilgpt2, {BATCH} × {length} tokens, {precision}"
    yield Row(name, "1.2×, half the memory", sides.pop("kdjax"), sides)


def step_and_job(bench):
    """The job is a whole process. PyTorch's is its start, plus its step for each of ours."""
    (row,) = step(bench)
    yield row
    if bench.on_gpu:  # whose step has longer rows
        return
    ours = _train(bench, 256, 8, {"train.epochs": EPOCHS, "teacher.top_k": TOP_K})
    steps = ours.facts["rows"][-1]["step"]
    rivals = {
        style: side._replace(seconds=side.facts["loading"] + steps * side.seconds)
        for style, side in row.rivals.items()
    }
    yield Row(f"{EPOCHS} epochs, {steps} steps, top_k against a live teacher", "1.5×", ours, rivals)


def _rivals(bench, length, precision):
    given = {"length": length, "precision": precision, "batch": BATCH}
    given |= {"teacher": bench.model(TEACHER), "student": bench.model(STUDENT)}
    return {x: functools.partial(bench.rival, "torch_language", style=x, **given) for x in STYLES}


def _train(bench, length, steps, changes):
    text = (bench.data / "wikitext2/train.txt").read_text(encoding="utf-8")
    with tempfile.TemporaryDirectory() as folder:
        for name, rows in ("train", steps * BATCH), ("test", 1):
            Path(folder, f"{name}.txt").write_text(text[: rows * length * CHARACTERS], "utf-8")
        fixed = {
            "data": {"source": folder, "sequence_length": length},
            "teacher": {"weights": bench.model(TEACHER, "hf:"), "min_accuracy": 0},
            "student": {"weights": bench.model(STUDENT, "hf:")},
            "train.evaluate_every": 100,
        }
        return bench.train("language_model", fixed | changes, probed=bench.on_gpu)
