"""Wide ResNets (Zagoruyko and Komodakis, 2016), named as in the released CIFAR teachers."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from kdjax.models import layers
from kdjax.models.families.family import Family
from kdjax.models.layers import BatchNorm, Conv, Init, Linear, Outputs


class PreActivationBlock(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, init: Init) -> None:
        self.bn1 = BatchNorm(inputs, init)
        self.conv1 = Conv(inputs, outputs, 3, init, stride)
        self.bn2 = BatchNorm(outputs, init)
        self.conv2 = Conv(outputs, outputs, 3, init)
        self.convShortcut = Conv(inputs, outputs, 1, init, stride) if inputs != outputs else None

    def __call__(self, x: jax.Array) -> tuple[jax.Array, Any]:
        """The output and, where the width changes, the input after batch norm."""
        if self.convShortcut is None:
            normalised, active = None, self.bn1(x, jax.nn.relu)
        else:
            active = jax.nn.relu(normalised := self.bn1(x))
        y = self.conv2(self.bn2(self.conv1(active), jax.nn.relu))
        skipped = x if self.convShortcut is None else self.convShortcut(active)
        return y + skipped, normalised


class Group(nnx.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, blocks: int, init: Init) -> None:
        first = PreActivationBlock(inputs, outputs, stride, init)
        self.layer = nnx.List(
            [first] + [PreActivationBlock(outputs, outputs, 1, init) for _ in range(1, blocks)]
        )

    def __call__(self, x: jax.Array) -> tuple[jax.Array, Any]:
        x, normalised = self.layer[0](x)
        for position in range(1, len(self.layer)):
            x, _ = self.layer[position](x)
        return x, normalised


class WideResNet(nnx.Module):
    """Its features are `stem`, `layerN`, `layerN_preact` (after the next batch norm), `pooled`."""

    def __init__(
        self, depth: int, k: int, input_shape: tuple[int, ...], num_classes: int, init: Init
    ) -> None:
        if depth < 10 or (depth - 4) % 6:
            raise ValueError("a wide ResNet's depth is 6n + 4, such as 16, 28 or 40")
        blocks = (depth - 4) // 6
        self.conv1 = Conv(layers.image_channels(input_shape), 16, 3, init)
        self.block1 = Group(16, 16 * k, 1, blocks, init)
        self.block2 = Group(16 * k, 32 * k, 2, blocks, init)
        self.block3 = Group(32 * k, 64 * k, 2, blocks, init)
        self.bn1 = BatchNorm(64 * k, init)
        self.fc = Linear(64 * k, num_classes, init)

    def __call__(self, x: jax.Array) -> Outputs:
        found = {"stem": self.conv1(x)}
        found["layer1"], _ = self.block1(found["stem"])
        found["layer2"], found["layer1_preact"] = self.block2(found["layer1"])
        found["layer3"], found["layer2_preact"] = self.block3(found["layer2"])
        found["layer3_preact"] = self.bn1(found["layer3"])
        return layers.classify(self.fc, jax.nn.relu(found["layer3_preact"]), found)


class WideResNets(Family):
    examples = ("wrn_16_2",)

    def factory(self, name: str) -> Callable[..., nnx.Module] | None:
        match = re.fullmatch(r"wrn[-_](\d{2,3})[-_]([1-9]\d?)", name)
        return functools.partial(WideResNet, int(match[1]), int(match[2])) if match else None

    def own_key(self, key: str) -> str:
        return re.sub(r"^linear\.", "fc.", key)
