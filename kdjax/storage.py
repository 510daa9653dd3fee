"""Files that appear whole or not at all, their versions and their fingerprints."""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

from kdjax.errors import BUCKET, KdjaxError, first_line, local_path, needs_extra

MAX_JSON_BYTES = 64 * 2**20


def path(location: str | os.PathLike[str]) -> Path:
    """A run's or a model's folder. For one in a bucket, it is a path of the kind that Orbax has."""
    if not in_bucket(location):
        return local_path(location)
    with needs_extra("gcs", "using a bucket"):
        import fsspec.config
        import gcsfs  # noqa: F401
        from etils import epath

    os.environ.setdefault("EPATH_USE_TF", "0")  # or it imports TensorFlow, just for its files
    # A kept listing would hide what Orbax and the other hosts write.
    for protocol in "gs", "gcs":
        fsspec.config.conf.setdefault(protocol, {})["use_listings_cache"] = False
    _check_reachable(found := cast(Path, epath.Path(location)))
    return found


@functools.cache
def _check_reachable(place: Path) -> None:
    try:
        place.exists()
    except Exception as error:  # the network and Google's libraries each have their own kinds
        raise KdjaxError(
            f"cannot reach {place} ({first_line(error)}); check the name, the network and your "
            "credentials"
        ) from error


def in_bucket(location: str | os.PathLike[str]) -> bool:
    return os.fspath(location).startswith(BUCKET)


def local_copy(folder: Path) -> Path:
    """The folder itself or, from a bucket, a copy of its files that lasts until we exit."""
    if not in_bucket(folder):
        return folder
    copy = Path(tempfile.mkdtemp(prefix="kdjax-"))
    atexit.register(remove, copy)
    for file in filter(lambda file: file.is_file(), folder.iterdir()):
        _transfer(file, copy / file.name)
    return copy


def _transfer(source: Path, target: Path) -> None:
    with source.open("rb") as given, target.open("wb") as written:
        shutil.copyfileobj(given, written, 2**24)


@contextlib.contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yields a scratch path; the file or folder written there becomes `path` on success.

    A folder that exists already keeps whatever other files it has.
    """
    if in_bucket(path):  # where a file appears only once it is whole
        with tempfile.TemporaryDirectory() as local:
            yield (scratch := Path(local, path.name))
            for file in scratch.iterdir() if scratch.is_dir() else [scratch]:
                _transfer(file, path.parent / file.relative_to(local).as_posix())
        return
    make_folder(path.parent)
    scratch = path.with_name(f".{uuid.uuid4().hex[:12]}.partial{path.suffix}")
    try:
        yield scratch
        files = list(scratch.iterdir()) if scratch.is_dir() else [scratch]
        for file in files:
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        if scratch.is_dir() and path.is_dir():
            for file in files:
                file.replace(path / file.name)
        else:
            scratch.replace(path)
    finally:
        remove(scratch)


def unfinished(folder: Path) -> list[Path]:
    """The scratch paths of `atomic` in a folder: in use, or left by a process that was killed."""
    return list(folder.glob(f".{'[0-9a-f]' * 12}.partial*"))


def make_folder(path: Path) -> None:
    if not in_bucket(path):  # which has only files
        path.mkdir(parents=True, exist_ok=True)


def remove(path: Path) -> None:
    if in_bucket(path):
        return cast(Any, path).rmtree(missing_ok=True)
    shutil.rmtree(path, ignore_errors=True)
    path.unlink(missing_ok=True)


def size(path: Path) -> int:
    return cast(Any, path.stat()).length if in_bucket(path) else path.stat().st_size


def append(path: Path, content: bytes) -> None:
    if in_bucket(path):
        path.write_bytes((path.read_bytes() if path.exists() else b"") + content)
        return
    with path.open("ab") as file:
        file.write(content)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_array(path: Path, array: np.ndarray) -> None:
    with atomic(path) as scratch:
        np.save(scratch, array)


def read_array(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return np.load(file)


def read_json(path: Path) -> Any:
    if size(path) > MAX_JSON_BYTES:
        raise KdjaxError(f"{path} is over the limit of {MAX_JSON_BYTES >> 20} MB; is it ours?")
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise KdjaxError(f"{path} is damaged ({first_line(error)}); restore a copy") from error


def check_version(record: Any, newest: int, path: Path) -> None:
    """Refuses a record whose `format_version` this release does not know."""
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise KdjaxError(f"{path} has no format_version, so kdjax did not write it")
    if version > newest:
        raise KdjaxError(
            f"{path} has format version {version} and this kdjax reads up to {newest}; "
            "upgrade kdjax"
        )


def fingerprint(*parts: Any) -> str:
    """A digest of arrays, and of any other values by their `repr`."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, np.ndarray):
            digest.update(f"{part.dtype}{part.shape}".encode())
            digest.update(np.ascontiguousarray(part).reshape(-1).view(np.uint8).data)
        else:
            digest.update(repr(part).encode())
    return digest.hexdigest()[:32]
