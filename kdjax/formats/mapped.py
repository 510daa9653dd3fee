"""Safetensors as arrays that stay on disk, so that each host reads only the parts that it needs."""

import json
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from kdjax import storage
from kdjax.errors import KdjaxError, first_line

_FLOATS: dict[str, Any] = {"F32": np.float32, "F16": np.float16, "BF16": jnp.bfloat16}
MAX_SHARDS = 10_000


def shard_names(index: Path) -> list[str]:
    try:
        names = sorted(set(storage.read_json(index)["weight_map"].values()))
        is_plain = all(Path(name).name == name for name in names)
    except (KeyError, TypeError, AttributeError):
        is_plain = False
    if not is_plain:
        raise KdjaxError(f"{index} is no index of the files beside it; save the model again")
    if len(names) > MAX_SHARDS:
        raise KdjaxError(
            f"{index} lists {len(names):,} shards, over the limit of {MAX_SHARDS:,}; "
            "save the model again with a larger max_shard_size"
        )
    return names


def map_tensors(path: Path) -> dict[str, np.ndarray]:
    """Returns the tensors of one file. Those of floats are memory-mapped."""
    try:
        with safetensors.safe_open(path, "numpy") as checked:  # it would copy what it reads
            content = np.memmap(path, np.uint8, "r")
            start = 8 + int.from_bytes(content[:8].tobytes(), "little")
            header, tensors = json.loads(content[8:start].tobytes()), {}
            for name in checked.offset_keys():
                (first, end), kind = header[name]["data_offsets"], header[name]["dtype"]
                tensors[name] = (
                    np.asarray(content[start + first : start + end]).view(_FLOATS[kind])
                    if kind in _FLOATS
                    else checked.get_tensor(name)
                ).reshape(header[name]["shape"])
            return tensors
    except (safetensors.SafetensorError, OSError, TypeError, ValueError, AttributeError) as error:
        raise KdjaxError(f"cannot read {path} ({first_line(error)}); copy it again") from error
