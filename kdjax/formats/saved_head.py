"""What a checkpoint says its head predicts, and how those outputs map to the data's."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Self

from kdjax.errors import KdjaxError, abridge
from kdjax.tasks import Task, key_of
from kdjax.tasks.class_labels import squeezed

_INDEX_NAME = r"(LABEL_|-)?\d+"
_WORDNET_ID = r"n\d{8}"  # ImageNet's directories, which sort in the order of its models' outputs


@dataclasses.dataclass(frozen=True)
class SavedHead:
    """A checkpoint's metadata on its head. What it does not state is empty or None."""

    origin: str
    output_names: tuple[str, ...] = ()
    task_key: str | None = None
    task_setting: str = ""
    """The setting that gives `task_key`, as `name=value`."""
    unsupported_class: str | None = None
    """The transformers class, if its head is for none of our tasks, such as a token classifier."""
    is_from_kdjax: bool = False

    @classmethod
    def from_task(cls, origin: str, task: Task) -> Self:
        """Describes the head of a kdjax model."""
        return cls(origin, task.names, key_of(task), f"task={key_of(task)}", is_from_kdjax=True)

    def match_outputs(self, task: Task) -> tuple[str, ...] | None:
        """Returns the task's names in the order of the outputs, or None for another task's head."""
        if self.unsupported_class or self.task_key not in (None, key_of(task)):
            return None
        return match_names(self.output_names, task.names)

    def match_teacher_outputs(
        self, task: Task, classes: tuple[str, ...] | None
    ) -> tuple[str, ...] | None:
        """Like `match_outputs`, for a teacher whose head cannot be replaced.

        Args:
            task: the data's.
            classes: `teacher.classes`, which overrides the saved names.

        Returns:
            The task's names in the order of the outputs, or None for a single output.

        Raises:
            KdjaxError: if the head predicts something else.
        """
        remedy = "set teacher.finetune=head or teacher.finetune=true to train a new head"
        if self.unsupported_class:
            raise KdjaxError(
                f"{self.origin} has architectures=[{self.unsupported_class}], whose head is not "
                f"for task={key_of(task)}; {remedy}"
            )
        if self.task_key not in (None, key_of(task)):
            raise KdjaxError(
                f"{self.origin} has {self.task_setting}, but the run has task={key_of(task)}; "
                f"set task={self.task_key}, or {remedy}"
            )
        names = classes or match_names(self.output_names, task.names)
        # Other libraries give a single output an arbitrary name, such as `score`.
        if names is None and (self.is_from_kdjax or len(self.output_names) > 1):
            if len(self.output_names) == len(task.names):
                remedy = f"list the data's in teacher.classes, in the teacher's order, or {remedy}"
            raise KdjaxError(
                f"{self.origin} is for {len(self.output_names)} {task.noun} "
                f"({abridge(self.output_names)}) and the data has {len(task.names)} {task.noun} "
                f"({abridge(task.names)}); {remedy}"
            )
        return names


def match_names(output_names: Sequence[str], data_names: Sequence[str]) -> tuple[str, ...] | None:
    """Returns `data_names` in the order of `output_names`, or None if they do not correspond.

    Names match regardless of case and spaces. If either side has only indices for names, such as
    `LABEL_0`, or there are no `output_names`, outputs match by position.
    """
    if not output_names:
        return tuple(data_names)
    if len(output_names) != len(data_names):
        return None
    if sorted(output_names) == sorted(data_names):
        return tuple(output_names)
    spellings = {squeezed(name): name for name in data_names}
    respelled = tuple(spellings.get(squeezed(name), "") for name in output_names)
    if sorted(respelled) == sorted(data_names):
        return respelled
    has_indices = _match_all(_INDEX_NAME, output_names) or _match_all(_INDEX_NAME, data_names)
    if has_indices or _match_all(_WORDNET_ID, output_names) != _match_all(_WORDNET_ID, data_names):
        return tuple(data_names)
    return None


def _match_all(pattern: str, names: Sequence[str]) -> bool:
    return all(re.fullmatch(pattern, name) for name in names)
