"""A model as timm or transformers saves it, in a Hub snapshot or a local directory."""

import dataclasses
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from kdjax.errors import KdjaxError, first_line, quoted
from kdjax.formats import image_processors
from kdjax.formats.config_limits import read_config_file
from kdjax.formats.hub_download import HubUnreachableError, download_file
from kdjax.formats.mapped import map_tensors, shard_names
from kdjax.formats.saved_head import SavedHead
from kdjax.formats.saved_tensors import read_tensors
from kdjax.models.families import family_of
from kdjax.models.families.conversion import Conversion, convert_config
from kdjax.models.pure_module import Arrays
from kdjax.tasks import Task

WEIGHTS_FILENAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_TASK_BY_PROBLEM_TYPE = {
    "single_label_classification": "classification",
    "multi_label_classification": "multilabel",
    "regression": "regression",
}
# Any class with a task in its name, except classifiers of whole examples and pretraining heads.
_UNSUPPORTED_CLASS = re.compile(
    r"\w+For(?!SequenceClassification|ImageClassification|Masked|CausalLM|PreTraining"
    r"|Pretraining|NextSentencePrediction|ConditionalGeneration)[A-Z]\w+"
)
# huggingface_hub retries each failed request for over 20 seconds, so only one is sent for these.
_offline_snapshots: set[Path] = set()


