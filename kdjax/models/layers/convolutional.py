"""A convolution, and the pieces that convolutional networks share."""

import math

import jax
from flax import nnx

from kdjax.models.layers.base import Init, Outputs
from kdjax.models.layers.dense import Linear
from kdjax.models.layers.functions import average_maps
from kdjax.models.layers.norm import BatchNorm


class Conv(nnx.Module):
    """A convolution that is padded alike on both sides, unless its windows are patches."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        init: Init,
        stride: int = 1,
        groups: int = 1,
        bias: bool = False,
    ) -> None:
        std = math.sqrt(2 * groups / (outputs * size * size))
        self.weight = nnx.Param(init.normal((size, size, inputs // groups, outputs), std))
        self.bias = nnx.Param(init.constant((outputs,), 0)) if bias else None
        self.stride = stride

    def __call__(self, x: jax.Array) -> jax.Array:
        size, _, inputs, _ = self.weight[...].shape
        padding = 0 if size == self.stride else size // 2
        y = jax.lax.conv_general_dilated(
            x,
            self.weight[...],
            (self.stride, self.stride),
            [(padding, padding)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            feature_group_count=x.shape[-1] // inputs,
        )
        return y if self.bias is None else y + self.bias[None, None, None]


def conv_norm(inputs: int, outputs: int, size: int, init: Init, stride: int = 1) -> nnx.List:
    """A convolution and its batch norm, numbered 0 and 1 as in a PyTorch Sequential."""
    return nnx.List([Conv(inputs, outputs, size, init, stride), BatchNorm(outputs, init)])


def chain(layers: nnx.List, x: jax.Array) -> jax.Array:
    for layer in layers:
        x = layer(x)
    return x


def classify(head: Linear, x: jax.Array, features: dict[str, jax.Array]) -> Outputs:
    """Ends a convolutional network: global average pooling, then the linear head."""
    pooled = average_maps(x).squeeze((1, 2))
    return Outputs(head(pooled), features | {"pooled": pooled})


def image_channels(input_shape: tuple[int, ...]) -> int:
    if len(input_shape) != 3:
        raise ValueError(
            f"it takes images, not examples of shape {input_shape}; set data.shape, or use mlp"
        )
    return input_shape[-1]


def is_small(input_shape: tuple[int, ...]) -> bool:
    """Whether a stem made for ImageNet would shrink these images to almost nothing."""
    return max(input_shape[:2]) <= 64
