"""PyTorch state dicts, in and out."""

import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from kdjax import storage
from kdjax.errors import needs_extra
from kdjax.formats.saved_tensors import read_tensors
from kdjax.models.model import Model
from kdjax.models.pure_module import Arrays, Variables

# Flax's own layers, in users' modules, name things differently.
_LEAVES = {
    "kernel": "weight",
    "scale": "weight",
    "embedding": "weight",
    "mean": "running_mean",
    "var": "running_var",
}


def read_state_dict(path: Path, model: Model, key: str | None = None) -> Arrays:
    """The tensors that a file holds for this model, under PyTorch's names."""
    own_name = _own_names(model)
    return read_tensors(path, lambda name: own_name(name) is not None, key)


def torch_name(name: str) -> str:
    *path, leaf = name.removeprefix("batch_stats.").split(".")
    return ".".join([*path, _LEAVES.get(leaf, leaf)])


def _torch_axes(name: str, rank: int) -> tuple[int, ...]:
    """PyTorch's kernels are (outputs, inputs, ...); convolutions' and Flax's end in those two."""
    if (name.endswith("kernel") and rank >= 2) or (name.endswith("weight") and rank == 4):
        return (rank - 1, rank - 2, *range(rank - 2))
    return tuple(range(rank))


def from_state_dict(tensors: Arrays, model: Model) -> Arrays:
    """The tensors under the model's own names and in its layout; strangers keep their names."""
    own_name, arrays = _own_names(model), {}
    for key, tensor in tensors.items():
        if not key.endswith("num_batches_tracked"):
            name = own_name(key) or key
            name = key if name in arrays else name
            arrays[name] = tensor.transpose(np.argsort(_torch_axes(name, tensor.ndim)))
    return arrays


def _own_names(model: Model) -> Callable[[str], str | None]:
    """From a state dict's key to the model's variable, if it has one."""
    params, buffers = model.module.shapes
    names = {torch_name(name): name for name in params | buffers}

    def own_name(key: str) -> str | None:
        bare = re.sub(r"^(fc|linear|classifier|head)\.\d+\.", r"\1.", key)  # behind a dropout
        return names.get(key) or names.get(model.family.own_key(bare))

    return own_name


def write_state_dict(variables: Variables, path: Path) -> None:
    with needs_extra("torch", "exporting to PyTorch"):
        import torch

    tensors = {}
    for name, array in (variables.params | variables.buffers).items():
        key = torch_name(name)
        tensors[key] = torch.from_numpy(array.transpose(_torch_axes(name, array.ndim)).copy())
        if key.endswith("running_var"):
            tensors[key.replace("running_var", "num_batches_tracked")] = torch.tensor(0)
    with storage.atomic(path) as scratch:
        torch.save(tensors, scratch)
