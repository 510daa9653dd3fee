"""Rows of a table, signals, and any other dense numbers."""

from typing import TYPE_CHECKING, Literal, Self

import numpy as np
import pydantic

from kdjax.data.modality import Examples, Modality, Range, peaks_of
from kdjax.errors import KdjaxError

if TYPE_CHECKING:
    from kdjax.data.preprocessing import Preprocessing

OTHER_SCALE = 16  # an example this many times larger or smaller than all others is on one


class Numbers(Modality, frozen=True):
    """They are float32, on any scale."""

    kind: Literal["numbers"] = "numbers"
    peaks: Range | None = pydantic.Field(None, repr=False)
    """If the training examples are of one scale, the range of their largest magnitudes."""

    @classmethod
    def of(cls, inputs: np.ndarray, shape: tuple[int, ...]) -> Self:
        peaks = peaks_of(inputs)
        low, high = peaks.min(where=peaks > 0, initial=np.inf), peaks.max()
        return cls(shape=shape, peaks=(low, high) if low <= high <= OTHER_SCALE * low else None)

    def check_suits(self, data: Modality, sample: Examples, origin: str) -> None:
        super().check_suits(data, sample, origin)
        self._convert(sample, f"the data for {origin}", outliers=0.5)

    def _from_waves(self, waves: np.ndarray, steps: "Preprocessing") -> np.ndarray:
        return steps.mean + waves * steps.std if self.shape[-1] == steps.shape[-1] else waves

    def _convert(self, inputs: np.ndarray, name: str, outliers: float) -> Examples:
        if self.peaks:
            (low, high), peaks = self.peaks, peaks_of(inputs)
            strange = (peaks > OTHER_SCALE * high) | ((peaks > 0) & (peaks < low / OTHER_SCALE))
            if strange.sum() > outliers * len(inputs):
                raise KdjaxError(
                    f"row {strange.argmax()} of {name} reaches {peaks[strange][0]:.4g}, but "
                    f"training examples reach {low:.4g} to {high:.4g}; scale it as they were scaled"
                )
        return np.ascontiguousarray(inputs, np.float32)
