"""Stops a run whose teacher is plainly not what its user takes it for."""

import logging
import shlex

import numpy as np

from kdjax.config import text
from kdjax.config.schema import TeacherConfig
from kdjax.data.dataset import Split
from kdjax.errors import KdjaxError, abridge

log = logging.getLogger(__name__)


def examine(section: TeacherConfig, name: str, split: Split, outputs: np.ndarray) -> None:
    """Shows the teacher's score on a split, and refuses one that is misordered or has no skill."""
    if not (section.needs_training or section.fits_head or section.classes):
        check_order("the teacher", split, outputs)
    task, outputs, labels = split.task, outputs[split.labelled], split.labels[split.labelled]
    key, metric = next(iter(task.metrics.items()))
    score = task.measure(task.answers(outputs), labels)[key]
    log.info(f"The teacher's {name} {metric.name} is {metric.show(score)}.")
    task.check_skill(outputs, labels, section)


def check_order(teacher: str, split: Split, outputs: np.ndarray) -> None:
    """Refuses a teacher that would be far better if some of its outputs changed places."""
    task, names = split.task, np.array(split.task.names)
    if (best := task.misplaced(outputs[split.labelled], split.labels[split.labelled])) is not None:
        moved = best != np.arange(len(names))
        swaps = map("{} for {}".format, names[best[moved]], names[moved])
        advice = f"teacher.classes={text.inline(names[np.argsort(best)].tolist())}"
        raise KdjaxError(
            f"{teacher} has its {task.noun} in another order than the data: it answers "
            f"{abridge(swaps)}; set {shlex.quote(advice)}"
        )
