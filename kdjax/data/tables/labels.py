"""A table's label columns, as a task and its encoded labels."""

import dataclasses
import itertools
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from kdjax.config.schema import DataConfig
from kdjax.data.tables import cells, nested
from kdjax.data.tables.listing import Part
from kdjax.data.tables.sheets import Sheet, format_cell
from kdjax.errors import KdjaxError, abridge, quoted
from kdjax.tasks import Task, class_labels

MISSING_LABEL = "-1"  # the convention of `datasets` and scikit-learn
MAX_LABEL_MATRIX_SIZE = 2**28  # rows times classes, for lists of labels


class NoLabels(KdjaxError):
    """The data has none, and nothing says what there is to predict."""


@dataclasses.dataclass(frozen=True)
class LabelReader:
    columns: tuple[str, ...]
    """The label columns. There may be none."""
    config: DataConfig
    task_type: type[Task]

    def create_task(self, parts: Sequence[Part]) -> Task:
        """Returns the task that the training labels define, or else the held-out ones."""
        labelled_parts = [part for part in parts if self._has_labels(part)]
        training_parts = [part for part in labelled_parts if part.split == "train"]
        sheets = [part.sheet for part in training_parts or labelled_parts]
        if not self.task_type.has_numeric_labels:
            class_names = self.config.classes or self._name_classes(parts, sheets)
            return self.task_type.of_groups((), class_names)
        if not sheets:
            raise KdjaxError(
                f"{parts[0].sheet.origin} has no labels, which task="
                f"{self.task_type.__name__.lower()} needs to score a model; label some rows, or "
                "name their columns in data.label"
            )
        names = self.config.classes or self._name_outputs(sheets)
        output_names = tuple(map(str, range(names))) if isinstance(names, int) else names
        values = np.concatenate([self._read_numbers(sheet, output_names) for sheet in sheets])
        values = values[~np.isnan(values[:, 0])]
        if not len(values):
            raise KdjaxError(f"{sheets[0].origin} has no labels under {self.columns[0]}; add some")
        return self.task_type.of(values, names)

    def encode(self, part: Part, task: Task) -> np.ndarray:
        """Returns a label for each row, which is `task.blank` where the row has none."""
        sheet = part.sheet
        labels = task.blank(len(sheet))
        if not self._has_labels(part):
            return labels
        if not task.has_numeric_labels:
            return self._encode_classes(sheet, task.names)
        values = self._read_numbers(sheet, task.names)
        # GLUE's STS-B hides its test scores like this. Elsewhere -1 is an ordinary number.
        is_hidden = part.split != "train" and len(values) > 1 and (values == -1).all()
        is_labelled = ~np.isnan(values[:, 0])
        if is_labelled.any() and not (is_hidden and self.config.run_version >= 3):
            labels[is_labelled] = task.encode(values[is_labelled], sheet.origin, None)
        return labels

    def _has_labels(self, part: Part) -> bool:
        sheet = part.sheet
        if part.split == "unlabelled":
            return False
        if part.split != "train" and not any(map(sheet.find_any, self.columns)):
            return False
        for heading in self._find_headings(sheet):
            if heading in sheet.nested:
                return True
            column = sheet.columns[heading]
            if self.task_type.has_numeric_labels:
                if not all(map(cells.is_missing, column)):
                    return True
            elif any(column):
                return True
        return False

    def _find_headings(self, sheet: Sheet) -> list[str]:
        return [sheet.find_any(name) or sheet.named(name, "data.label") for name in self.columns]

    # One class for each row

    def _name_classes(self, parts: Sequence[Part], sheets: Sequence[Sheet]) -> Sequence[str]:
        for sheet in sheets or [part.sheet for part in parts]:
            for heading in map(sheet.find_any, self.columns):
                if heading is not None and heading in sheet.class_names:
                    return sheet.class_names[heading]
        found = {label for sheet in sheets for label in self._read_classes(sheet)} - {""}
        if self.config.run_version >= 3:
            found = _remove_missing_label(found, sheets)
        held_out_parts = [part for part in parts if part.split != "train"]
        held_out = [part.sheet for part in held_out_parts if self._has_labels(part)]
        if not found and held_out and len(held_out_parts) < len(parts):
            return self._name_classes(held_out_parts, held_out)
        if not found:
            raise NoLabels(
                f"{parts[0].sheet.origin} has no labels; add some, name their column in "
                "data.label, or give a teacher that is trained for this job"
            )
        return class_labels.distinct(found)

    def _read_classes(self, sheet: Sheet) -> list[str]:
        if len(self.columns) > 1:
            raise KdjaxError(
                "classes come from one column; name one in data.label, or set the task"
            )
        (heading,) = self._find_headings(sheet)
        if heading not in sheet.nested:
            labels = sheet.columns[heading]
        else:
            labels = []
            for row, values in enumerate(nested.read_lists(sheet, heading)):
                if values and (len(values) > 1 or isinstance(values[0], dict | list | bytes)):
                    raise KdjaxError(
                        f"{sheet.place(row)} has {quoted(values)} under {heading}; give each row "
                        "one class, or for lists of labels set task=multilabel"
                    )
                labels.append(format_cell(values[0]) if values else "")
        normalized = {label: unicodedata.normalize("NFC", label) for label in set(labels)}
        longest = max(normalized, key=len)
        if len(longest) > class_labels.MAX_NAME_LENGTH and self.config.run_version >= 3:
            raise class_labels.make_length_error(sheet.place(labels.index(longest)), len(longest))
        return [normalized[label] for label in labels]

    def _encode_classes(self, sheet: Sheet, class_names: Sequence[str]) -> np.ndarray:
        labels = self._read_classes(sheet)
        saved_names = sheet.class_names.get(self._find_headings(sheet)[0], ())
        indices = class_labels.match_names(labels, class_names, saved_names)
        for label, index in indices.items():
            if index < 0 and label and class_labels.squeezed(label) != MISSING_LABEL:
                raise _make_unknown_label_error(sheet, labels.index(label), label, class_names)
        return np.array([indices[label] for label in labels], np.int32)

    # Numbers, or a list of classes, for each row

    def _has_lists(self, sheet: Sheet) -> bool:
        headings = self._find_headings(sheet)
        return len(headings) == 1 and nested.has_lists(sheet, headings[0])

    def _name_outputs(self, sheets: Sequence[Sheet]) -> Sequence[str]:
        if not self._has_lists(sheets[0]):
            return self.columns
        heading = self._find_headings(sheets[0])[0]
        if not self.task_type.has_label_lists:
            return nested.name_components(heading, nested.read_vectors(sheets[0], heading).shape[1])
        if heading in sheets[0].class_names:
            return sheets[0].class_names[heading]
        lists = [values for sheet in sheets for values in self._read_label_lists(sheet) if values]
        if _is_multi_hot(lists):
            return [str(index) for index in range(len(lists[0]))]
        if not lists:
            raise KdjaxError(
                f"every list under {heading} in {sheets[0].origin} is empty; fill some"
            )
        return class_labels.distinct(set(itertools.chain.from_iterable(lists)))

    def _read_numbers(self, sheet: Sheet, output_names: Sequence[str]) -> np.ndarray:
        """Returns a matrix in which the rows with no label are NaN."""
        headings = self._find_headings(sheet)
        if not self._has_lists(sheet):
            values = np.stack([_read_number_column(sheet, heading) for heading in headings], 1)
        elif self.task_type.has_label_lists:
            return self._read_multi_hot(sheet, output_names)
        else:
            values = nested.read_vectors(sheet, headings[0], len(output_names))
        is_missing = np.isnan(values)
        is_partial = is_missing.any(1) & ~is_missing.all(1)
        if is_partial.any():
            raise KdjaxError(
                f"{sheet.place(int(is_partial.argmax()))} lacks some of {abridge(headings)}; give "
                "all of a row's labels, or none"
            )
        return values.astype(np.float32)

    def _read_label_lists(self, sheet: Sheet) -> list[list[str] | None]:
        lists: list[list[str] | None] = []
        for row, values in enumerate(nested.read_lists(sheet, self._find_headings(sheet)[0])):
            labels = [_format_label(value) for value in values or ()]
            length = max(map(len, labels), default=0)
            if length > class_labels.MAX_NAME_LENGTH:
                raise class_labels.make_length_error(sheet.place(row), length)
            is_missing = values is None or (bool(labels) and set(labels) <= {"", MISSING_LABEL})
            lists.append(None if is_missing else labels)
        return lists

    def _read_multi_hot(self, sheet: Sheet, class_names: Sequence[str]) -> np.ndarray:
        if len(sheet) * len(class_names) > MAX_LABEL_MATRIX_SIZE:
            raise KdjaxError(
                f"{sheet.origin} has {len(sheet):,} rows and {len(class_names):,} classes, whose "
                f"product is over the limit of {MAX_LABEL_MATRIX_SIZE:,}; use fewer of either"
            )
        lists = self._read_label_lists(sheet)
        present = [labels for labels in lists if labels is not None]
        saved_names = sheet.class_names.get(self._find_headings(sheet)[0], ())
        is_multi_hot = not saved_names and _is_multi_hot(present, len(class_names))
        all_labels = itertools.chain.from_iterable(present)
        indices = class_labels.match_names(all_labels, class_names, saved_names)
        matrix = np.zeros((len(sheet), len(class_names)), np.float16)
        for row, labels in enumerate(lists):
            if labels is None:
                matrix[row] = np.nan
            elif is_multi_hot:
                matrix[row] = [int(label) for label in labels]
            else:
                for label in labels:
                    if indices[label] < 0:
                        raise _make_unknown_label_error(sheet, row, label, class_names)
                    matrix[row, indices[label]] = 1
        return matrix


