"""Reads a checkpoint as 0.2.0 did, so that the runs it started resume with the same models."""

import functools
from typing import Any

from kdjax.formats.config_limits import read_config_file
from kdjax.formats.repository import WEIGHTS_FILENAMES, Repository
from kdjax.formats.saved_head import SavedHead
from kdjax.models.families.conversion import Conversion, convert_config
from kdjax.tasks import Task

_IGNORED_FIELDS = {
    "auto_map",
    "fusion_config",
    "is_causal",
    "is_encoder_decoder",
    "layer_types",
    "original_max_position_embeddings",
    "per_layer_config",
    "transformers_version",
}
_ALIASES = {"hidden_size", "num_attention_heads", "num_hidden_layers"}
_IGNORED_FIELDS_BY_MODEL_TYPE = {
    "distilbert": _ALIASES,
    "gpt2": _ALIASES | {"max_position_embeddings"},
}
# A model that omitted any of these ran in transformers.
_VIT_FIELDS = _ALIASES | {"patch_size", "image_size", "layer_norm_eps"}
_REQUIRED_FIELDS = {
    "vit": _VIT_FIELDS | {"intermediate_size"},
    "deit": _VIT_FIELDS | {"intermediate_size"},
    "dinov2": _VIT_FIELDS | {"mlp_ratio"},
    "convnext": {"hidden_sizes", "depths", "layer_norm_eps"},
    "resnet": {"layer_type", "depths"},
}


class Version2Repository(Repository):
    """For runs with a `run_version` below 3."""

    @functools.cached_property
    def conversion(self) -> Conversion:
        config, model_type = self.config, str(self.config.get("model_type"))
        if config.get("model_args") or _REQUIRED_FIELDS.get(model_type, set()) - config.keys():
            return Conversion(None, "the run was started by an earlier release")
        ignored = _IGNORED_FIELDS | _IGNORED_FIELDS_BY_MODEL_TYPE.get(model_type, set())
        return convert_config({key: config[key] for key in config.keys() - ignored}, self.library)

    def _list_weights_filenames(self) -> tuple[str, ...]:
        return WEIGHTS_FILENAMES

    def _convert_timm_config(self) -> dict[str, Any]:
        channel_count, *size = self.config["pretrained_cfg"]["input_size"]
        return super()._convert_timm_config() | {"shape": (*size, channel_count)}

    @functools.cached_property
    def processor(self) -> dict[str, Any]:
        path = self.file("preprocessor_config.json")
        saved = read_config_file(path) if path else {}
        if not saved:
            return {}
        defaults = {
            "do_center_crop": True,
            "do_normalize": "image_mean" in saved,
            "do_rescale": True,
            "rescale_factor": 1 / 255,
        }
        settings = defaults | saved | {"do_resize": True}
        settings["include_top"] = settings.get("include_top") and settings["do_normalize"]
        return settings

    @property
    def output_names(self) -> tuple[str, ...]:
        id2label = self.config.get("id2label", {})
        names = self.config.get("label_names") or [id2label[x] for x in sorted(id2label, key=int)]
        return tuple(map(str, names))

    @property
    def head(self) -> SavedHead:
        return SavedHead(self.location)

    def match_teacher_outputs(
        self, task: Task, classes: tuple[str, ...] | None
    ) -> tuple[str, ...] | None:
        spellings = {name.casefold(): name for name in task.names}
        names = tuple(spellings.get(name.casefold(), "") for name in self.output_names)
        return classes or (names if sorted(names) == sorted(task.names) else None)
