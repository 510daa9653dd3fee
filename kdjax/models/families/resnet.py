"""ResNets for CIFAR and for ImageNet (He et al., 2016), with torchvision's parameter names."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from kdjax.backends.backend import Activation
from kdjax.models import layers
from kdjax.models.families.config_fields import ConfigFields
from kdjax.models.families.family import Family, renamed
from kdjax.models.layers import BatchNorm, Conv, Init, Linear, Outputs

Shortcut = Literal["conv", "pad"]
Stem = Literal["small", "imagenet"]
# As in torchvision and timm: each stage's blocks, and whether they are bottlenecks.
IMAGENET_DEPTHS = {
    18: ((2, 2, 2, 2), False),
    26: ((2, 2, 2, 2), True),
    34: ((3, 4, 6, 3), False),
    50: ((3, 4, 6, 3), True),
    101: ((3, 4, 23, 3), True),
    152: ((3, 8, 36, 3), True),
    200: ((3, 24, 36, 3), True),
}


class Block(nnx.Module):
    """Two 3×3 convolutions, or a bottleneck of three."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        stride: int,
        bottleneck: bool,
        shortcut: Shortcut,
        init: Init,
    ) -> None:
        plan = [(outputs, 3, stride), (outputs, 3, 1)]
        if bottleneck:
            plan = [(outputs // 4, 1, 1), (outputs // 4, 3, stride), (outputs, 1, 1)]
        width = inputs
        for number, (next_width, size, step) in enumerate(plan, start=1):
            setattr(self, f"conv{number}", Conv(width, next_width, size, init, step))
            setattr(self, f"bn{number}", BatchNorm(next_width, init))
            width = next_width
        self.depth, self.stride = len(plan), stride
        projects = shortcut == "conv" and (stride > 1 or inputs != outputs)
        self.downsample = layers.conv_norm(inputs, outputs, 1, init, stride) if projects else None

    def __call__(self, x: jax.Array, activation: Activation) -> jax.Array:
        y = x
        for number in range(1, self.depth):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y), jax.nn.relu)
        y = getattr(self, f"conv{self.depth}")(y)
        if self.downsample is not None:
            x = layers.chain(self.downsample, x)
        elif x.shape != y.shape:
            side = (y.shape[-1] - x.shape[-1]) // 2
            x = jax.lax.slice(x, (0,) * 4, x.shape, (1, self.stride, self.stride, 1))
            x = jnp.pad(x, ((0, 0), (0, 0), (0, 0), (side, side)))
        return getattr(self, f"bn{self.depth}")(y, activation, shortcut=x)


class ResNet(nnx.Module):
    """Its features are `stem`, `layerN`, `layerN_preact` (before the ReLU) and `pooled`."""

    def __init__(
        self,
        channels: int,
        num_classes: int,
        init: Init,
        widths: Sequence[int],
        blocks: Sequence[int],
        bottleneck: bool = False,
        shortcut: Shortcut = "conv",
        stem: Stem = "small",
    ) -> None:
        self.shrinks, self.stages = stem == "imagenet", len(blocks)
        width = widths[0]
        self.conv1 = Conv(channels, width, 7 if self.shrinks else 3, init, 1 + self.shrinks)
        self.bn1 = BatchNorm(width, init)
        for number, (outputs, count) in enumerate(zip(widths[1:], blocks, strict=True), start=1):
            stage = []
            for position in range(count):
                stride = 2 if position == 0 and number > 1 else 1
                stage.append(Block(width, outputs, stride, bottleneck, shortcut, init))
                width = outputs
            setattr(self, f"layer{number}", nnx.List(stage))
        self.fc = Linear(width, num_classes, init)

    def __call__(self, x: jax.Array) -> Outputs:
        x = self.bn1(self.conv1(x), jax.nn.relu)
        features = {"stem": x}
        if self.shrinks:
            x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for name in (f"layer{number + 1}" for number in range(self.stages)):
            *blocks, last = getattr(self, name)
            for block in blocks:
                x = block(x, jax.nn.relu)
            total = features[f"{name}_preact"] = last(x, jax.nn.identity)
            x = features[name] = jax.nn.relu(total)
        return layers.classify(self.fc, x, features)


