"""The sizes of MobileNet-V2 (Sandler et al., 2018), MobileNetV3 (Howard et al., 2019) and
EfficientNet (Tan and Le, 2019)."""

import math
from typing import NamedTuple

import jax

from kdjax.backends.backend import Activation


class Run(NamedTuple):
    """Blocks of one width. Only the first may have a stride."""

    width: int
    blocks: int
    window: int
    stride: int
    expansions: tuple[float, ...]
    """Of each block; the last serves any more."""
    squeezes: bool = False
    uses_relu: bool = False


class Design(NamedTuple):
    stem: int
    stages: tuple[Run, ...]
    head: int
    activation: Activation
    last_stage: int = 0
    """MobileNetV3's: the width of a lone convolution, after which it pools before its head."""
    width: float = 1


V2 = Design(
    32,
    (
        Run(16, 1, 3, 1, (1,)),
        Run(24, 2, 3, 2, (6,)),
        Run(32, 3, 3, 2, (6,)),
        Run(64, 4, 3, 2, (6,)),
        Run(96, 3, 3, 1, (6,)),
        Run(160, 3, 3, 2, (6,)),
        Run(320, 1, 3, 1, (6,)),
    ),
    1280,
    jax.nn.relu6,
)
V3_SMALL = Design(
    16,
    (
        Run(16, 1, 3, 2, (1,), squeezes=True, uses_relu=True),
        Run(24, 2, 3, 2, (4.5, 3.67), uses_relu=True),
        Run(40, 3, 5, 2, (4, 6), squeezes=True),
        Run(48, 2, 5, 1, (3,), squeezes=True),
        Run(96, 3, 5, 2, (6,), squeezes=True),
    ),
    1024,
    jax.nn.hard_silu,
    last_stage=576,
)
V3_LARGE = Design(
    16,
    (
        Run(16, 1, 3, 1, (1,), uses_relu=True),
        Run(24, 2, 3, 2, (4, 3), uses_relu=True),
        Run(40, 3, 5, 2, (3,), squeezes=True, uses_relu=True),
        Run(80, 4, 3, 2, (6, 2.5, 2.3)),
        Run(112, 2, 3, 1, (6,), squeezes=True),
        Run(160, 3, 5, 2, (6,), squeezes=True),
    ),
    1280,
    jax.nn.hard_silu,
    last_stage=960,
)


def _efficientnet(width: float, depth: float) -> Design:
    sizes = (
        (16, 1, 3, 1),
        (24, 2, 3, 2),
        (40, 2, 5, 2),
        (80, 3, 3, 2),
        (112, 3, 5, 1),
        (192, 4, 5, 2),
        (320, 1, 3, 1),
    )
    stages = tuple(
        Run(channels, math.ceil(blocks * depth), window, stride, (6 if number else 1,), True)
        for number, (channels, blocks, window, stride) in enumerate(sizes)
    )
    return Design(32, stages, 1280, jax.nn.silu, width=width)


DESIGNS = {
    "mobilenet_v2": V2,
    "mobilenet_v3_small": V3_SMALL,
    "mobilenet_v3_large": V3_LARGE,
    "efficientnet_b0": _efficientnet(1, 1),
    "efficientnet_b1": _efficientnet(1, 1.1),
    "efficientnet_b2": _efficientnet(1.1, 1.2),
    "efficientnet_b3": _efficientnet(1.2, 1.4),
    "efficientnet_b4": _efficientnet(1.4, 1.8),
}


def in_eights(channels: float) -> int:
    """The nearest multiple of 8 that loses no more than a tenth."""
    rounded = max(8, int(channels + 4) // 8 * 8)
    return rounded + 8 * (rounded < 0.9 * channels)
