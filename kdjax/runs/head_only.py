"""A second baseline for a pretrained student: a new linear head, with the rest left as it is.

With few labels, that can be far better than training all of it.
"""

from kdjax import storage
from kdjax.backends.hosts import largest_across_hosts, on_lead
from kdjax.backends.mesh import Devices
from kdjax.reporting.console import Progress
from kdjax.reporting.outcome import HEAD_ONLY
from kdjax.runs import results
from kdjax.runs.stage import Stage
from kdjax.runs.workdir import Workdir
from kdjax.teachers.headed import FEWEST_LABELS, HeadedTeacher
from kdjax.teachers.live import FlaxTeacher

MOST_LABELS = 5000  # with more, fitting is slow, and training all of the model does better


def suits(student: Stage) -> bool:
    train, features = student.data.train, student.start.model.output_shapes[1]
    labels = len(set(train.identities[train.labelled]))
    is_pretrained = "student's starting point" in student.inputs.contents
    return is_pretrained and "pooled" in features and FEWEST_LABELS <= labels <= MOST_LABELS


def fit(student: Stage, folder: Workdir) -> None:
    """Scores it and puts it in the folder, unless it is there already."""
    data, body = student.data, FlaxTeacher(student.start, "float32")
    model = HeadedTeacher(body, None, data, student.recipe.objective.weights)
    inputs = storage.fingerprint(model.fingerprint, data.fingerprint)
    if not largest_across_hosts(folder.summary().get(HEAD_ONLY, {}).get("inputs") != inputs):
        return
    loaders = results.held_out_loaders(
        data, Devices.first().sharding(student.devices.shards), student.config.data.memory_gb
    )
    with Progress("head only") as progress:
        facts = model.prepare(loaders["test"].of(data.train), progress.teaching)
        logits = {name: model.logits(one, progress.teaching) for name, one in loaders.items()}
    known = facts | {"parameters": model.parameters, "train_seconds": 0, "inputs": inputs}
    on_lead(lambda: results.save(folder, HEAD_ONLY, model.predictor, data, logits, known))
