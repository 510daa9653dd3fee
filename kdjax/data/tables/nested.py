"""Cells that hold lists, vectors or images, where other cells hold one value."""

import ast
import contextlib
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kdjax.data.images import files
from kdjax.data.readers import limits
from kdjax.data.tables.columns import Column
from kdjax.data.tables.sheets import Sheet, format_cell
from kdjax.errors import KdjaxError, quoted

SAMPLE_ROWS = 200
MAX_LIST_TEXT_LENGTH = 2**20  # characters; Python's parser takes hundreds of bytes for each
_COMPONENT_NAME = re.compile(r"(.+)\[(\d+)\]")
_LIST_TYPES = (list, tuple, np.ndarray)


def has_lists(sheet: Sheet, name: str) -> bool:
    """Whether a column holds lists, or text such as `[1, 2]` that a CSV writer made of them."""
    if name in sheet.nested:
        return any(isinstance(value, _LIST_TYPES) for value in sheet.nested[name])
    if not next(filter(None, sheet.columns[name]), "").startswith("["):
        return False
    sample = _get_filled_sample(sheet.columns[name])
    return all(_parse_list(cell) is not None for cell in sample)


def has_vectors(sheet: Sheet, name: str) -> bool:
    """Whether a column starts with lists of numbers that are all of one length."""
    if not has_lists(sheet, name):
        return False
    sample = _get_filled_sample(_get_values(sheet, name))
    vectors = [_convert_vector(_convert_list(value)) for value in sample]
    lengths = {0 if vector is None else len(vector) for vector in vectors}
    return len(lengths) == 1 and 0 not in lengths


def has_images(sheet: Sheet, name: str) -> bool:
    """Whether a column holds encoded images, or the `{bytes, path}` objects of `datasets`."""
    for value in _get_filled_sample(sheet.nested.get(name, ())):
        file = _get_file(value)
        if isinstance(file, bytes) and files.is_image(file):
            return True
        if isinstance(file, str) and files.has_image_suffix(file):
            return isinstance(value, Mapping)
    return False


def read_lists(sheet: Sheet, name: str) -> list[list[Any] | None]:
    """Returns each row's list, or None if it is missing. A lone value is a list of one."""
    return [_convert_list(value) for value in _get_values(sheet, name)]


def read_vectors(sheet: Sheet, name: str, length: int | None = None) -> np.ndarray:
    """Returns a float64 matrix, with NaN for a missing vector.

    Args:
        sheet: the table.
        name: the column.
        length: that of every vector; by default that of the first.
    """
    vectors = {}
    for row, values in enumerate(read_lists(sheet, name)):
        if values is None:
            continue
        vector = _convert_vector(values)
        if vector is None or len(vector) != (length or len(vector)):
            raise KdjaxError(
                f"{sheet.place(row)} has {quoted(values)} under {name}; write a list of "
                f"{length or 'one or more'} numbers"
            )
        length = len(vector)
        vectors[row] = vector
    length = length or 1
    limits.check_column_count(f"{sheet.origin} column {name}", length)
    missing_bytes = (len(sheet) - len(vectors)) * length * limits.CELL_BYTES
    if missing_bytes > limits.EXPANSION_THRESHOLD:
        raise KdjaxError(
            f"{len(sheet) - len(vectors):,} rows of {sheet.origin} lack the {length:,} numbers of "
            f"{name}, over the limit of {limits.EXPANSION_THRESHOLD >> 20} MB; remove those rows"
        )
    matrix = np.full((len(sheet), length), np.nan)
    for row, vector in vectors.items():
        matrix[row] = vector
    return matrix


def name_components(name: str, length: int) -> list[str]:
    return [f"{name}[{index}]" for index in range(length)]


def count_components(sheet: Sheet, name: str) -> int:
    """Returns the length of the first vector of a column for which `has_vectors` is true."""
    first_value = _get_filled_sample(_get_values(sheet, name))[0]
    length = int(np.size(_convert_list(first_value) or ()))
    limits.check_column_count(f"{sheet.origin} column {name}", length)
    return length


