"""The kinds of input, and which one some arrays hold. A new one is a file and a name here."""

from typing import Annotated

import numpy as np
import pydantic

from kdjax.config.schema import DataConfig
from kdjax.data.images.pixels import Pixels, look_like_images
from kdjax.data.modality import Modality, check_numeric
from kdjax.data.numbers import Numbers
from kdjax.data.tables.records import Records
from kdjax.data.text.sequences import Sequences
from kdjax.data.text.texts import Texts
from kdjax.data.tokens import Tokens
from kdjax.errors import KdjaxError

AnyModality = Annotated[
    Pixels | Numbers | Tokens | Texts | Records | Sequences, pydantic.Field(discriminator="kind")
]


def infer_modality(inputs: np.ndarray, config: DataConfig) -> Modality:
    """What kind of examples a training array holds, where the config does not say."""
    if inputs.dtype.kind in "UO" and inputs.shape[1:] in ((), (1,), (2,)):
        return Texts.of(("text", "text_pair")[: inputs[:1].size])
    check_numeric(inputs, "x_train")
    if config.kind in ("text", "table"):
        raise KdjaxError(f"x_train is an array of numbers, not a {config.kind}; remove data.kind")
    shape = config.shape or inputs.shape[1:] or (1,)
    if config.tokens:
        return Tokens(shape=shape)
    if len(shape) == 3 and not config.shape and shape[0] in (1, 3) and shape[2] not in (1, 3):
        if shape[2] == 4:
            raise KdjaxError(f"examples of shape {shape} may be channels first; set data.shape")
        shape = (*shape[1:], shape[0])
    stated = config.kind or ("pixels" if config.pixel_range else None)
    looks_so = look_like_images(inputs, shape)
    if len(shape) == 2 and (looks_so or stated == "pixels"):
        shape = (*shape, 1)
    # As pixels, 0s and 1s would mean one thing as integers and another as floats.
    if stated == "pixels" or (not stated and looks_so and not _are_flags(inputs)):
        return Pixels.of(inputs, shape, config.pixel_range)
    return Numbers.of(inputs, shape)


def _are_flags(inputs: np.ndarray) -> bool:
    return bool(inputs.max() <= 1 and ((inputs == 0) | (inputs == 1)).all())
