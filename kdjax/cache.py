"""The folder that keeps, between runs, whatever can be computed again."""

import collections
import contextlib
import math
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock
import numpy as np
import platformdirs

from kdjax import storage
from kdjax.errors import KdjaxError, local_path

# Our arrays and JAX's programs. Nothing else is ever evicted, as the folder may be shared.
_ENTRY = re.compile(r"[0-9a-f]{32}(-\w+)?\.npy|.+-[0-9a-f]{64}-(cache|atime)")
# An entry is a .npy file followed by the CRC-32 of its key and of that file.
_CHECKSUM_BYTES = 4
_READ_BYTES = 2**20
# Training reopens a table in every epoch, so a large one is verified again only if it is modified.
_MAX_ALWAYS_VERIFIED_BYTES = 2**26
_verified_versions: dict[Path, tuple[int, int, int]] = {}


def folder(kind: str) -> Path:
    """The cache's subfolder for one kind of entry, which is known to be writable."""
    root = os.environ.get("KDJAX_CACHE") or platformdirs.user_cache_dir("kdjax")
    path = local_path(root) / kind
    with _writing(path):
        path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=path, buffering=0) as trial:
            trial.write(b"0")
    return path


def limit() -> int:
    """The most bytes of arrays that the cache holds."""
    return int(float(os.environ.get("KDJAX_CACHE_GB", 20)) * 2**30)


def read(key: str) -> np.ndarray | None:
    """The array kept under `key`, mapped from disk; None if it is absent or damaged."""
    path = folder("arrays") / f"{key}.npy"
    try:
        if _verified_versions.get(path) != _get_version(path) and not _verify_checksum(path):
            return None
        os.utime(path)  # marks it as recently used
        return _open_verified(path)
    except (OSError, ValueError, EOFError):
        return None


def _verify_checksum(path: Path) -> bool:
    checksum = zlib.crc32(path.stem.encode())
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size - _CHECKSUM_BYTES
        for start in range(0, size, _READ_BYTES):
            checksum = zlib.crc32(file.read(min(_READ_BYTES, size - start)), checksum)
        return file.read() == checksum.to_bytes(_CHECKSUM_BYTES)


def _open_verified(path: Path) -> np.ndarray:
    if path.stat().st_size > _MAX_ALWAYS_VERIFIED_BYTES:
        _verified_versions[path] = _get_version(path)
    return np.asarray(np.load(path, mmap_mode="r"))


def _get_version(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def write(
    key: str,
    shape: tuple[int, ...],
    dtype: type,
    blocks: Iterable[np.ndarray],
    jointly: bool = False,
) -> np.ndarray:
    """Keeps an array whose rows come in order, once it is whole, and returns it mapped.

    If another process is writing it already, that one's is waited for. Hosts that compute the
    blocks `jointly` still go through them.
    """
    mark = folder("arrays") / f"{key}.lock"
    with contextlib.suppress(filelock.Timeout), _held(mark):
        return _write(key, shape, dtype, blocks)
    collections.deque(blocks if jointly else (), maxlen=0)
    with _held(mark, timeout=-1):
        if (found := read(key)) is not None and found.shape == shape:
            return found
        if jointly:
            raise KdjaxError("a process that shares the cache has stopped; run the command again")
        return _write(key, shape, dtype, blocks)


def _write(
    key: str, shape: tuple[int, ...], dtype: type, blocks: Iterable[np.ndarray]
) -> np.ndarray:
    arrays, size = folder("arrays"), math.prod(shape) * np.dtype(dtype).itemsize
    header = {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape}
    _remove_abandoned(arrays)
    evict(arrays, limit() - size)
    if shutil.disk_usage(arrays).free < size:
        raise KdjaxError(
            f"{arrays} has no room for {size / 2**30:.2f} GB; "
            "free some or set KDJAX_CACHE to a folder on another disk"
        )
    path = arrays / f"{key}.npy"
    with _writing(arrays), contextlib.ExitStack() as until_renamed, storage.atomic(path) as scratch:
        until_renamed.enter_context(_held(scratch))
        # Closed before it is renamed and mapped, as Windows demands.
        with scratch.open("w+b") as file:
            np.lib.format.write_array_header_1_0(file, header)
            file.seek(0)
            checksum = zlib.crc32(key.encode() + file.read())
            for block in blocks:
                content = np.ascontiguousarray(block, dtype).tobytes()
                checksum = zlib.crc32(content, checksum)
                file.write(content)
            file.write(checksum.to_bytes(_CHECKSUM_BYTES))
    return _open_verified(path)


def get(key: str, shape: tuple[int, ...], dtype: type, blocks: Iterable[np.ndarray]) -> np.ndarray:
    """The array under `key`. `blocks` is read only if it is not there, so make it lazy."""
    found = read(key)
    return write(key, shape, dtype, blocks) if found is None else found


def evict(entries: Path, room: int) -> None:
    """Deletes the least recently used entries that do not fit in `room` bytes."""
    with contextlib.suppress(OSError):  # another run is evicting too, or on Windows using one
        files = [file for file in entries.iterdir() if _ENTRY.fullmatch(file.name)]
        for file in sorted(files, key=lambda file: -file.stat().st_mtime):
            room -= file.stat().st_size
            if room < 0:
                file.unlink()


@contextlib.contextmanager
def _held(scratch: Path, timeout: float = 0) -> Iterator[None]:
    """Marks a file as being written. The system lets go of the mark if this process dies."""
    mark = scratch.with_suffix(".lock")
    with filelock.FileLock(mark, timeout=timeout):
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # on Windows, releasing the lock removes it
                mark.unlink()


def _remove_abandoned(arrays: Path) -> None:
    for scratch in storage.unfinished(arrays):
        if scratch.suffix == ".npy":
            with contextlib.suppress(filelock.Timeout), _held(scratch):
                storage.remove(scratch)
    for mark in arrays.glob(f"{'[0-9a-f]' * 32}*.lock"):
        with contextlib.suppress(filelock.Timeout), _held(mark):
            pass  # letting go removes it


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise KdjaxError(
            f"cannot write to the cache in {path} ({error.strerror}); make room, or set "
            "KDJAX_CACHE to a folder that you can write to"
        ) from error
