"""Texts and pairs of texts. They stay on the host, where each model's tokenizer reads them."""

import random
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import jax
import numpy as np

from kdjax.config.training import AugmentConfig
from kdjax.data.modality import Examples, Modality, Moments
from kdjax.data.tables import cells
from kdjax.data.tables.sheets import Sheet, as_sheet, has_named_columns
from kdjax.data.text.packing import NO_TEXT, Packed, pack
from kdjax.errors import KdjaxError

if TYPE_CHECKING:
    from kdjax.data.preprocessing import Preprocessing

MASK = "\U0010fffd"  # for private use; each tokenizer puts its own mask token there
# In scripts with no spaces, each character counts as one.
WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]|[^\s!-&(-/:-@\u0e00-\u0e7f\u3000-\u9fff]+")
USUAL_TOKENS = 32  # of the example that a model's cost is counted on


class Texts(Modality, frozen=True):
    """An example is an array of one or two strings."""

    kind: Literal["text"] = "text"
    columns: tuple[str, ...]
    label_columns: tuple[str, ...] = ()

    dtype: ClassVar[type] = object
    is_normalised: ClassVar[bool] = False
    is_tabular: ClassVar[bool] = True
    is_tokenised: ClassVar[bool] = True
    edits_keep_labels: ClassVar[bool] = False

    @classmethod
    def of(cls, columns: Sequence[str], labels: tuple[str, ...] = ()) -> Self:
        return cls(shape=(len(columns),), columns=tuple(columns), label_columns=labels)

    def conform(self, inputs: Any, name: str, outliers: float = 0) -> Examples:
        if has_named_columns(inputs):
            return self.read(as_sheet(inputs, name))
        rows = np.array(inputs, object, ndmin=1)
        if rows.ndim == 1 or not rows.size:
            rows = rows.reshape(-1, 1 if rows.size else self.shape[0])
        if rows.shape[1:] != self.shape or not all(isinstance(x, str) for x in rows.flat):
            raise KdjaxError(
                f"{name} should be a list of {'pairs of ' * (self.shape[0] - 1)}strings"
            )
        return np.frompyfunc(str.strip, 1, 1)(rows)

    def read(self, sheet: Sheet) -> Examples:
        """A lone text is found under any heading, if the sheet leaves no doubt."""
        names: Sequence[str] = self.columns
        if len(names) == 1 and not sheet.find(names[0]):
            prose = [name for name, column in sheet.columns.items() if cells.is_prose(column)]
            names = found if len(found := prose or list(sheet.columns)) == 1 else names
        columns = [sheet.columns[sheet.named(name, "the model's inputs")] for name in names]
        return np.array(columns, object).T

    def blank(self, count: int) -> Packed:
        ids = jax.ShapeDtypeStruct((count, USUAL_TOKENS), np.int32)
        return Packed(ids, ids, ids, ids, jax.ShapeDtypeStruct((count,), np.int32))

    def probe(self, steps: "Preprocessing") -> Packed:
        ids = 4 + np.arange(3 * USUAL_TOKENS).reshape(3, -1) ** 2 % 13
        return pack([np.stack([row, 0 * row]) for row in ids], length=USUAL_TOKENS)

    def real_tokens(self, inputs: Packed) -> Any:
        return inputs.owners != NO_TEXT

    def prepare(self, inputs: Packed, steps: "Preprocessing") -> Packed:
        return inputs

    def moments(self, sample: Examples) -> Moments:
        return (0.0,), (1.0,)

    def edit(self, examples: Examples, edits: np.ndarray, pool: Examples) -> Examples:
        edited = examples.copy()
        for row, (seed, masked, replaced) in enumerate(edits.tolist()):
            draw = random.Random(int(seed)).random
            for part, text in enumerate(examples[row]):
                edited[row, part] = _edit(text, draw, masked, replaced, pool[:, part])
        return edited

    def describe(self, sample: Examples) -> str:
        words = [len(WORD.findall(" ".join(row))) for row in sample[:: len(sample) // 2000 + 1]]
        what = "texts" if self.shape == (1,) else "pairs of texts"
        return f"{what} in {' and '.join(self.columns)}, of {np.mean(words):,.0f} words on average"

    def check_augment(self, augment: AugmentConfig) -> None:
        super().check_augment(augment)
        if augment.mixup:
            raise KdjaxError("texts cannot be blended; use augment.mask or replace, not mixup")

    def check_suits(self, data: Modality, sample: Examples, origin: str) -> None:
        super().check_suits(data, sample, origin)
        if data.shape != self.shape:
            raise KdjaxError(
                f"{origin} reads {self.shape[0]} texts at once; name as many in data.inputs"
            )

    def restore(self, examples: np.ndarray) -> np.ndarray:
        """As a list of strings would be, or of pairs. Masked words are left out."""
        plain = np.frompyfunc(lambda text: text.replace(MASK, ""), 1, 1)(examples)
        return plain[:, 0] if self.shape == (1,) else plain


def _edit(text: str, draw: Any, masked: float, replaced: float, pool: np.ndarray) -> str:
    def change(word: re.Match[str]) -> str:
        if (chance := draw()) >= masked + replaced:
            return word[0]
        others = WORD.findall(pool[int(draw() * len(pool))], 0, 2000) if chance >= masked else []
        return others[int(draw() * len(others))] if others else MASK

    return WORD.sub(change, text)
