"""What one model does to the examples that all models are given alike."""

import math
from typing import Any, Literal, Self

import pydantic

from kdjax.data.modalities import AnyModality
from kdjax.data.modality import Examples
from kdjax.data.text.packing import pack_batches

MAX_VALUES = 2**26  # in one example: a 4096 × 4096 image with four channels


class Preprocessing(pydantic.BaseModel, frozen=True, allow_inf_nan=False):
    """The settings of one model's view of an example, which its modality applies."""

    inputs: AnyModality
    shape: tuple[pydantic.PositiveInt, ...]
    """Of one example as the model takes it."""
    mean: tuple[float, ...]
    std: tuple[pydantic.PositiveFloat, ...]
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    tokenizer: Any = pydantic.Field(None, repr=False, exclude=True)
    """For texts. It is stored in files of its own."""

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        channels = (self.shape if self.inputs.is_image else self.inputs.shape)[-1]
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise ValueError(f"give mean and std one value, or one for each of {channels} channels")
        given = self.inputs.model_shape
        if self.shape != given and not (self.inputs.is_image and given[-1] in (1, channels)):
            raise ValueError(f"it takes inputs of shape {self.shape}, but the data's are {given}")
        if max(math.prod(given), math.prod(self.shape)) > MAX_VALUES:
            raise ValueError(f"one example is over the limit of {MAX_VALUES:,} values")
        return self

    def probe(self) -> Examples:
        return self.inputs.probe(self)

    def encode(self, batches: Examples, multiple: int = 1, parts: int = 1) -> Examples:
        """The host's part, for examples of shape (batches, batch size, ...); see `pack_batches`."""
        if not self.inputs.is_tokenised:
            return batches
        return pack_batches([self.tokenizer(batch) for batch in batches], multiple, parts)

    def __call__(self, inputs: Examples) -> Any:
        return self.inputs.prepare(inputs, self)
