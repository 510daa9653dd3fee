"""ConvNeXt (Liu et al., 2022), with timm's parameter names."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from kdjax.config.fields import Positive
from kdjax.models import layers
from kdjax.models.families.config_fields import ConfigFields
from kdjax.models.families.family import Family, renamed
from kdjax.models.layers import Conv, Init, LayerNorm, Linear, Outputs
from kdjax.models.layers.functions import average_maps, by_channel
from kdjax.models.layers.transformer import FeedForward

EPSILON = 1e-6
# The first stage's width, and the third's blocks. The other stages have three.
SIZES = {
    "convnext_tiny": (96, 9),
    "convnext_small": (96, 27),
    "convnext_base": (128, 27),
    "convnext_large": (192, 27),
}


class ConvNeXtBlock(nnx.Module):
    def __init__(self, width: int, init: Init) -> None:
        self.conv_dw = Conv(width, width, 7, init, groups=width, bias=True)
        self.norm, self.mlp = LayerNorm(width, init, EPSILON), FeedForward(width, 4 * width, init)
        self.gamma = nnx.Param(init.constant((width,), 1e-6))

    def __call__(self, x: jax.Array) -> jax.Array:
        return x + self.mlp(self.norm(self.conv_dw(x))) * by_channel(self.gamma[...], x)


class ConvNeXt(nnx.Module):
    """Its features are `stem`, `layer1` to `layer4` and `pooled`."""

    def __init__(
        self,
        size: tuple[int, int],
        input_shape: tuple[int, ...],
        num_classes: int,
        init: Init,
        head_epsilon: Positive = EPSILON,
    ) -> None:
        (width, most), channels = size, layers.image_channels(input_shape)
        if min(input_shape[:2]) < 32:
            raise ValueError("it needs images of 32 pixels or more; set its input_size")
        self.stem: nnx.List = nnx.List(
            [Conv(channels, width, 4, init, 4, bias=True), LayerNorm(width, init, EPSILON)]
        )
        stages = []
        for number, count in enumerate((3, 3, most, 3)):
            halving = []
            if number:
                halving = [
                    LayerNorm(width, init, EPSILON),
                    Conv(width, 2 * width, 2, init, 2, bias=True),
                ]
                width *= 2
            blocks = [ConvNeXtBlock(width, init) for _ in range(count)]
            stages.append(nnx.Dict(downsample=nnx.List(halving), blocks=nnx.List(blocks)))
        self.stages: nnx.List = nnx.List(stages)
        self.head: nnx.Dict = nnx.Dict(
            norm=LayerNorm(width, init, head_epsilon), fc=Linear(width, num_classes, init)
        )

    def __call__(self, x: jax.Array) -> Outputs:
        features = {"stem": (x := layers.chain(self.stem, x))}
        for number, stage in enumerate(self.stages, start=1):
            x = features[f"layer{number}"] = layers.chain(
                stage["blocks"], layers.chain(stage["downsample"], x)
            )
        pooled = self.head["norm"](average_maps(x).squeeze((1, 2)))
        return Outputs(self.head["fc"](pooled), features | {"pooled": pooled})


class ConvNeXts(Family):
    examples = ("convnext_tiny",)

    def factory(self, name: str) -> Callable[..., nnx.Module] | None:
        return functools.partial(ConvNeXt, SIZES[name]) if name in SIZES else None

    def timm_options(self, name: str, model_args: ConfigFields) -> dict[str, Any]:
        return {}

    def from_transformers(self, config: ConfigFields) -> tuple[str, dict[str, Any]] | None:
        if config.get("model_type") != "convnext":
            return None
        config.require(patch_size=4, hidden_act="gelu", num_stages=4, num_hidden_layers=4)
        if config.get("layer_scale_init_value", 1e-6) <= 0:  # the blocks then have no `gamma`
            config.reject("layer_scale_init_value")
        config.ignore("num_channels", "image_size", "drop_path_rate")
        config.ignore("out_features", "out_indices", "stage_names")
        widths = config.get("hidden_sizes", [96, 192, 384, 768])
        depths = config.get("depths", [3, 3, 9, 3])
        for name, (width, depth) in SIZES.items():
            if widths == [width << stage for stage in range(4)] and depths == [3, 3, depth, 3]:
                return name, {"head_epsilon": config.get("layer_norm_eps", 1e-12)}
        has_known_depths = any(depths == [3, 3, depth, 3] for _, depth in SIZES.values())
        config.reject("hidden_sizes" if has_known_depths else "depths")

    def own_tensors(
        self, tensors: Mapping[str, Any], options: Mapping[str, Any], outputs: int
    ) -> dict[str, Any]:
        rules = [
            (r"^(convnext\.)?(encoder\.)?", ""),
            (r"^embeddings\.patch_embeddings", "stem.0"),
            (r"^embeddings\.layernorm", "stem.1"),
            (r"^layernorm", "head.norm"),
            (r"^classifier", "head.fc"),
            (r"downsampling_layer", "downsample"),
            (r"\.layers\.", ".blocks."),
            (r"dwconv", "conv_dw"),
            (r"layernorm", "norm"),
            (r"pwconv", "mlp.fc"),
            (r"layer_scale_parameter", "gamma"),
        ]
        return renamed(tensors, rules)
