"""Layers with PyTorch's parameter names, initial values and arithmetic, channels last."""

from kdjax.models.layers.base import Context, Init, Layer, Outputs
from kdjax.models.layers.convolutional import (
    Conv,
    chain,
    classify,
    conv_norm,
    image_channels,
    is_small,
)
from kdjax.models.layers.dense import Linear
from kdjax.models.layers.norm import BatchNorm, LayerNorm

__all__ = [
    "BatchNorm",
    "Context",
    "Conv",
    "Init",
    "Layer",
    "LayerNorm",
    "Linear",
    "Outputs",
    "chain",
    "classify",
    "conv_norm",
    "image_channels",
    "is_small",
]
