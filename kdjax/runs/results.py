"""Scores a finished model and puts it in the run's folder."""

import shutil
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from kdjax import storage
from kdjax.backends.mesh import Devices
from kdjax.data.dataset import Dataset
from kdjax.data.loader import Loader
from kdjax.formats import model_folder, training_record
from kdjax.models.predictor import Predictor
from kdjax.reporting.metrics import MetricsLog, read_rows
from kdjax.runs.workdir import Workdir


def held_out_loaders(data: Dataset, devices: Devices, memory_gb: float) -> dict[str, Loader]:
    """The validation split, if there is one, and then the test split."""
    splits = {name: split for name, split in data.splits.items() if name != "train"}
    return {
        name: Loader(split, data.modality, devices, memory_gb) for name, split in splits.items()
    }


def save(
    folder: Workdir,
    role: str,
    predictor: Predictor | None,
    data: Dataset,
    logits: dict[str, np.ndarray],
    facts: dict[str, Any],
) -> None:
    """`logits` are by split. A teacher that is no Flax model has no `predictor`."""
    entry: dict[str, Any] = {f"test_{metric}": None for metric in data.task.metrics}
    for split, values in logits.items():
        entry |= data.task.scores(split, values, data.splits[split].labels)
    if "test" in logits:
        storage.write_array(folder.path / "predictions" / f"{role}.npy", logits["test"])
    if predictor:
        training_record.write(folder.path, predictor.trained_on)
        model_folder.save(predictor, folder.path / role)
        entry["parameters"] = predictor.model.parameters
        entry["size_bytes"] = storage.size(folder.path / role / "model.safetensors")
    folder.record(role, entry | facts)


def copy_model(trial: Workdir, run: Workdir, role: str) -> None:
    """Makes a trial's model the `role` of the run or sweep that it belongs to."""
    with storage.atomic(run.path / role) as scratch:
        shutil.copytree(storage.local_copy(trial.path / "student"), scratch)
    training_record.copy(trial.path, run.path)


def copy_trial(trial: Workdir, run: Workdir, role: str) -> None:
    """Like `copy_model`, with the trial's predictions and metrics. It skips an earlier copy."""
    entry, trial_entry = run.summary().get(role, {}), trial.summary()["student"]
    is_copied = entry.get("member") == trial.path.name and entry["epochs"] == trial_entry["epochs"]
    if is_copied and run.has_finished(role):
        return
    copy_model(trial, run, role)
    predictions = storage.read_array(trial.path / "predictions" / "student.npy")
    storage.write_array(run.path / "predictions" / f"{role}.npy", predictions)
    rows = [{key: row[key] for key in row if key != "stage"} for row in read_rows(trial.path)]
    MetricsLog(run.path, role).restart(rows)


def latency_ms(call: Callable[[], object]) -> float | None:
    """None if the call gives nothing."""
    if call() is None:  # this one compiles
        return None
    times: list[float] = []
    while len(times) < 3 or (len(times) < 100 and sum(times) < 0.1):
        started = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - started)
    return 1000 * float(np.median(times))
