"""Limits on the numbers in a checkpoint's JSON files that size an allocation or a loop."""

import re
from pathlib import Path
from typing import Any

from kdjax import storage
from kdjax.errors import KdjaxError, quoted

# Fields are matched by the end of their name, so that the limits also cover architectures that
# only transformers or timm can build. The first match applies.
_LIMITS = (
    (r"layers?|depths?|blocks|stages|depth_multiplier", 1000),
    (r"(image|img|input|crop|patch|pad)_size|^size|shortest_edge", 4096),
    (r"labels|classes", 1_000_000),
    (r"vocab_size", 2**21),
    (r"positions|position_embeddings", 2**24),
    (r"sizes?|dims?|d_model|embd|inner|heads?|chans|channels?|features|experts|ratio", 2**20),
)
_PATTERNS = [(re.compile(rf"(^|_)({suffixes})$"), limit) for suffixes, limit in _LIMITS]
_MIN_LIMIT = min(limit for _, limit in _LIMITS)
_LABEL_MAPS = "id2label", "label2id", "label_names", "label_descriptions"


def read_config_file(path: Path) -> dict[str, Any]:
    """Reads a JSON object, and raises a KdjaxError if a size in it exceeds its limit."""
    config = storage.read_json(path)
    if not isinstance(config, dict):
        raise KdjaxError(f"{path} does not hold a JSON object; save the model again")
    pending: list[tuple[str, Any]] = list(config.items())
    while pending:
        name, value = pending.pop()
        if name in _LABEL_MAPS:  # their keys are class names
            continue
        if isinstance(value, dict):
            for key, item in value.items():
                pending.append((name if key in ("height", "width") else key, item))
        elif isinstance(value, list):
            pending.extend((name, item) for item in value)
        elif isinstance(value, int | float) and value > _MIN_LIMIT:
            _check_limit(path, name, value)
    return config


def _check_limit(path: Path, name: str, value: float) -> None:
    limit = next((limit for pattern, limit in _PATTERNS if pattern.search(name)), value)
    if value > limit:
        raise KdjaxError(
            f"{path} has {name}={quoted(value)}, over the limit of {limit:,}; "
            "correct it, or save the model again"
        )
