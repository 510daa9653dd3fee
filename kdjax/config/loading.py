"""From a file, a bundled name or a mapping, plus overrides, to a checked `Config`."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic

from kdjax.config import text
from kdjax.config.loss import WEIGHTS
from kdjax.config.schema import Config
from kdjax.errors import KdjaxError, quoted, suggest

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | Config


def bundled() -> dict[str, Path]:
    """The shipped configs by name. A wheel holds them inside the package, a checkout beside it."""
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> Config:
    """Reads and checks a config.

    Args:
        source: a YAML file, the name of a bundled config, a mapping or a `Config`.
        overrides: strings such as `loss.temperature=2`, applied in order.
    """
    return override(source, [parse_override(item) for item in overrides])


def override(source: ConfigSource, changes: Iterable[tuple[str, Any]]) -> Config:
    """`source` with the values at some dotted keys replaced."""
    tree = _tree(source)
    for key, value in changes:
        _assign(tree, key, copy.deepcopy(value))
    try:
        return Config.model_validate(tree)
    except pydantic.ValidationError as error:
        raise KdjaxError(describe(error)) from None


def parse_override(item: str) -> tuple[str, Any]:
    key, value = split_assignment(item)
    if "#" in value and value.lstrip()[0] not in "'\"[{":  # part of a path, never a comment
        return key, value.strip()
    return key, text.parse(value, f"the value of {key}")


def split_assignment(item: str) -> tuple[str, str]:
    key, equals, value = item.partition("=")
    parts = key.strip().split(".")
    if not equals or not all(parts) or len(parts) > text.MAX_DEPTH:
        raise KdjaxError(f"cannot read {quoted(item)}; write key=value, as in loss.temperature=2")
    return key.strip(), value


def to_yaml(config: Config) -> str:
    return text.dump(config.model_dump(mode="json"))


def dotted(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The dotted keys and values of nested mappings."""
    if isinstance(tree, dict):
        for key, value in tree.items():
            yield from dotted(value, f"{prefix}{key}.")
    else:
        yield prefix[:-1], tree


def describe(error: pydantic.ValidationError) -> str:
    """The first of pydantic's complaints, on one line."""
    first = error.errors()[0]
    key = ".".join(str(part) for part in first["loc"] if not set(str(part)) & set("<["))
    if first["type"] == "missing":
        return f"{key} is missing; add it"
    if first["type"] == "value_error":
        return f"{key}: " * bool(key) + first["msg"].removeprefix("Value error, ")
    expected = {"model_type": "should hold keys and values", "tuple_type": "should be a list"}
    message = expected.get(first["type"], first["msg"].removeprefix("Input "))
    return f"{key} {message}, but is {quoted(first['input'])}"


def _tree(source: ConfigSource) -> dict[str, Any]:
    if isinstance(source, Config):
        return source.model_dump(mode="json")
    if isinstance(source, Mapping):
        return _unshared(source)
    path = Path(source).expanduser()
    if not path.is_file():
        names = bundled()
        name = str(source).removeprefix("configs/").removesuffix(".yaml")
        if name not in names:
            raise KdjaxError(
                f"{source} is neither a file nor a bundled config; {suggest(path.stem, names)}"
            )
        path = names[name]
    with path.open("rb") as file:
        tree = text.parse(file.read(text.MAX_BYTES + 1), str(path))
    if not isinstance(tree, dict):
        raise KdjaxError(f"{path} has no settings; it needs `data:`, `teacher:` and `student:`")
    return {"workdir": f"runs/{path.stem}"} | _unshared(tree)


def _unshared(tree: Any) -> Any:
    """A copy in which an override of one YAML alias leaves the others alone."""
    if isinstance(tree, pydantic.BaseModel):
        return tree.model_dump(mode="json")
    if isinstance(tree, Mapping):
        return {key: _unshared(value) for key, value in tree.items()}
    return [_unshared(item) for item in tree] if isinstance(tree, list | tuple) else tree


def _assign(tree: dict[str, Any], key: str, value: Any) -> None:
    node: Any = tree
    *parents, last = key.split(".")
    for part in parents:
        slot = _slot(node, part, key)
        if not isinstance(node[slot] if isinstance(node, list) else node.get(slot), dict | list):
            node[slot] = {}
        node = node[slot]
    node[_slot(node, last, key)] = value
    if key == "loss.preset" and value:  # or the file's weights would silently outrank it
        for name in WEIGHTS:
            node.pop(name, None)


def _slot(node: dict[str, Any] | list[Any], part: str, key: str) -> Any:
    if isinstance(node, dict):
        return part
    if part not in map(str, range(len(node))):
        raise KdjaxError(f"{key}: {part} is no position in a list of {len(node)}, counted from 0")
    return int(part)
