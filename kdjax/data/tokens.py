"""Integer ids, which a model looks up."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from kdjax.config.training import AugmentConfig
from kdjax.data.modality import Examples, Modality, Moments, peaks_of
from kdjax.errors import KdjaxError

if TYPE_CHECKING:
    from kdjax.data.preprocessing import Preprocessing


class Tokens(Modality, frozen=True):
    """They are int32, and models get them unchanged."""

    kind: Literal["tokens"] = "tokens"

    dtype: ClassVar[type] = np.int32
    is_normalised: ClassVar[bool] = False
    is_indices: ClassVar[bool] = True

    @property
    def is_image(self) -> bool:
        return False

    def prepare(self, inputs: Examples, steps: "Preprocessing") -> Any:
        return inputs

    def moments(self, sample: Examples) -> Moments:
        return (0.0,), (1.0,)

    def check_augment(self, augment: AugmentConfig) -> None:
        super().check_augment(augment)
        if augment.mixup:
            raise KdjaxError("tokens cannot be blended; remove augment.mixup")

    def riskiest(self, examples: Examples) -> Examples:
        return examples[[peaks_of(examples).argmax()]]

    def restore(self, examples: np.ndarray) -> np.ndarray:
        return examples

    def _convert(self, inputs: np.ndarray, name: str, outliers: float) -> Examples:
        if inputs.dtype.kind == "f" or inputs.min(initial=0) < 0 or inputs.max(initial=0) >= 2**31:
            raise KdjaxError(f"{name} should hold token ids: integers from 0")
        return np.ascontiguousarray(inputs, np.int32)
