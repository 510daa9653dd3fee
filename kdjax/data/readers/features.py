"""The column types of Hugging Face `datasets`, as JSON, which Parquet files hold as metadata."""

import json
import unicodedata
from collections.abc import Callable, Mapping
from typing import Any

from kdjax.errors import quoted

Features = Mapping[str, Any]
"""By column name, what `datasets.Features.to_dict` gives."""
Decoder = Callable[[Any], Any]


def get_class_names(feature: Any) -> tuple[str, ...] | None:
    """Returns the names of a ClassLabel, or of a list of them, in index order."""
    element = _get_element_feature(feature)
    if element is not None:
        return get_class_names(element)
    if not isinstance(feature, dict) or feature.get("_type") != "ClassLabel":
        return None
    if not isinstance(feature.get("names"), list):
        return None
    names: dict[str, None] = {}
    for index, saved_name in enumerate(feature["names"]):
        name = unicodedata.normalize("NFC", str(saved_name)).strip() or str(index)
        # Classes can share a name, as ImageNet's two cranes do.
        names[f"{name} ({index})" if name in names else name] = None
    return tuple(names)


def create_decoder(feature: Any) -> Decoder | None:
    """Returns the function from a stored value to its meaning, or None if they are the same.

    A ClassLabel's index becomes its name, and -1 becomes None. A Json value is parsed. The
    function raises ValueError for an invalid value.
    """
    element = _get_element_feature(feature)
    if element is not None:
        return _create_list_decoder(element)
    if not isinstance(feature, dict):
        return None
    class_names = get_class_names(feature)
    if class_names:
        return lambda index: _get_class_name(index, class_names)
    if feature.get("_type") == "Json":
        return lambda text: json.loads(text) if isinstance(text, str) else text
    return None if isinstance(feature.get("_type"), str) else _create_struct_decoder(feature)


def _get_element_feature(feature: Any) -> Any:
    if isinstance(feature, list):
        return feature[0] if feature else None
    if isinstance(feature, dict) and feature.get("_type") in ("List", "LargeList", "Sequence"):
        return feature.get("feature")
    return None


def _create_list_decoder(element_feature: Any) -> Decoder | None:
    decode = create_decoder(element_feature)
    if decode is None:
        return None
    return lambda values: list(map(decode, values)) if isinstance(values, list) else values


def _create_struct_decoder(features: Features) -> Decoder | None:
    candidates = {name: create_decoder(feature) for name, feature in features.items()}
    decoders = {name: decode for name, decode in candidates.items() if decode is not None}

    def decode_struct(fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return fields | {name: decode(fields.get(name)) for name, decode in decoders.items()}

    return decode_struct if decoders else None


def _get_class_name(index: Any, class_names: tuple[str, ...]) -> str | None:
    if index is None or index == -1:
        return None
    if isinstance(index, str):  # the column was rewritten, and the metadata kept
        return index
    if index not in range(len(class_names)):
        raise ValueError(f"{quoted(index)} is not an index of its {len(class_names)} class names")
    return class_names[int(index)]