def expand_vectors(sheet: Sheet, input_names: Iterable[str]) -> Sheet:
    """Adds the columns such as `embedding[0]` that are among `input_names`, from their vectors."""
    components: dict[str, list[str]] = {}
    for input_name in input_names:
        match = _COMPONENT_NAME.fullmatch(input_name)
        if match and input_name not in sheet.columns:
            components.setdefault(match[1], []).append(input_name)
    columns = dict(sheet.columns)
    for vector_name, names in components.items():
        heading = sheet.find_any(vector_name)
        if heading is None:
            continue
        matrix = read_vectors(sheet, heading, len(names))
        for name, values in zip(name_components(vector_name, len(names)), matrix.T, strict=True):
            columns[name] = list(map(format_cell, values.tolist()))
    return dataclasses.replace(sheet, columns=columns)


def match_model_inputs(sheet: Sheet, columns: Sequence[Column]) -> Sheet:
    """Returns the sheet with its vectors and ClassLabel columns as a model's `columns` need."""
    sheet = sheet.with_class_indices(column.name for column in columns if column.categories is None)
    return expand_vectors(sheet, [column.name for column in columns])


def read_images(sheet: Sheet, name: str) -> list[files.File]:
    """Returns each row's encoded image or path."""
    heading = sheet.find_any(name) or sheet.named(name, "data.inputs")
    images: list[files.File] = []
    for row, value in enumerate(_get_values(sheet, heading)):
        file = _get_file(value)
        if isinstance(file, bytes):
            images.append(file)
            continue
        if not file:
            raise KdjaxError(f"{sheet.place(row)} has no image under {name}; remove the row")
        path = sheet.folder / Path(file.replace("\\", "/")).expanduser()
        if not path.is_file():
            raise KdjaxError(
                f"{sheet.place(row)} names {quoted(str(path))}, which is no file; "
                "paths start from the table's own directory"
            )
        images.append(path)
    return images


def _get_values(sheet: Sheet, name: str) -> Sequence[Any]:
    return sheet.nested[name] if name in sheet.nested else sheet.columns[name]


def _get_filled_sample(values: Iterable[Any]) -> list[Any]:
    sample = []
    for value in values:
        if isinstance(value, (*_LIST_TYPES, Mapping, bytes)) or format_cell(value):
            sample.append(value)
        if len(sample) == SAMPLE_ROWS:
            break
    return sample


def _get_file(value: Any) -> bytes | str | None:
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path")
    return value if isinstance(value, bytes | str) else None


def _convert_list(value: Any) -> list[Any] | None:
    if isinstance(value, np.ndarray):
        return np.atleast_1d(value).tolist()
    if isinstance(value, list | tuple):
        return list(value)
    cell = format_cell(value)
    if not cell:
        return None
    parsed = _parse_list(cell)
    return [value] if parsed is None else parsed


def _parse_list(cell: str) -> list[Any] | None:
    """Parses a list as JSON, Python or NumPy prints it."""
    if not (cell.startswith("[") and cell.endswith("]")) or len(cell) > MAX_LIST_TEXT_LENGTH:
        return None
    with contextlib.suppress(ValueError):
        return [float(item) for item in cell[1:-1].replace(",", " ").split()]
    try:
        # NumPy prints no commas, and Python would concatenate its strings.
        parsed = ast.literal_eval(re.sub(r"(?<=[^\s,\[]['\"])\s+(?=['\"])", ",", cell))
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    return parsed if isinstance(parsed, list) else None


def _convert_vector(values: list[Any] | None) -> np.ndarray | None:
    """Returns the numbers at any depth in one dimension, or None if there is anything else."""
    if not values or isinstance(values[0], str | bytes):
        return None
    try:
        vector = np.array(values, np.float64).ravel()
    except (ValueError, TypeError, OverflowError):
        return None
    return vector if len(vector) else None
