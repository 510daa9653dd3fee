"""Extends `roles.assign` to the columns that hold lists, vectors, objects or images."""

import dataclasses

from kdjax.config.schema import DataConfig
from kdjax.data.tables import nested, roles
from kdjax.data.tables.listing import LABEL_HEADINGS, the_one
from kdjax.data.tables.sheets import NESTED_TYPES, Sheet, fold, format_cell
from kdjax.errors import KdjaxError
from kdjax.tasks import Task


def select_columns(sheet: Sheet, config: DataConfig, task_type: type[Task]) -> roles.Roles:
    """Returns the input and label columns. A vector input is named by its components."""
    if config.run_version < 3:
        return roles.assign(sheet, config)
    image_name = _find_image_column(sheet, config)
    if image_name is not None:
        config = config.model_copy(update={"kind": "pixels", "inputs": (image_name,)})
    vector_names = [
        name
        for name in (*sheet.columns, *sheet.nested)
        if (name in sheet.nested or config.kind != "text") and nested.has_vectors(sheet, name)
    ]
    label_list_names = [
        name
        for name in (*sheet.columns, *sheet.nested)
        if _may_hold_label_lists(sheet, name, config, task_type)
    ]
    # As constant numbers, these are never taken for texts or ids.
    placeholders = dict.fromkeys([*vector_names, *label_list_names], ["0"] * len(sheet))
    if image_name is not None:
        placeholders[image_name] = ["0"] * len(sheet)
    unused_names = [name for name in sheet.nested if name not in placeholders]
    if not config.inputs:
        for name in unused_names:
            _check_not_mixed(sheet, name)
    found = roles.assign(dataclasses.replace(sheet, columns=sheet.columns | placeholders), config)

    notes = [f"the column {name}, which holds lists or objects" for name in unused_names]
    labels = found.labels
    is_stray_vector = any(name in sheet.nested and name not in label_list_names for name in labels)
    if is_stray_vector and not task_type.has_numeric_labels:
        notes.append(f"the column {labels[0]}")
        labels = ()
    inputs = []
    for name in found.inputs:
        if found.kind == "table" and name in vector_names:
            inputs += nested.name_components(name, nested.count_components(sheet, name))
        elif name in placeholders and name != image_name and not config.inputs:
            notes.append(f"the column {name}, which holds lists")
        else:
            inputs.append(name if name == image_name else sheet.named(name, "data.inputs"))
    if not inputs:
        raise KdjaxError(f"{sheet.origin} has no column to learn from; set data.inputs")
    return roles.Roles(found.kind, inputs, labels, (*found.passed_over, *notes))


def _find_image_column(sheet: Sheet, config: DataConfig) -> str | None:
    """Returns the column of embedded images that the config selects, if there is one."""
    if config.kind not in (None, "pixels"):
        return None
    named = [sheet.find_any(name) for name in config.inputs]
    names = [name for name in sheet.nested if not named or name in named]
    image_names = [name for name in names if nested.has_images(sheet, name)]
    if not image_names:
        return None
    return the_one(sheet, config.inputs if len(named) > 1 else image_names, "images", "data.inputs")


def _may_hold_label_lists(
    sheet: Sheet, name: str, config: DataConfig, task_type: type[Task]
) -> bool:
    if name not in sheet.nested and not task_type.has_label_lists:
        return False
    if config.label:
        is_candidate = fold(name) in map(fold, config.label)
    else:
        is_candidate = task_type.has_label_lists or fold(name) in LABEL_HEADINGS
    return is_candidate and nested.has_lists(sheet, name)


def _check_not_mixed(sheet: Sheet, name: str) -> None:
    """One malformed row must not make a column of texts unused."""
    is_nested = [isinstance(value, NESTED_TYPES) for value in sheet.nested[name]]
    pairs = zip(sheet.nested[name], is_nested, strict=True)
    if any(not value_is_nested and format_cell(value) for value, value_is_nested in pairs):
        raise KdjaxError(
            f"{sheet.place(is_nested.index(True))} has a list or an object under {name}, where "
            "other rows have one value; correct it, or list the other columns in data.inputs"
        )
