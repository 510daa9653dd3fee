"""Images and other arrays of brightness."""

import math
from typing import TYPE_CHECKING, ClassVar, Literal, Self

import numpy as np
import pydantic

from kdjax.data.modality import Examples, Modality, Moments, Range, peaks_of
from kdjax.errors import KdjaxError

if TYPE_CHECKING:
    from kdjax.data.preprocessing import Preprocessing

OVERSHOOT = 2  # resizing and sharpening take float pixels past white, but not to twice that
DIMMEST = 16  # smooth values that never reach this are not on a scale to 255


class Pixels(Modality, frozen=True):
    """They run from 0 to 255, and images are (height, width, channels)."""

    kind: Literal["pixels"] = "pixels"
    # These change no model's outputs, and so are left out of fingerprints.
    array_range: Range | None = pydantic.Field(None, repr=False)
    """Black and white in the training arrays, unless those were plain 8-bit integers."""
    file_range: Range | None = pydantic.Field(None, repr=False)
    """Black and white in the training files that had more than 8 bits."""

    dtype: ClassVar[type] = np.uint8
    scale: ClassVar[int] = 255

    @classmethod
    def of(cls, inputs: np.ndarray, shape: tuple[int, ...], stated: Range | None) -> Self:
        # Integers need no range, unless some are so dark that as floats they would look bright.
        is_plain = inputs.dtype.kind in "iu" and not (peaks_of(inputs) == 1).any()
        return cls(shape=shape, array_range=stated or (None if is_plain else (0, _white(inputs))))

    def moments(self, sample: Examples) -> Moments:
        return super().moments(sample if self.is_image else sample[..., None])

    def describe(self, sample: Examples) -> str:
        black, white = self.array_range or self.file_range or (0, 255)
        return f"{self._heading}, from {black:g} (black) to {white:g} (white)"

    def check_suits(self, data: Modality, sample: Examples, origin: str) -> None:
        if not (data.is_normalised and sample.min() >= 0 and sample.max() <= 1):  # as masks are
            super().check_suits(data, sample, origin)

    def restore(self, examples: np.ndarray) -> np.ndarray:
        black, white = self.array_range or (0, 255)
        return super().restore(examples) * np.float32((white - black) / 255) + np.float32(black)

    def _from_waves(self, waves: np.ndarray, steps: "Preprocessing") -> np.ndarray:
        return (waves + 1) * 127.5

    def _convert(self, inputs: np.ndarray, name: str, outliers: float) -> Examples:
        if inputs.dtype == np.uint8 or not len(inputs):
            return np.ascontiguousarray(inputs, np.uint8)
        rows = inputs.reshape(len(inputs), -1).astype(np.float32)
        black, white = self.array_range or (0, 1)
        tops, fractional = rows.max(1), (rows % 1).any(1)
        whites = np.full(len(rows), white, np.float32)
        if black == 0 and white in (1, 255):  # either usual scale is taken, where a row shows which
            whites[(tops > np.where(fractional, DIMMEST, 1)) | (inputs.dtype.kind in "iu")] = 255
            whites[(fractional & (tops <= OVERSHOOT)) | (inputs.dtype == bool)] = 1
        elif (faint := fractional & (peaks_of(rows) < white / 255)).any():
            raise KdjaxError(
                f"row {faint.argmax()} of {name} is all but black, as pixels run from {black:g} to "
                f"{white:g}; pass it on that scale"
            )
        rows -= black
        rows *= 255 / (whites[:, None] - black)
        # Resizing leaves a few values below black. Normalising leaves many, or some far below.
        normalised = (rows.min(1) < -64) | ((rows < -8).mean(1) > 0.25)
        if (wrong := normalised | (rows.max(1) > 255 * OVERSHOOT)).any():
            row = inputs[wrong.argmax()]
            raise KdjaxError(
                f"row {wrong.argmax()} of {name} runs from {row.min():.4g} to {row.max():.4g}, but "
                f"pixels run from {black:g} to {white:g}; pass them without normalising"
            )
        rounded = np.rint(rows).clip(0, 255)
        whole = np.abs(rows - rounded).max(1) < (0.07 if inputs.dtype == np.float16 else 1e-3)
        pixels = (
            rounded.astype(np.uint8) if whole.all() else np.where(whole[:, None], rounded, rows)
        )
        return pixels.reshape(inputs.shape)


def may_be_flattened(inputs: np.ndarray) -> bool:
    """Whether rows could be square images. Tables can too, so it is never acted on unasked."""
    values = inputs[0].size
    square = values >= 64 and any(math.isqrt(values // n) ** 2 * n == values for n in (1, 3))
    return inputs.ndim == 2 and square and look_like_images(inputs, (1, values))


def look_like_images(inputs: np.ndarray, shape: tuple[int, ...]) -> bool:
    """Whether they have an image's axes, and values that 8 bits hold without harm."""
    if len(shape) not in (2, 3) or inputs.min() < 0 or inputs.max() > 255:
        return False
    white, peaks = _white(inputs), peaks_of(inputs)
    sample = inputs[:: len(inputs) // 100 + 1] * np.float32(255 / white)
    if np.abs(sample - np.rint(sample).clip(1)).max(where=sample > 0, initial=0) < 0.07:
        return True
    # Resized images are not 8-bit any more, but they still span the scale, row by row.
    spans = peaks.max() > white / 2 and (white == 1 or (peaks[peaks > 0] > DIMMEST).all())
    return len(shape) == 3 and shape[2] in (1, 3) and bool(spans)


def _white(inputs: np.ndarray) -> int:
    is_dim = inputs.dtype.kind in "fb" and (top := inputs.max()) <= OVERSHOOT
    return 1 if is_dim and (top <= 1 or (inputs % 1).any()) else 255