def _remove_missing_label(labels: set[str], sheets: Sequence[Sheet]) -> set[str]:
    """Returns the training labels without -1, unless the others show that it is a class."""
    others = {label for label in labels if class_labels.squeezed(label) != MISSING_LABEL}
    numbers = [class_labels.squeezed(label) for label in others]
    if others == labels or not others:
        return others
    if len(others) == 1:  # two classes, such as -1 and +1
        return labels
    if not class_labels.are_numbers(numbers):
        return others
    integers = sorted(map(int, numbers))
    if integers[0] < 0:  # a scale, such as -2 to 2
        return labels
    if len(integers) > 2 and integers[0] == 0:  # class indices
        return others
    raise KdjaxError(
        f"{sheets[0].origin} has the labels -1, {abridge(integers)}, where -1 could be a class or "
        f"mean unlabelled; set data.classes=[-1, {abridge(integers)}] or "
        f"data.classes=[{abridge(integers)}]"
    )


def _read_number_column(sheet: Sheet, heading: str) -> np.ndarray:
    if not class_labels.are_numbers(sheet.class_names.get(heading, ())):
        sheet = sheet.with_class_indices([heading])
    return cells.numbers(sheet, sheet.named(heading, "data.label"))


def _format_label(value: Any) -> str:
    return unicodedata.normalize(
        "NFC", format_cell(int(value) if isinstance(value, bool) else value)
    )


def _is_multi_hot(lists: Sequence[list[str]], class_count: int | None = None) -> bool:
    """Whether they are rows of 0s and 1s, and not lists of class names or indices."""
    lengths = set(map(len, lists))
    if len(lengths) != 1 or min(lengths) < 2 or class_count not in (None, *lengths):
        return False
    return set(itertools.chain.from_iterable(lists)) <= {"0", "1"}


def _make_unknown_label_error(
    sheet: Sheet, row: int, label: str, class_names: Sequence[str]
) -> KdjaxError:
    return KdjaxError(
        f"{sheet.place(row)} has label {quoted(label)}, outside the {len(class_names)} classes "
        f"({abridge(class_names)}); correct it, or set data.classes"
    )