def cifar_resnet(
    depth: int,
    wide: bool,
    input_shape: tuple[int, ...],
    num_classes: int,
    init: Init,
    shortcut: Shortcut = "conv",
) -> ResNet:
    if depth < 8 or (depth - 2) % 6:
        raise ValueError("a CIFAR ResNet's depth is 6n + 2, such as 8, 20, 32 or 56")
    widths = (32, 64, 128, 256) if wide else (16, 16, 32, 64)
    channels, blocks = layers.image_channels(input_shape), [(depth - 2) // 6] * 3
    return ResNet(channels, num_classes, init, widths, blocks, shortcut=shortcut)


def imagenet_resnet(
    depth: int, input_shape: tuple[int, ...], num_classes: int, init: Init, stem: Stem | None = None
) -> ResNet:
    channels, (blocks, bottleneck) = layers.image_channels(input_shape), IMAGENET_DEPTHS[depth]
    widths = (64, 256, 512, 1024, 2048) if bottleneck else (64, 64, 128, 256, 512)
    stem = stem or ("small" if layers.is_small(input_shape) else "imagenet")
    return ResNet(channels, num_classes, init, widths, blocks, bottleneck, stem=stem)


class ImageNetResNets(Family):
    examples = ("resnet18", "resnet50")

    def factory(self, name: str) -> Callable[..., nnx.Module] | None:
        depth = {f"resnet{depth}": depth for depth in IMAGENET_DEPTHS}.get(name)
        return functools.partial(imagenet_resnet, depth) if depth else None

    def options_in(self, name: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
        large = "conv1.weight" in tensors and tensors["conv1.weight"].shape[-1] == 7
        return {"stem": "imagenet" if large else "small"}

    def timm_options(self, name: str, model_args: ConfigFields) -> dict[str, Any]:
        return {"stem": "imagenet"}

    def from_transformers(self, config: ConfigFields) -> tuple[str, dict[str, Any]] | None:
        if config.get("model_type") != "resnet":
            return None
        bottleneck = config.get("layer_type", "bottleneck") == "bottleneck"
        design = tuple(config.get("depths", (3, 4, 6, 3))), bottleneck
        depth = next((depth for depth, x in IMAGENET_DEPTHS.items() if x == design), None)
        if depth is None:
            config.reject("depths")
        widths = [256, 512, 1024, 2048] if bottleneck else [64, 128, 256, 512]
        config.require(embedding_size=64, hidden_sizes=widths, hidden_act="relu")
        config.require_unset("downsample_in_first_stage", "downsample_in_bottleneck")
        config.ignore("num_channels", "out_features", "out_indices", "stage_names")
        return f"resnet{depth}", {"stem": "imagenet"}

    def own_tensors(
        self, tensors: Mapping[str, Any], options: Mapping[str, Any], outputs: int
    ) -> dict[str, Any]:
        rules = [
            (r"^resnet\.", ""),
            (r"^embedder\.embedder\.", "layer.0."),
            (r"^encoder\.stages\.(\d)\.layers", lambda found: f"layer{int(found[1]) + 1}"),
            (r"layer\.(\d)\.convolution", lambda found: f"conv{int(found[1]) + 1}"),
            (r"layer\.(\d)\.normalization", lambda found: f"bn{int(found[1]) + 1}"),
            (r"shortcut\.convolution", "downsample.0"),
            (r"shortcut\.normalization", "downsample.1"),
            (r"^classifier\.1", "fc"),
        ]
        return renamed(tensors, rules)

    def own_key(self, key: str) -> str:
        return _own_key(key)


class CifarResNets(Family):
    examples = ("resnet20", "resnet8x4")

    def factory(self, name: str) -> Callable[..., nnx.Module] | None:
        match = re.fullmatch(r"(?:cifar_)?resnet(1?\d{1,3})(x4)?", name)
        return functools.partial(cifar_resnet, int(match[1]), bool(match[2])) if match else None

    def options_in(self, name: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
        projects = any(".downsample." in _own_key(key) for key in tensors)
        return {"shortcut": "conv" if projects else "pad"}

    def own_key(self, key: str) -> str:
        return _own_key(key)


def _own_key(key: str) -> str:
    return re.sub(r"^linear\.", "fc.", key).replace(".shortcut.", ".downsample.")
