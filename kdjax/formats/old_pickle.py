"""Reads a file that PyTorch saved before version 1.6, which it now opens only by running its code.

Such a file is five pickles and then the bytes of each storage. Nothing that it names is imported.
"""

import collections
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

MAGIC = 0x1950A86A20F9469CFC6C
_TYPES: dict[str, Any] = {
    "Double": np.float64,
    "Float": np.float32,
    "Half": np.float16,
    "BFloat16": jnp.bfloat16,
    "Long": np.int64,
    "Int": np.int32,
    "Short": np.int16,
    "Char": np.int8,
    "Byte": np.uint8,
    "Bool": np.bool_,
}


class Stored(NamedTuple):
    """A tensor whose values come later in the file. Its offset and strides count values."""

    key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, stand_in: Callable[[str], Any]) -> None:
        super().__init__(file, encoding="latin1")
        self._stand_in, self.types = stand_in, dict[str, Any]()

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        if kind := re.fullmatch(r"torch(?:\.\w+)?\.(\w+)Storage", full):
            return kind[1]
        if re.fullmatch(r"torch\._utils\._rebuild_tensor(_v2)?", full):
            return lambda *given: Stored(*given[:4])
        if full in ("torch._utils._rebuild_parameter", "_codecs.encode"):
            return lambda first, *_: first
        if full == "collections.OrderedDict":
            return collections.OrderedDict
        return self._stand_in(full)

    def persistent_load(self, record: Any) -> str:
        _, kind, key, _, _, is_view = record
        if is_view:
            raise ValueError("a storage lies inside another")
        self.types[key] = _TYPES[kind]
        return key


def read(path: Path, stand_in: Callable[[str], Any]) -> tuple[Any, Callable[[Stored], np.ndarray]]:
    """What was saved, and what gives the values of each tensor in it.

    `stand_in` is asked for every other class or function that the file names.
    """
    with path.open("rb") as file:
        readers = [_Unpickler(file, stand_in) for _ in range(5)]
        magic, _, _, saved, keys = (reader.load() for reader in readers)
        if magic != MAGIC:
            raise ValueError("it is another kind of pickle")
        rest, storages = np.fromfile(file, np.uint8), {}
    for key in keys:
        dtype = np.dtype(readers[3].types[key])
        end = 8 + int.from_bytes(rest[:8].tobytes(), "little") * dtype.itemsize
        storages[key], rest = rest[8:end].view(dtype), rest[end:]

    def values(tensor: Stored) -> np.ndarray:
        storage = storages[tensor.key]
        strides = [stride * storage.itemsize for stride in tensor.strides]
        # NumPy checks that this lies inside the storage.
        given = storage.view(np.uint8), tensor.offset * storage.itemsize, strides
        return np.ndarray(tensor.shape, storage.dtype, *given)

    return saved, values
