"""Converts a timm or transformers config.json to a built-in model's name and options."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from kdjax.errors import KdjaxError, first_line
from kdjax.models.families import FAMILIES, family_of
from kdjax.models.families.config_fields import ConfigFields, UnsupportedConfigError

AUDITED_TRANSFORMERS_VERSION = 5, 27
"""The families consider every field that this release reads. A test checks that."""

# These affect no architecture's outputs, or are read where heads and weights are loaded.
_INERT_FIELDS = re.compile(
    r"_.*|.*_(token_id|version)|output_.*|unsloth_.*|sbert_.*|transformers\.js_config"
    r"|architectures|id2label|label2id|num_labels|problem_type|transformers_weights"
    r"|(torch_)?dtype|(attn|experts)_implementation|chunk_size_feed_forward|return_dict"
    r"|use_cache|initializer_range|gradient_checkpointing|finetuning_task|task_specific_params"
    r"|name_or_path|tokenizer_class|image_processor_type|torchscript|use_bfloat16"
)


class Conversion(NamedTuple):
    architecture: tuple[str, dict[str, Any]] | None
    """The built-in model's name and options, or None if none computes the same outputs."""
    unsupported_setting: str = ""
    """If there is no `architecture`: the reason, as `field=value`."""
    unused_fields: tuple[str, ...] = ()
    """Fields that transformers does not read either."""


def convert_config(config: Mapping[str, Any], library: str) -> Conversion:
    """Finds the built-in model that computes what `library` would build from `config`.

    Args:
        config: the contents of config.json.
        library: `timm` or `transformers`.
    """
    fields = ConfigFields(config)
    try:
        return _convert_timm(fields) if library == "timm" else convert_transformers(fields)
    except UnsupportedConfigError as error:
        return Conversion(None, str(error))
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        return Conversion(None, f"a value of the wrong type: {first_line(error)}")


def convert_transformers(fields: ConfigFields) -> Conversion:
    """Raises an `UnsupportedConfigError` where `convert_config` returns the setting."""
    architecture = next(filter(None, (x.from_transformers(fields) for x in FAMILIES)), None)
    if architecture is None:
        fields.reject("model_type")
    fields.require_unset(
        "auto_map",  # the model's own code, which is never run
        "fusion_config",
        "is_encoder_decoder",
        "per_layer_config",
        "pruned_heads",
        "quantization_config",
    )
    # Checkpoints often hold fields that transformers never reads. That is certain only for the
    # releases that were audited.
    unknown_names = [name for name in fields.unknown_names if not is_inert_field(name)]
    version = re.findall(r"\d+", str(fields.get("transformers_version")))[:2]
    if unknown_names and tuple(map(int, version)) > AUDITED_TRANSFORMERS_VERSION:
        fields.reject(unknown_names[0])
    return Conversion(architecture, unused_fields=tuple(unknown_names))


def is_inert_field(name: str) -> bool:
    return bool(_INERT_FIELDS.fullmatch(name))


def _convert_timm(fields: ConfigFields) -> Conversion:
    name = str(fields.get("architecture")).partition(".")[0]  # without the pretrained tag
    try:
        family = family_of(name)
    except KdjaxError:
        fields.reject("architecture")
    # timm passes all of `model_args` to the constructor, so any unknown one is rejected.
    model_args = ConfigFields(fields.get("model_args") or {})
    options = family.timm_options(name, model_args)
    if options is None:
        fields.reject("architecture")
    for source in fields, model_args:
        source.require(global_pool=family.timm_global_pool)
    model_args.ignore("in_chans", "num_classes")  # these size the input and the head
    for argument in model_args.unknown_names:
        if not re.fullmatch(r"(\w+_)?drop(_path|_block)?_rate", argument):
            model_args.reject(argument)
    return Conversion((name, options))
