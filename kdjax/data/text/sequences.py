"""Rows of a language model's tokens, each of which holds one sequence or several."""

from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import pydantic

from kdjax.config.training import AugmentConfig
from kdjax.data.modality import Examples, Modality, Moments
from kdjax.errors import KdjaxError
from kdjax.tasks.language import IGNORED, TARGETS

if TYPE_CHECKING:
    from kdjax.data.preprocessing import Preprocessing

IDS, POSITIONS = 0, 1


class Sequences(Modality, frozen=True):
    """An example is of shape (3, tokens): the ids, their positions, and the token after each.

    Position 0 starts a sequence, which attends to no other. Padding is sequences of one token.
    """

    kind: Literal["sequences"] = "sequences"
    vocabulary: pydantic.PositiveInt

    dtype: ClassVar[type] = np.int32
    is_normalised: ClassVar[bool] = False
    is_sequence: ClassVar[bool] = True

    def conform(self, inputs: Any, name: str, outliers: float = 0) -> Examples:
        ids = np.asarray(inputs)
        is_ids = ids.ndim == 2 and ids.dtype.kind in "iu" and ids.size
        if not is_ids or ids.min() < 0 or ids.max() >= self.vocabulary:
            raise KdjaxError(
                f"{name} should be a list of strings, or token ids from 0 to "
                f"{self.vocabulary - 1:,} of shape (batch, tokens)"
            )
        return unpacked(ids)

    def probe(self, steps: "Preprocessing") -> Examples:
        ids = np.arange(3 * self.shape[1]).reshape(3, -1) ** 2 % self.vocabulary
        rows = self.conform(ids, "the probe")
        rows[:, TARGETS] = ids
        return rows

    def real_tokens(self, inputs: Examples) -> Any:
        return inputs[:, TARGETS] != IGNORED

    def prepare(self, inputs: Examples, steps: "Preprocessing") -> Any:
        return inputs

    def moments(self, sample: Examples) -> Moments:
        return (0.0,), (1.0,)

    def describe(self, sample: Examples) -> str:
        share = self.real_tokens(sample).mean()
        return f"rows of {self.shape[1]:,} tokens, of which {share:.0%} are to be predicted"

    def check_augment(self, augment: AugmentConfig) -> None:
        if augment.distinct_views != 1 or augment.moves or augment.mixes or augment.edits:
            raise KdjaxError("a language model's text is not augmented; remove train.augment")


def unpacked(ids: Any) -> Any:
    """Examples that each hold one sequence, from NumPy or JAX ids of shape (batch, tokens)."""
    xp, ids = ids.__array_namespace__(), ids.astype(np.int32)
    positions = xp.broadcast_to(xp.arange(ids.shape[1], dtype=np.int32), ids.shape)
    return xp.stack([ids, positions, xp.full_like(ids, IGNORED)], axis=1)