@dataclasses.dataclass(frozen=True)
class Repository:
    """Only its JSON, tokenizer files and tensors are ever read."""

    location: str
    folder: Path
    """Where its config is. For the Hub, that is a snapshot named by its commit."""

    weights_filenames: ClassVar[tuple[str, ...]] = WEIGHTS_FILENAMES

    @property
    def name(self) -> str:
        """As its own library would be given it."""
        return (
            self.location.removeprefix("hf:").partition("@")[0] if self.revision else self.location
        )

    @property
    def revision(self) -> str | None:
        return self.folder.name if self.location.startswith("hf:") else None

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return read_config_file(self.folder / "config.json")

    @property
    def library(self) -> str:
        is_flat_timm_config = "architecture" in self.config and "model_type" not in self.config
        return "timm" if "pretrained_cfg" in self.config or is_flat_timm_config else "transformers"

    def file(self, name: str) -> Path | None:
        """Returns the path of a file, downloaded if need be, or None if there is no such file."""
        path = self.folder / name
        if path.is_file():
            return path
        if not self.revision:
            return None
        if self.folder in _offline_snapshots:
            return None
        try:
            return download_file(self.name, self.revision, name)
        except HubUnreachableError:
            # As in transformers, a file is then taken not to exist, if the weights are cached.
            if not any((self.folder / filename).is_file() for filename in self.weights_filenames):
                raise
        _offline_snapshots.add(self.folder)
        return None

    def weights(self) -> Path:
        """Returns the weights file, or the index of the shards, which are then all beside it."""
        filenames = self._list_weights_filenames()
        path = next(filter(None, map(self.file, filenames)), None)
        if path is None:
            raise KdjaxError(f"{self.location} has no {filenames[0]}; save its weights there")
        for name in shard_names(path) if path.suffix == ".json" else ():
            if self.revision:
                download_file(self.name, self.revision, name)
            if not path.with_name(name).is_file():
                raise KdjaxError(f"{self.location} lacks {name}, which its index lists; copy it")
        return path

    def _list_weights_filenames(self) -> tuple[str, ...]:
        filename = self.config.get("transformers_weights")
        if not filename:
            return WEIGHTS_FILENAMES
        if not re.fullmatch(r"[\w.-]+\.safetensors(\.index\.json)?", str(filename)):
            raise KdjaxError(
                f"{self.location} has transformers_weights={quoted(filename)}; "
                "name a safetensors file or index beside config.json"
            )
        return (filename,)

    @property
    def has_weights_here(self) -> bool:
        """Without any download."""
        return any((self.folder / name).is_file() for name in self._list_weights_filenames())

    def read_tensors(self) -> Arrays:
        """Returns a transformers model's state dict. A language model's is memory-mapped."""
        path = self.weights()
        shards = map(path.with_name, shard_names(path)) if path.suffix == ".json" else [path]
        tensors: Arrays = {}
        for shard in shards:
            if shard.suffix == ".safetensors" and self.predicts_tokens:
                tensors |= map_tensors(shard)
            else:
                tensors |= read_tensors(shard, lambda _: False)
        return tensors

    @functools.cached_property
    def conversion(self) -> Conversion:
        return convert_config(self.config, self.library)

    @property
    def architecture(self) -> tuple[str, dict[str, Any]] | None:
        """The built-in model that it is, and its options. An import path here is never followed."""
        return self.conversion.architecture

    @functools.cached_property
    def preprocessing(self) -> dict[str, Any]:
        """What it says of its inputs' size and scale. It is `foreign` if it says nothing."""
        try:
            if self.library == "timm":
                return self._convert_timm_config()
            if not self.processor:
                return {"foreign": True}
            if self.architecture and self.processor.get("do_flip_channel_order"):
                raise ValueError("do_flip_channel_order=true")
            channel_count = self.config.get("num_channels", 3)
            return image_processors.convert_processor(self.processor, channel_count)
        except KdjaxError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, OSError) as error:
            raise KdjaxError(
                f"{self.location} describes its images in an unknown way ({first_line(error)}); "
                "use it as a PyTorch module, through model: torch:package.module:factory"
            ) from error

    def _convert_timm_config(self) -> dict[str, Any]:
        return image_processors.convert_timm_config(self.config)

    @functools.cached_property
    def processor(self) -> dict[str, Any]:
        """The image processor's settings with its class's defaults; empty if it has none."""
        path = self.file("processor_config.json")
        saved = read_config_file(path).get("image_processor") if path else None
        if saved is None:
            path = self.file("preprocessor_config.json")
            saved = read_config_file(path) if path else None
        if path is None or saved is None:
            return {}
        return image_processors.resolve_processor(saved, self.config, path.parent)

    @property
    def reads_text(self) -> bool:
        """With a built-in model."""
        return bool(self.architecture and family_of(self.architecture[0]).token_table)

    @property
    def predicts_tokens(self) -> bool:
        """Likewise."""
        return bool(self.architecture and family_of(self.architecture[0]).predicts_tokens)

    @property
    def class_names(self) -> list[str]:
        """The transformers classes in config.json's `architectures`."""
        names = self.config.get("architectures") or []
        return [str(name) for name in names] if isinstance(names, list) else [str(names)]

    def is_for(self, job: str) -> bool:
        """`job` is the end of the name of a class of transformers."""
        return any(job in name for name in self.class_names)

    @property
    def output_names(self) -> tuple[str, ...]:
        """From timm's `label_names` or transformers' `id2label`; empty if it has neither."""
        config = self.config
        pretrained_cfg = config.get("pretrained_cfg") or {}
        names = config.get("label_names") or config.get("id2label")
        if not names and isinstance(pretrained_cfg, Mapping):
            names = pretrained_cfg.get("label_names")
        if not names or isinstance(names, list):
            return tuple(map(str, names or ()))
        if not (isinstance(names, Mapping) and all(map(str.isdecimal, names))):
            raise KdjaxError(
                f"{self.location} has the labels {quoted(names)} in config.json; "
                "map each output's index to its name"
            )
        # timm allows gaps in the indices.
        count = config.get("num_classes") if self.library == "timm" else None
        if isinstance(count, int):
            return tuple(str(names.get(str(index), index)) for index in range(count))
        return tuple(str(names[index]) for index in sorted(names, key=int))

    @property
    def head(self) -> SavedHead:
        problem_type = self.config.get("problem_type")
        if problem_type and str(problem_type) not in _TASK_BY_PROBLEM_TYPE:
            raise KdjaxError(
                f"{self.location} has problem_type={quoted(problem_type)}; "
                f"set it to one of {', '.join(_TASK_BY_PROBLEM_TYPE)}"
            )
        return SavedHead(
            origin=self.location,
            output_names=self.output_names,
            task_key=_TASK_BY_PROBLEM_TYPE.get(str(problem_type)),
            task_setting=f"problem_type={problem_type}",
            unsupported_class=next(filter(_UNSUPPORTED_CLASS.fullmatch, self.class_names), None),
        )

    def match_teacher_outputs(
        self, task: Task, classes: tuple[str, ...] | None
    ) -> tuple[str, ...] | None:
        """See `SavedHead.match_teacher_outputs`."""
        return self.head.match_teacher_outputs(task, classes)
