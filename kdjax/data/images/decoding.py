"""Decides whether examples that need decoding are held in memory or streamed."""

import math
from collections.abc import Callable

import numpy as np

from kdjax import cache
from kdjax.backends.threads import in_parallel
from kdjax.data.dataset import Stream
from kdjax.data.images import files
from kdjax.data.images.pixels import Pixels


def decode(
    file: Callable[[int], files.File], count: int, pixels: Pixels, key: str, memory_gb: float
) -> np.ndarray | Stream:
    """All the images in one array, which later runs find under `key`, or else a stream of them."""
    stream, shape = Stream(lambda row: files.read_image(file(row), pixels)), (count, *pixels.shape)
    if math.prod(shape) > memory_gb * 2**30:
        return stream
    return cache.get(f"{key}-decoded", shape, np.uint8, in_parallel(stream.read, count))
