"""Fingerprints a Python object by its state and its code, without calling it."""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import re
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_LIBRARY_DIRECTORIES = (
    sysconfig.get_path("stdlib"),
    site.getusersitepackages(),
    *site.getsitepackages(),
)
_STATELESS_TYPES = (type(threading.Lock()), type(threading.RLock()), logging.Logger)
# The interpreter fills these in, and some of them lazily.
_IGNORED_CLASS_ATTRIBUTES = re.compile(
    r"_abc_impl|__(dict|weakref|slotnames|firstlineno|annotat\w+|dataclass_\w+)__"
)
_MAX_PATH_LENGTH = 4096


def fingerprint_object(value: object) -> str | None:
    """Returns a digest of all that `value` refers to, or None if part of it cannot be pickled.

    The digest covers its attributes, the user's classes and functions with the globals that they
    name, the versions of installed libraries, and the size and time of any file that it names.
    """
    writer = _DigestWriter()
    try:
        _FingerprintPickler(writer, protocol=5).dump(value)
    except Exception:  # a user's __reduce__ can raise anything
        return None
    return writer.digest.hexdigest()[:32]


class _DigestWriter:
    def __init__(self) -> None:
        self.digest = hashlib.sha256(sys.version.encode())

    def write(self, data: Any) -> None:
        self.digest.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


class _FingerprintPickler(pickle.Pickler):
    """Writes the user's code by value, where pickle writes its name. Nothing loads the output."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, str | Path):
            # Bytes, as pickle would otherwise record which equal strings are one object.
            return _describe_string(str(value)).encode(errors="surrogatepass")
        if type(value) in (set, frozenset) and all(isinstance(item, str) for item in value):
            return sorted(value)  # their order changes from one process to the next
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _STATELESS_TYPES):
            return _reduce_to(type(value).__name__)
        if isinstance(value, types.ModuleType):
            return _reduce_to(value.__name__, _get_library_version(value.__name__))
        if isinstance(value, types.CodeType):
            return _reduce_to(value.co_code, value.co_consts, value.co_names, value.co_varnames)
        if isinstance(value, staticmethod | classmethod):
            return _reduce_to(value.__func__)
        if isinstance(value, property):
            return _reduce_to(value.fget)
        if isinstance(value, functools.cached_property):
            return _reduce_to(value.func)
        if isinstance(value, types.MemberDescriptorType):
            return _reduce_to(value.__name__)
        if isinstance(value, type) and value is not tuple:
            return _reduce_class(value)
        if isinstance(value, types.FunctionType):
            return _reduce_function(value)
        if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):  # as in lru_cache
            return _reduce_to(type(value), value.__wrapped__)
        return NotImplemented


def _reduce_to(*parts: object) -> tuple[Any, ...]:
    """The parts are passed as state, which pickle allows to refer back to the object."""
    return tuple, (), parts


def _reduce_class(cls: type) -> tuple[Any, ...]:
    if _is_library(cls.__module__):
        return _reduce_to(cls.__module__, cls.__qualname__, _get_library_version(cls.__module__))
    attributes = {
        name: attribute
        for name, attribute in vars(cls).items()
        if not _IGNORED_CLASS_ATTRIBUTES.fullmatch(name)
    }
    return _reduce_to(cls.__qualname__, cls.__bases__, attributes)


def _reduce_function(function: types.FunctionType) -> tuple[Any, ...]:
    module_name = function.__globals__.get("__name__", "")
    is_library = _is_library(module_name)
    closure = [cell.cell_contents for cell in function.__closure__ or ()]
    if is_library:  # its closure may hold a user's function that it decorates
        version = _get_library_version(module_name)
        return _reduce_to(module_name, function.__qualname__, version, closure)
    names = sorted(set(_iterate_names(function.__code__)))
    defaults = function.__defaults__, function.__kwdefaults__
    return _reduce_to(function.__code__, defaults, closure, _find_globals(function, names))


def _find_globals(function: types.FunctionType, names: list[str]) -> list[tuple[str, object]]:
    """Returns the values of `names` in the function's module and in the user's modules it names."""
    namespaces = [function.__globals__]
    values = []
    for namespace in namespaces:
        for name in filter(namespace.__contains__, names):
            value = namespace[name]
            values.append((name, value))
            is_user_module = isinstance(value, types.ModuleType) and not _is_library(value.__name__)
            if is_user_module and not any(vars(value) is other for other in namespaces):
                namespaces.append(vars(value))
    return values


def _iterate_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _iterate_names(constant)


def _is_library(module_name: str) -> bool:
    package_name = module_name.partition(".")[0]
    file = getattr(sys.modules.get(module_name), "__file__", None) or ""
    is_installed = module_name != "__main__" and file.startswith(_LIBRARY_DIRECTORIES)
    return is_installed or package_name in (*sys.stdlib_module_names, "kdjax")


def _get_library_version(module_name: str) -> str:
    return str(getattr(sys.modules.get(module_name.partition(".")[0]), "__version__", ""))


def _describe_string(text: str) -> str:
    """Appends the size and modification time if `text` is the path of a file."""
    if len(text) < _MAX_PATH_LENGTH and ("." in text or os.sep in text):
        with contextlib.suppress(OSError, ValueError):
            if Path(text).is_file():
                status = Path(text).stat()
                return f"{text}\0{status.st_size}\0{status.st_mtime_ns}"
    return text
