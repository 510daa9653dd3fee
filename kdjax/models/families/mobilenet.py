"""Networks of inverted residual blocks, with timm's parameter names."""

import functools
import re
from collections.abc import Callable
from typing import Annotated, Any

import jax
from flax import nnx
from pydantic import Field

from kdjax.backends.backend import Activation
from kdjax.config.fields import Positive
from kdjax.models import layers
from kdjax.models.families.config_fields import ConfigFields
from kdjax.models.families.family import Family
from kdjax.models.families.mobile_designs import DESIGNS, V2, Design, Run, in_eights
from kdjax.models.families.resnet import Stem
from kdjax.models.layers import BatchNorm, Conv, Init, Linear, Outputs
from kdjax.models.layers.functions import average_maps

Width = Annotated[Positive, Field(le=8)]


class SqueezeExcite(nnx.Module):
    """Weighs each channel by what all of them hold on average."""

    def __init__(self, inputs: int, wide: int, design: Design, init: Init) -> None:
        is_v3 = bool(design.last_stage)
        narrow = in_eights(wide / 4) if is_v3 else round(inputs / 4)
        self.conv_reduce = Conv(wide, narrow, 1, init, bias=True)
        self.conv_expand = Conv(narrow, wide, 1, init, bias=True)
        self.activation = jax.nn.relu if is_v3 else design.activation
        self.gate = jax.nn.hard_sigmoid if is_v3 else jax.nn.sigmoid

    def __call__(self, x: jax.Array) -> jax.Array:
        return x * self.gate(self.conv_expand(self.activation(self.conv_reduce(average_maps(x)))))


class InvertedResidual(nnx.Module):
    """It widens, filters each channel, and narrows. A network's first block does not widen."""

    def __init__(self, inputs: int, run: Run, design: Design, init: Init) -> None:
        """It takes the run's width and stride, and its first expansion."""
        wide = in_eights(inputs * run.expansions[0])
        self.widens, self.residual = run.expansions[0] != 1, (run.stride, run.width) == (1, inputs)
        self.activation: Activation = jax.nn.relu if run.uses_relu else design.activation
        if self.widens:
            self.conv_pw, self.bn1 = Conv(inputs, wide, 1, init), BatchNorm(wide, init)
        self.conv_dw = Conv(wide, wide, run.window, init, run.stride, wide)
        filtered = BatchNorm(wide, init)
        self.se = SqueezeExcite(inputs, wide, design, init) if run.squeezes else None
        last = Conv(wide, run.width, 1, init), BatchNorm(run.width, init)
        if self.widens:
            self.bn2, (self.conv_pwl, self.bn3) = filtered, last
        else:
            self.bn1, (self.conv_pw, self.bn2) = filtered, last

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn1(self.conv_pw(x), self.activation) if self.widens else x
        y = (self.bn2 if self.widens else self.bn1)(self.conv_dw(y), self.activation)
        y = y if self.se is None else self.se(y)
        conv, norm = (self.conv_pwl, self.bn3) if self.widens else (self.conv_pw, self.bn2)
        return norm(conv(y), shortcut=x if self.residual else None)


class Widening(nnx.Module):
    def __init__(self, inputs: int, outputs: int, activation: Activation, init: Init) -> None:
        self.conv, self.bn1 = Conv(inputs, outputs, 1, init), BatchNorm(outputs, init)
        self.activation = activation

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.bn1(self.conv(x), self.activation)


class MobileNet(nnx.Module):
    """Its features are `stem`, `layer1` to `layer4` at the sizes of a ResNet-18's, and `pooled`."""

    def __init__(
        self,
        design: Design,
        input_shape: tuple[int, ...],
        num_classes: int,
        init: Init,
        stem: Stem | None = None,
        width: Width = 1,
    ) -> None:
        small = stem == "small" if stem else layers.is_small(input_shape)
        width = width * design.width
        self.activation, self.pools_early = design.activation, bool(design.last_stage)
        channels = (
            design.stem if self.pools_early and width < 0.75 else in_eights(design.stem * width)
        )
        self.conv_stem = Conv(
            layers.image_channels(input_shape), channels, 3, init, 1 if small else 2
        )
        self.bn1 = BatchNorm(channels, init)

        stages, halvings, ends = [], 0, {}
        for number, run in enumerate(design.stages):
            halvings += run.stride > 1
            ends[f"layer{halvings}"] = number
            run = run._replace(
                width=in_eights(run.width * width),
                stride=1 if small and halvings == 1 else run.stride,
            )
            blocks: list[nnx.Module] = []
            for _ in range(run.blocks):
                blocks.append(InvertedResidual(channels, run, design, init))
                channels = run.width
                run = run._replace(stride=1, expansions=run.expansions[1:] or run.expansions)
            stages.append(nnx.List(blocks))
        self.ends = tuple((number, name) for name, number in ends.items() if name != "layer0")

        if self.pools_early:
            last, head = in_eights(design.last_stage * width), design.head
            stages.append(nnx.List([Widening(channels, last, design.activation, init)]))
            self.conv_head = Conv(last, head, 1, init, bias=True)
        else:
            head = in_eights(design.head * (max(width, 1) if design is V2 else width))
            self.conv_head, self.bn2 = Conv(channels, head, 1, init), BatchNorm(head, init)
        self.blocks: nnx.List = nnx.List(stages)
        self.classifier = Linear(head, num_classes, init)

    def __call__(self, x: jax.Array) -> Outputs:
        x = self.bn1(self.conv_stem(x), self.activation)
        features, names = {"stem": x}, dict(self.ends)
        for number, stage in enumerate(self.blocks):
            x = layers.chain(stage, x)
            if number in names:
                features[names[number]] = x
        if self.pools_early:
            x = self.activation(self.conv_head(average_maps(x)))
        else:
            x = self.bn2(self.conv_head(x), self.activation)
        return layers.classify(self.classifier, x, features)


class MobileNets(Family):
    examples = tuple(DESIGNS)

    def factory(self, name: str) -> Callable[..., nnx.Module] | None:
        """timm's names may end in a width, in hundredths."""
        bare, _, hundredths = re.sub(r"_(\d{3})$", r" \1", name).partition(" ")
        if not (design := DESIGNS.get(bare.replace("mobilenetv", "mobilenet_v"))):
            return None
        width: Any = {"width": int(hundredths) / 100} if hundredths not in ("", "100") else {}
        return functools.partial(MobileNet, design, **width)

    def timm_options(self, name: str, model_args: ConfigFields) -> dict[str, Any]:
        return {"stem": "imagenet"}

    def own_key(self, key: str) -> str:
        return _from_torchvision(key) if key.startswith("features.") else key


def _from_torchvision(key: str) -> str:
    blocks = [f"blocks.{i}.{j}" for i, stage in enumerate(V2.stages) for j in range(stage.blocks)]
    first = {"0.0": "conv_dw", "0.1": "bn1", "1": "conv_pw", "2": "bn2"}
    later = {
        "0.0": "conv_pw",
        "0.1": "bn1",
        "1.0": "conv_dw",
        "1.1": "bn2",
        "2": "conv_pwl",
        "3": "bn3",
    }
    modules = {"features.0.0": "conv_stem", "features.0.1": "bn1"}
    modules |= {"features.18.0": "conv_head", "features.18.1": "bn2"}
    for number, block in enumerate(blocks, start=1):
        for theirs, ours in (first if number == 1 else later).items():
            modules[f"features.{number}.conv.{theirs}"] = f"{block}.{ours}"
    module, _, leaf = key.rpartition(".")
    return f"{modules.get(module, module)}.{leaf}"
