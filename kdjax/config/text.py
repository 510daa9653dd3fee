"""YAML as people type it."""

import re
from typing import Any

import yaml

from kdjax.errors import KdjaxError, first_line

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does, and refuses repeated keys and runaway nesting."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        _check_depth(self.depth)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                problem = f"the key {key.value} is repeated; keep one"
                problem = problem if isinstance(key.value, str) else "a key must be a plain word"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return node

    def construct_document(self, node: Any) -> Any:
        # Aliases can multiply a short file, so count what it expands to before building it.
        level, values, depth = [node], 0, 0
        while level:
            _check_depth(depth := depth + 1)
            if (values := values + sum(len(_children(node)) for node in level)) > MAX_VALUES:
                raise yaml.YAMLError(f"it holds more than the limit of {MAX_VALUES:,} values")
            level = [child for node in level for child in _children(node)]
        return super().construct_document(node)


def _children(node: yaml.Node) -> list[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return [value for _, value in node.value]
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise yaml.YAMLError(f"it is nested deeper than the limit of {MAX_DEPTH}")


class _Dumper(yaml.SafeDumper):
    """Quotes the strings that `_Loader` would read as something else."""


# YAML 1.1 reads 1e-4 as text, 010 as 8, 1:30 as 90, `no` as false and 2027-01-02 as a date.
_PLAIN_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?[0-9][0-9_]{0,30}",
    "float": r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}
_Loader.yaml_implicit_resolvers = {}
for _tag, _pattern in _PLAIN_SCALARS.items():
    for _class in (_Loader, _Dumper):
        _class.add_implicit_resolver(
            f"tag:yaml.org,2002:{_tag}", re.compile(rf"(?:{_pattern})\Z"), None
        )
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value.replace("_", "")))


def parse(text: str | bytes, origin: str) -> Any:
    """The value that `text` spells; `origin` says where it came from in errors."""
    if len(text) > MAX_BYTES:
        raise KdjaxError(f"{origin} is over the limit of {MAX_BYTES >> 20} MB; is it a config?")
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        typo = isinstance(error, yaml.scanner.ScannerError)
        advice = "; write `key: value`, with plain spaces and no tabs" * typo
        raise KdjaxError(f"{origin}{line} is not valid YAML: {error.problem}{advice}") from error
    except yaml.reader.ReaderError as error:
        raise KdjaxError(f"{origin} is not plain text; save it as UTF-8") from error
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
        raise KdjaxError(f"{origin} cannot be read: {first_line(error)}") from error


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def inline(value: Any) -> str:
    """`value` on one line, as it would be typed in an override."""
    listed = yaml.dump(
        [value],
        Dumper=_Dumper,
        default_flow_style=True,
        sort_keys=False,
        allow_unicode=True,
        width=MAX_BYTES,
    )
    return listed.strip()[1:-1]
