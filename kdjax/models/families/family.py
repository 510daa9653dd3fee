"""What the rest of the package needs to know of an architecture."""

import abc
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from flax import nnx

from kdjax.config.schema import CutConfig
from kdjax.errors import KdjaxError
from kdjax.models.families.config_fields import ConfigFields

QKV = "query", "key", "value"


class Family(abc.ABC):
    """One architecture at its various sizes, and how other libraries name and store it."""

    examples: ClassVar[tuple[str, ...]]
    """Some of its names, for suggestions."""
    token_table: ClassVar[str | None] = None
    """If it reads text: the parameter with a row for each token."""
    predicts_tokens: ClassVar[bool] = False
    """Whether it is a language model."""
    under_the_head: ClassVar[tuple[str, ...]] = ()
    """Parameters that weights with no head may lack too."""
    timm_global_pool: ClassVar[str] = "avg"
    """timm's name for the pooling that its head reads."""

    @abc.abstractmethod
    def factory(self, name: str) -> Callable[..., nnx.Module] | None:
        """What builds the model of this name.

        Args:
            name: from a config, a model folder or the Hub.

        Returns:
            A function of `input_shape`, `num_classes`, `init` and annotated options, or None if
            the name is not of this family.
        """

    def options_in(self, name: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """The options that a PyTorch state dict's own keys and shapes show."""
        return {}

    def timm_options(self, name: str, model_args: ConfigFields) -> dict[str, Any] | None:
        """The options that make `name` timm's model with `model_args`, or None if none do."""
        return None

    def from_transformers(self, config: ConfigFields) -> tuple[str, dict[str, Any]] | None:
        """Converts a transformers config, considering every field that transformers reads.

        Returns:
            The model's name and options, or None if `model_type` is not of this family.

        Raises:
            UnsupportedConfigError: if a field has a value that is not implemented.
        """
        return None

    def normalize_key(self, key: str) -> str:
        """Maps the names that transformers' classes and releases give one tensor to one name."""
        return key

    def own_tensors(
        self, tensors: Mapping[str, Any], options: Mapping[str, Any], outputs: int
    ) -> dict[str, Any]:
        """The state dict of a model that `from_transformers` knew, for a task with `outputs`."""
        raise NotImplementedError

    def to_transformers(
        self, arrays: Mapping[str, Any], options: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The state dict and the config of transformers' own model."""
        raise NotImplementedError

    def most_tokens(self, options: Mapping[str, Any]) -> int:
        """In one text."""
        raise NotImplementedError

    def head_of(self, params: Mapping[str, Any]) -> Any:
        """Of a language model, with a row for each token."""
        raise NotImplementedError

    def cut(
        self,
        arrays: Mapping[str, Any],
        options: Mapping[str, Any],
        wanted: CutConfig,
        activity: Callable[[str], np.ndarray],
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters and options of a smaller model.

        Args:
            arrays: the whole one's parameters.
            options: the whole one's.
            wanted: what to keep.
            activity: from a feature's name to each channel's sum of squares on the data.
        """
        raise KdjaxError(
            "student.from_teacher is for models of text and MLPs; name a student model"
        )

    def own_key(self, key: str) -> str:
        """Our name for what another well-known implementation calls `key`."""
        return key


def renamed(tensors: Mapping[str, Any], rules: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """Each rule is a pattern and its replacement. They apply to every key, in turn."""
    found = dict(tensors)
    for pattern, replacement in rules:
        found = {re.sub(pattern, replacement, key): tensor for key, tensor in found.items()}
    return found


def with_joined_qkv(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """With each attention's three layers as one."""
    found = dict(tensors)
    for key in [key for key in found if ".query." in key]:
        names = [name for part in QKV if (name := key.replace("query", part)) in found]
        found[key.replace("query", "qkv")] = np.concatenate([found.pop(name) for name in names])
    return found


def most_active(scores: np.ndarray, count: int) -> np.ndarray:
    return np.sort(np.argsort(-scores, kind="stable")[:count])


def keep_units(
    arrays: dict[str, Any], outputs: Mapping[str, np.ndarray], last: str, inputs: np.ndarray
) -> None:
    """Narrows dense layers in place: some to the `outputs` for each, and the `last` to `inputs`."""
    for key in list(arrays):
        if (layer := key.rpartition(".")[0]) in outputs:
            arrays[key] = arrays[key][outputs[layer]]
    arrays[f"{last}.weight"] = arrays[f"{last}.weight"][:, inputs]


def cut_blocks(
    arrays: Mapping[str, Any],
    options: Mapping[str, Any],
    wanted: CutConfig,
    narrow: Callable[[dict[str, Any], int], None],
) -> tuple[dict[str, Any], dict[str, Any]]:
    """`Family.cut` for a transformer. `narrow` takes a block's arrays, and its number from 1."""
    sizes = {"depth": wanted.layers, "heads": wanted.heads, "hidden": wanted.hidden}
    for name, size in sizes.items():
        if size and size > options[name]:
            key = name.replace("depth", "layers")
            raise KdjaxError(f"from_teacher.{key} is over the teacher's {options[name]}; lower it")
    own = dict(options) | {name: size for name, size in sizes.items() if size}
    kept = {key: x for key, x in arrays.items() if not key.startswith("blocks.")}
    layers = np.linspace(options["depth"] - 1, 0, own["depth"]).round()[::-1].astype(int)
    for new, old in enumerate(layers):
        prefix = f"blocks.{old}."
        block = {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}
        narrow(block, old + 1)
        kept |= {f"blocks.{new}.{key}": x for key, x in block.items()}
    return kept, own
