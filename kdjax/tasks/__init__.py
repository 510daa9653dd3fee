"""What models predict. A new task is a file here and a line in `TASKS`."""

from kdjax.config.schema import LANGUAGE
from kdjax.errors import KdjaxError, suggest
from kdjax.tasks.classification import Classification
from kdjax.tasks.language import LanguageModelling
from kdjax.tasks.multilabel import Multilabel
from kdjax.tasks.regression import Regression
from kdjax.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "multilabel": Multilabel,
    "regression": Regression,
    LANGUAGE: LanguageModelling,
}


def find_task(key: str) -> type[Task]:
    if key not in TASKS:
        raise KdjaxError(f"there is no task {key}; {suggest(key, TASKS)}")
    return TASKS[key]


def key_of(task: Task) -> str:
    return next(key for key, kind in TASKS.items() if isinstance(task, kind))
