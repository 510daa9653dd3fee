"""The kinds of value that config keys hold."""

import re
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from kdjax.errors import BUCKET, local_path, suggest

OBJECT = "object:"  # starts the name of something that was passed from Python
DEMOS = ("demo", "demo:few_labels")
ALPHA_ADVICE = (
    "there is no `alpha`, as recipes use it for the hard and for the soft weight about equally "
    "often; set loss.hard_weight (labels) and loss.soft_weight (teacher)"
)


class Section(pydantic.BaseModel):
    """A mapping in a config. It refuses unknown keys and names the nearest known one."""

    model_config = pydantic.ConfigDict(
        frozen=True, allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if given is None:  # a heading with nothing under it
            return {}
        for key in given if isinstance(given, dict) else ():
            if key == "alpha":
                raise ValueError(ALPHA_ADVICE)
            if key not in cls.model_fields:
                meant = _USUAL_NAMES.get(key, key)
                raise ValueError(f"unknown key {key}; {suggest(meant, cls.model_fields)}")
        return given


_USUAL_NAMES = {"lr": "learning_rate", "T": "temperature", "wd": "weight_decay"}


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _lower_case(value: Any) -> Any:
    """`Adam` is `adam`, but an import path keeps its case."""
    return value.lower() if isinstance(value, str) and ":" not in value else value


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _square(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value, value]


def _text(value: Any) -> Any:
    return str(value) if isinstance(value, Path) or type(value) is int else value


def _not_number(value: Any) -> Any:
    if isinstance(value, int | float):  # by now 007 has become 7, and 1.10 has become 1.1
        raise ValueError("reads as a number; start the path with ./")
    return value


def _absolute(location: str) -> str:
    """A path as it can be found from any directory; demos, `tfds:` and `hf:` stay as they are."""
    if not location.strip():
        raise ValueError("should not be empty")
    if location in DEMOS or re.match(f"tfds:|hf:|{OBJECT}", location):
        return location
    path = local_path(location)
    # A link to a file keeps its name, which says what it holds; its target's may not.
    return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())


Number = Annotated[float, BeforeValidator(_not_boolean)]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
Fraction = Annotated[Number, Field(ge=0, lt=1)]
Natural = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**31)]
Count = Annotated[Natural, Field(ge=1)]
Side = Annotated[Count, Field(le=4096)]
Size = Annotated[tuple[Side, Side], BeforeValidator(_square)]
Text = Annotated[str, BeforeValidator(_text)]
Location = Annotated[Text, BeforeValidator(_not_number), AfterValidator(_absolute)]
Place = Annotated[
    Text,
    BeforeValidator(_not_number),
    AfterValidator(lambda x: x.rstrip("/") if re.match(f"{BUCKET}[^/]", x) else _absolute(x)),
]
"""A `Location` that can also be a folder in a bucket."""
AnyCase = BeforeValidator(_lower_case)
OneOrMore = BeforeValidator(_listed)
