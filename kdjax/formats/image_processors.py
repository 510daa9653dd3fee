"""The input size and normalisation that a timm or transformers checkpoint specifies."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kdjax.errors import needs_extra

_BILINEAR, _BICUBIC = 2, 3  # Pillow's resampling filters
_COMMON_DEFAULTS = {
    "do_resize": True,
    "size": 224,
    "resample": _BICUBIC,
    "do_center_crop": False,
    "crop_size": None,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
_CENTER_CROP = {"do_center_crop": True, "crop_size": 224}
_CLIP_STATISTICS = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
# The processors of the built-in architectures, which must load without transformers.
_PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViTImageProcessor": _COMMON_DEFAULTS | {"resample": _BILINEAR},
    "DeiTImageProcessor": _COMMON_DEFAULTS | _CENTER_CROP | {"size": 256},
    "BitImageProcessor": _COMMON_DEFAULTS | _CENTER_CROP | _CLIP_STATISTICS,
    "ConvNextImageProcessor": _COMMON_DEFAULTS | {"size": 384},
}
_PROCESSOR_BY_MODEL_TYPE = {
    "vit": "ViTImageProcessor",
    "deit": "DeiTImageProcessor",
    "dinov2": "BitImageProcessor",
    "convnext": "ConvNextImageProcessor",
    "resnet": "ConvNextImageProcessor",
}
_TIMM_DEFAULTS = {
    "input_size": (3, 224, 224),
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
    "interpolation": "bicubic",
}


def resolve_processor(
    saved: Mapping[str, Any], config: Mapping[str, Any], directory: Path
) -> dict[str, Any]:
    """Returns a processor's settings, with its class's default for each omitted key.

    Args:
        saved: the settings as the checkpoint has them.
        config: the model's config.json, which implies a class if `saved` names none.
        directory: where `saved` came from.
    """
    class_name = (
        saved.get("image_processor_type")
        or saved.get("feature_extractor_type", "").replace("FeatureExtractor", "ImageProcessor")
        or config.get("image_processor_type")
        or _PROCESSOR_BY_MODEL_TYPE.get(config.get("model_type", ""), "")
    )
    defaults = _PROCESSOR_DEFAULTS.get(class_name.removesuffix("Fast").removesuffix("Pil"))
    if defaults is not None:
        return {key: saved.get(key, default) for key, default in defaults.items()}
    is_complete = _COMMON_DEFAULTS.keys() <= saved.keys()
    if is_complete and config.get("model_type") in _PROCESSOR_BY_MODEL_TYPE:
        return dict(saved)

    with needs_extra("transformers", f"the image processor {class_name or 'of this model'}"):
        import transformers
    processor = transformers.AutoImageProcessor.from_pretrained(directory, trust_remote_code=False)
    return processor.to_dict()


def convert_processor(settings: Mapping[str, Any], channel_count: int) -> dict[str, Any]:
    """Returns `shape`, `mean`, `std` and `interpolation` for a processor's resolved settings.

    `mean` and `std` are for pixels from 0 to 1.
    """
    mean, std = np.zeros(1), np.ones(1)
    if settings.get("do_normalize"):
        mean, std = np.ravel(settings["image_mean"]), np.ravel(settings["image_std"])
    if settings.get("rescale_offset"):
        mean = mean + 1
    if settings.get("include_top"):  # EfficientNet's processor divides by image_std once more
        std = std * np.ravel(settings["image_std"])
    max_value = 255 * (settings["rescale_factor"] if settings.get("do_rescale") else 1)
    preprocessing: dict[str, Any] = {
        "mean": (mean / max_value).round(9).tolist(),
        "std": (std / max_value).round(9).tolist(),
        "interpolation": "bicubic" if settings.get("resample") == _BICUBIC else "bilinear",
    }
    size = settings.get("crop_size") if settings.get("do_center_crop") else None
    if not size and settings.get("do_resize"):
        size = settings["size"]
    if size:
        preprocessing["shape"] = (*_parse_size(size), channel_count)
    elif len(mean) == 1:  # without a shape, the length of `mean` gives the channel count
        preprocessing["mean"] *= channel_count
    return preprocessing


def _parse_size(size: int | list[int] | dict[str, int]) -> tuple[int, int]:
    if isinstance(size, dict):
        edge = size.get("shortest_edge")
        return (edge, edge) if edge else (size["height"], size["width"])
    height, width = size if isinstance(size, list) else (size, size)
    return height, width


def convert_timm_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `shape`, `mean`, `std` and `interpolation` for a config.json that timm wrote."""
    pretrained_cfg = config.get("pretrained_cfg", config)  # older files are flat
    settings = {key: pretrained_cfg.get(key) or value for key, value in _TIMM_DEFAULTS.items()}
    channel_count, height, width = settings.pop("input_size")
    model_args = config.get("model_args") or {}
    if model_args.get("img_size") and pretrained_cfg.get("fixed_input_size"):
        height, width = _parse_size(model_args["img_size"])
    return settings | {"shape": (height, width, model_args.get("in_chans") or channel_count)}
