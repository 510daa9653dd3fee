"""The objects that are passed to `kdjax.distill`, and the config sections that stand for them."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kdjax.config.fields import OBJECT, Section
from kdjax.config.schema import DataConfig
from kdjax.data.dataset import Dataset
from kdjax.data.readers.frames import FrameShard
from kdjax.data.readers.huggingface import is_dataset, wrap_dataset
from kdjax.data.readers.shards import RecordSource
from kdjax.errors import KdjaxError, abridge, first_line
from kdjax.models.catalogue import is_model_name, is_untrained
from kdjax.models.pure_module import has_weights


@dataclasses.dataclass(frozen=True)
class Given:
    """A config holds only names for these."""

    arrays: Mapping[str, np.ndarray] | RecordSource | None = None
    teacher: Any = None
    student: Any = None
    table: Any = None
    """The data or its `x_train`, if that came as a table with named columns."""

    def __bool__(self) -> bool:
        return any(one is not None for one in (self.arrays, self.teacher, self.student))

    def framing(self, data: Dataset) -> Callable[[np.ndarray], Any]:
        """What puts rows in the container that the training inputs came in."""
        if self.table is None or data.modality.is_tokenised:
            return lambda rows: rows
        names = [one.name for one in getattr(data.modality, "columns", ())] or self.table.columns
        return lambda rows: type(self.table)(dict(zip(names, map(list, rows.T), strict=True)))


def take_objects(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], Given]:
    """The keywords as plain sections of a config, and the objects that were in them."""
    sections = dict(keywords)
    found: dict[str, Any] = {}
    if "data" in sections:
        sections["data"], found = _data(sections["data"])
    for role in {"teacher", "student"} & sections.keys():
        sections[role], found[role] = _model(role, sections[role])
    return sections, Given(**found)


def _data(value: Any) -> tuple[Any, dict[str, Any]]:
    if isinstance(value, str | os.PathLike):
        return {"source": os.fspath(value)}, {}
    if isinstance(value, Section):
        return value, {}
    value = {"source": value} if is_dataset(value) or hasattr(value, "columns") else value
    if not isinstance(value, Mapping):
        raise KdjaxError(
            f"data is a {type(value).__name__}; pass a source, a data frame, a Dataset, a "
            "DatasetDict, or a dict with x_train, y_train, x_test and y_test"
        )
    source = value.get("source")
    if is_dataset(source):
        records = wrap_dataset(source, "the dataset")
        return dict(value) | {"source": f"{OBJECT}dataset"}, {"arrays": records}
    if hasattr(source, "columns"):
        records = RecordSource((FrameShard(origin="the table", table=source),))
        return dict(value) | {"source": f"{OBJECT}table"}, {"arrays": records, "table": source}
    section = {key: value[key] for key in value if key in DataConfig.model_fields}
    saved = section.pop("source") if isinstance(section.get("source"), Mapping) else value
    if "source" in section:
        return value, {}
    given = {name: saved[name] for name in saved if name not in DataConfig.model_fields}
    tables = {name: x for name, x in given.items() if name[0] in "xX" and hasattr(x, "columns")}
    first = next(iter(tables.values()), None)
    for name, table in tables.items():
        if first is not None and list(table.columns) != list(first.columns):
            raise KdjaxError(
                f"{name} must have the columns {abridge(first.columns)}, in that order"
            )
    arrays = {name: _as_array(name, x) for name, x in given.items()}
    return section | {"source": f"{OBJECT}arrays"}, {"arrays": arrays, "table": first}


def _as_array(name: str, value: Any) -> np.ndarray:
    try:
        if name[0] in "xX" and _holds_strings(value):
            return np.asarray(value, object)
        array = np.asarray(value)
        # Tables hold text, and columns of mixed types, as Python objects.
        return np.array(array.tolist()) if array.dtype == object else array
    except (TypeError, ValueError, RuntimeError) as error:
        raise KdjaxError(
            f"{name} cannot be made a NumPy array ({first_line(error)}); convert it"
        ) from error


def _holds_strings(value: Any) -> bool:
    first = (
        value[:1] if isinstance(value, list | tuple) else np.array(np.asarray(value), ndmin=1)[:1]
    )
    return any(isinstance(cell, str) for cell in np.asarray(first, object).flat)


def _model(role: str, value: Any) -> tuple[Any, Any]:
    if isinstance(value, str | os.PathLike):
        text = os.fspath(value)
        is_name = isinstance(value, str) and is_model_name(text) and not Path(text).exists()
        return {"model" if is_name else "weights": text}, None
    if isinstance(value, Section):
        return value, None
    section = dict(value) if isinstance(value, Mapping) else {"model": value}
    if isinstance(model := section.get("model"), str | None):
        return section, None
    origin = model if hasattr(model, "__qualname__") else type(model)
    name = f"{origin.__module__}:{origin.__qualname__}"
    if role == "teacher" and not is_untrained(model):
        if not (has_weights(model) and "train" in section):
            name = f"{OBJECT}{origin.__qualname__}"
    elif not (is_untrained(model) or has_weights(model)):
        raise KdjaxError(
            f"the student is a {origin.__qualname__}; pass a Flax module, class or factory, the "
            "name of a built-in model, or a model folder's path"
        )
    return section | {"model": name}, model
