"""Finds a model's tensors in a file as training scripts save it. No code in the file is run."""

import collections
import logging
import math
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kdjax.errors import KdjaxError, abridge, needs_extra
from kdjax.formats import old_pickle
from kdjax.formats.mapped import map_tensors
from kdjax.models.pure_module import Arrays

log = logging.getLogger(__name__)

# Scripts save such things beside their weights. They are skipped, and never imported or called.
_BYSTANDERS = re.compile(
    r"(argparse|collections|datetime|easydict|numpy|omegaconf|pathlib|types|typing|yacs"
    r"|\w*lightning\w*|__main__)\.[\w.]+|(builtins|__builtin__)\.(dict|list|set|int|long|range|slice)"
)
_USUAL_SETS = ("state_dict", "model_state_dict", "model", "net", "model_state")
MAX_ENTRIES = 1_000_000  # in all the nested dicts of one file


def read_tensors(path: Path, is_wanted: Callable[[str], bool], key: str | None = None) -> Arrays:
    """One set of weights, without the wrappers and prefixes that it was saved under.

    Args:
        path: a PyTorch or safetensors file.
        is_wanted: whether the model has a tensor of this name.
        key: which set to take if the file holds several.
    """
    if not path.is_file():
        raise KdjaxError(f"the weights {path} do not exist; name a file, a model folder or hf:REPO")
    with path.open("rb") as file:
        start = file.read(9)
    is_safetensors = start[8:] == b"{"  # its header's length, and then its header
    found = map_tensors(path) if is_safetensors else _unpickle(path, start[:2] == b"PK")
    tensors = {name.replace("_orig_mod.", ""): tensor for name, tensor in found.items()}
    prefix, rivals = _choose_set(list(tensors), is_wanted, key, path)
    rest = [name for name in tensors if not name.startswith((prefix, *rivals))]
    others = [*(rival[:-1] for rival in rivals), *dict.fromkeys(map(_group, rest))]
    if others:
        advice = " `weights_key` chooses another set." * bool(rivals)
        chosen = prefix[:-1] or "the top level"
        log.info(f"Taking {chosen} from {path.name}, and not {abridge(others)}.{advice}")
    return {
        name.removeprefix(prefix): _to_numpy(tensor)
        for name, tensor in tensors.items()
        if name.startswith(prefix) and not name.startswith(_inside(prefix, rivals))
    }


def _choose_set(
    names: list[str], is_wanted: Callable[[str], bool], key: str | None, path: Path
) -> tuple[str, list[str]]:
    """The prefix under which the model's names lie, and any others under which they do too."""
    matches = collections.Counter(
        name[: dot.end()]
        for name in names
        for dot in re.finditer(r"^|\.", name)
        if is_wanted(name[dot.end() :])
    )
    most = max(matches.values(), default=0)
    sets = [prefix for prefix, count in matches.items() if count > most / 2] or [""]
    allowed = [prefix for prefix in sets if key is None or f".{key}." in f".{prefix}"]
    if not allowed:
        offered = abridge(prefix[:-1] for prefix in sets if prefix) or "one with no name"
        raise KdjaxError(f"{path} has no set of weights named {key}, only {offered}; change it")

    def preference(prefix: str) -> tuple[int, bool, bool]:
        return -matches[prefix], "ema" in prefix.lower(), prefix.split(".")[0] not in _USUAL_SETS

    best = min(allowed, key=preference)
    return best, [prefix for prefix in sets if prefix != best]


def _inside(prefix: str, rivals: list[str]) -> tuple[str, ...]:
    return tuple(rival for rival in rivals if rival.startswith(prefix))


def _group(name: str) -> str:
    return ".".join(name.split(".")[:2])


class _Skipped:
    """Stands in for a bystander, however the pickle makes it."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...

    def __setitem__(self, *_: Any) -> None: ...


def _unpickle(path: Path, is_zipped: bool) -> dict[str, Any]:
    def stand_in(name: str) -> type:
        if not _BYSTANDERS.fullmatch(name):
            raise _not_weights(path, f"opening it would run {name}")
        return type("Skipped", (_Skipped,), {})

    try:
        if is_zipped:
            with zipfile.ZipFile(path) as archive:
                _check_expansion(path, sum(member.file_size for member in archive.infolist()))
            saved, tensor_type = _through_torch(path, stand_in)
            tensors = _collect_tensors(path, saved, tensor_type)
        else:
            saved, read_values = old_pickle.read(path, stand_in)
            records = _collect_tensors(path, saved, old_pickle.Stored)
            tensors = {name: read_values(record) for name, record in records.items()}
        _check_expansion(path, sum(math.prod(tensor.shape) for tensor in tensors.values()))
    except KdjaxError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise _not_weights(path, "it cannot be read") from error
    if not tensors:
        raise _not_weights(path, "it holds no state dict")
    return tensors


def _through_torch(path: Path, stand_in: Callable[[str], type]) -> tuple[Any, type]:
    with needs_extra("torch", f"reading {path.name}"):
        import torch

    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(stand_in(name), name) for name in sorted(names)]):
        return torch.load(path, map_location="cpu", weights_only=True), torch.Tensor


def _check_expansion(path: Path, size: int) -> None:
    """Compression, shared storages and zero strides let a small file declare any size."""
    limit = 2**24 + 64 * path.stat().st_size
    if size > limit:
        raise _not_weights(path, f"it expands to {size:,} values, over its limit of {limit:,}")


def _collect_tensors(path: Path, saved: object, tensor_type: type) -> dict[str, Any]:
    """Returns the tensors in nested dicts, by their dotted keys, in the order they were saved."""
    tensors = {}
    pending = [("", saved)]
    entry_count = 0
    while pending:
        prefix, value = pending.pop()
        if isinstance(value, tensor_type):
            tensors[prefix[:-1]] = value
        elif isinstance(value, Mapping) and prefix.count(".") < 8:
            entry_count += len(value)  # a dict may be nested in itself, or many times in another
            if entry_count > MAX_ENTRIES:
                raise _not_weights(path, f"it has over {MAX_ENTRIES:,} entries")
            pending += reversed([(f"{prefix}{key}.", item) for key, item in value.items()])
    return tensors


def _not_weights(path: Path, cause: str) -> KdjaxError:
    return KdjaxError(
        f"{path} is not a file of plain weights, as {cause}; "
        "write one with torch.save(model.state_dict(), FILE)"
    )


def _to_numpy(tensor: Any) -> Any:
    if not hasattr(tensor, "detach"):
        return np.array(tensor)  # a copy, so that the file need not stay mapped
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().numpy()
