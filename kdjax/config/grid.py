"""The settings that a sweep tries."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from kdjax.config import text
from kdjax.config.loading import override, split_assignment
from kdjax.config.schema import Config
from kdjax.errors import KdjaxError

MAX_MEMBERS = 2000
_VARIABLE = {"data", "teacher", "student", "loss", "train"}

Grid = dict[str, list[Any]]


def parse_grid(items: Iterable[str]) -> Grid:
    """Reads strings such as `loss.temperature=1,2,4` or `student.options.hidden=[8,8],[16]`."""
    grid: Grid = {}
    for item in items:
        key, values = split_assignment(item)
        if key in grid:
            raise KdjaxError(f"--grid names {key} twice; list its values once, with commas")
        grid[key] = text.parse(f"[{values}]", f"the values of {key}")
        if not isinstance(grid[key], list) or not grid[key]:
            raise KdjaxError(f"--grid {key} needs values, as in {key}=1,2,4")
    return grid


def default_grid(config: Config, temperatures: Sequence[float]) -> Grid:
    """A task's four temperatures, if it has any, by light to heavy soft weights."""
    if config.loss.active_features:
        weights: Grid = {
            "loss.hard_weight": [0.5],
            "loss.soft_weight": [0.2, 0.4, 0.6],
            "loss.feature_weight": [0.1, 0.2, 0.3],
        }
        temperatures = temperatures[1::2]
    else:
        weights = {"loss.hard_weight": ["rest"], "loss.soft_weight": [0.1, 0.3, 0.5, 0.7, 0.9]}
    return ({"loss.temperature": list(temperatures)} if temperatures else {}) | weights


def expand(config: Config) -> list[tuple[dict[str, Any], Config]]:
    """Each distinct combination of the grid's values, with the config that it gives."""
    grid = config.sweep.grid
    for key in grid:
        if key.split(".")[0] in Config.model_fields.keys() - _VARIABLE:
            raise KdjaxError(f"a sweep cannot vary {key}; for seeds, set sweep.seeds")
    members = math.prod(map(len, grid.values())) * max(1, len(config.sweep.seeds))
    if members > MAX_MEMBERS:
        raise KdjaxError(
            f"the grid has {members:,} members, over the limit of {MAX_MEMBERS:,}; try fewer values"
        )
    base = override(config, [("sweep", {})])
    distinct: dict[str, tuple[dict[str, Any], Config]] = {}
    for values in itertools.product(*grid.values()):
        changes = dict(zip(grid, values, strict=True))
        member = override(base, changes.items())
        distinct.setdefault(member.model_dump_json(), (changes, member))
    return list(distinct.values())
