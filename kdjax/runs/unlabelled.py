"""Data with no labels at all, for which a trained teacher says what there is to predict."""

import dataclasses

from kdjax.backends.mesh import Devices
from kdjax.config.schema import Config
from kdjax.data.dataset import Dataset
from kdjax.data.loader import Loader
from kdjax.errors import KdjaxError
from kdjax.reporting.console import Progress
from kdjax.runs.given import Given
from kdjax.tasks.agreement import Agreement
from kdjax.teachers.opening import check_task_needs_no_labels, open_teacher


def scored_by_teacher(data: Dataset, config: Config, given: Given) -> Dataset:
    """The same examples, with the teacher's answers as the labels of the test split."""
    check_task_needs_no_labels(config.task, "the run")
    teacher = open_teacher(
        config.teacher,
        data,
        config.teacher_precision,
        given.teacher,
        given.framing(data),
        config.loss,
    )
    with Progress("teacher") as progress:
        loader = Loader(data.test, data.modality, Devices.first(), config.data.memory_gb)
        outputs = teacher.logits(loader, progress.teaching)
    if outputs is None:
        raise KdjaxError("with no labels, the teacher must be a model; give teacher.weights")
    task = Agreement(data.task.names)
    test = dataclasses.replace(data.test, task=task, labels=task.answers(outputs).astype("int32"))
    return dataclasses.replace(
        data, task=task, train=dataclasses.replace(data.train, task=task), test=test
    )
