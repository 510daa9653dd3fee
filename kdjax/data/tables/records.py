"""Rows of numbers, dates and categories, whose columns are matched by name."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
import pydantic

from kdjax import storage
from kdjax.config.training import AugmentConfig
from kdjax.data.dataset import Source, identify
from kdjax.data.modality import Examples, Modality, Moments
from kdjax.data.tables import cells
from kdjax.data.tables.columns import MAX_CATEGORIES, Column, infer_column, rank_categories
from kdjax.data.tables.sheets import Sheet, as_sheet, fold, has_named_columns
from kdjax.data.views import uniform
from kdjax.errors import KdjaxError, abridge, quoted

if TYPE_CHECKING:
    from kdjax.data.preprocessing import Preprocessing


class Records(Modality, frozen=True):
    """A float32 for each column: its number less its offset, its category's code, or NaN.

    A model gets the numbers standardised, with the mean for a missing one, and then indicators.
    """

    kind: Literal["table"] = "table"
    columns: tuple[Column, ...]
    label_columns: tuple[str, ...] = ()
    # With repr=False, these leave the fingerprints of stored runs unchanged.
    trained_columns: tuple[Column, ...] | None = pydantic.Field(None, repr=False)
    """If the weights come from a table with other columns or categories: that table's columns."""
    run_version: int = pydantic.Field(2, repr=False)
    """That of the run that inferred the columns. Version 2 did not store it."""

    is_tabular: ClassVar[bool] = True

    @pydantic.model_validator(mode="after")
    def _check_trained_columns(self) -> Self:
        names = {fold(column.name) for column in self.columns}
        if any(fold(column.name) not in names for column in self.trained_columns or ()):
            raise ValueError("trained_columns has a name that is not in columns")
        return self

    @classmethod
    def from_sheets(
        cls, sheets: Sequence[Sheet], names: list[str], labels: tuple[str, ...], run_version: int
    ) -> Self:
        """Infers each input column's type and format.

        Args:
            sheets: the training rows.
            names: the input columns.
            labels: the label columns.
            run_version: the format version that the run started in.
        """
        table = {
            name: [
                cell for sheet in sheets for cell in sheet.columns[sheet.named(name, "data.inputs")]
            ]
            for name in names
        }
        if run_version < 3:
            columns = tuple(_infer_version_2_column(name, table[name]) for name in names)
        else:
            targets = [x for sheet in sheets for name, x in sheet.columns.items() if name in labels]
            table_mark = _find_table_mark([*table.values(), *targets])
            columns = tuple(infer_column(name, table[name], table_mark) for name in names)
        records = cls(
            shape=(len(names),), columns=columns, label_columns=labels, run_version=run_version
        )
        if records.model_shape == (0,):
            raise KdjaxError(
                f"no value of {abridge(names)} occurs in two rows of {sheets[0].origin}, so there "
                "are no categories to learn from; set data.inputs to other columns, or "
                "data.kind=text"
            )
        return records

    @property
    def model_columns(self) -> tuple[Column, ...]:
        """The columns that define the model's features and their order."""
        return self.trained_columns or self.columns

    @property
    def model_shape(self) -> tuple[int, ...]:
        number_count = sum(column.categories is None for column in self.model_columns)
        return (number_count + sum(column.indicator_count for column in self.model_columns),)

    @property
    def offsets(self) -> np.ndarray | None:
        return self._offsets if self._offsets.any() else None

    @property
    def _offsets(self) -> np.ndarray:
        return np.array([column.offset for column in self.columns], np.float64)

    def _get_indices(self) -> dict[str, int]:
        return {fold(column.name): index for index, column in enumerate(self.columns)}

    def conform(self, inputs: Any, name: str, outliers: float = 0) -> Examples:
        """Columns are matched by name, or in an array, by position."""
        if not has_named_columns(inputs):
            if (rows := np.asarray(inputs, object)).shape[1:] != self.shape:
                names = abridge(column.name for column in self.columns)
                raise KdjaxError(f"{name} has shape {rows.shape}; pass a table with {names}")
            inputs = {one.name: x for one, x in zip(self.columns, rows.T, strict=True)}
        return self.read(as_sheet(inputs, name))

    def read(self, sheet: Sheet) -> Examples:
        return self._encode(self._read_values(sheet))

    def read_source(self, sheets: Sequence[Sheet]) -> Source:
        """Returns the rows of `sheets`, each identified by its own input values alone."""
        if self.run_version < 3:
            return Source.of(np.concatenate([self.read(sheet) for sheet in sheets]))
        order = [index for _, index in sorted(self._get_indices().items())]
        parts: list[np.ndarray] = []
        row_hashes: list[int] = []
        for sheet in sheets:
            values = self._read_values(sheet)
            parts.append(self._encode(values))
            keys = [self.columns[index].compute_keys(sheet, values[index]) for index in order]
            row_hashes += map(identify, np.stack(keys, 1))
        examples, identities = np.concatenate(parts), np.array(row_hashes, np.int64)
        return Source(examples, identities, storage.fingerprint(examples, identities))

    def _read_values(self, sheet: Sheet) -> list[np.ndarray]:
        decimal_marks = {
            sheet.named(column.name, "the model's inputs"): column.format.decimal_mark or "."
            for column in self.columns
            if column.format and not column.format.date_pattern
        }
        cells.check_decimal_marks(sheet, decimal_marks)
        return [column.read(sheet) for column in self.columns]

    def _encode(self, values: list[np.ndarray]) -> np.ndarray:
        pairs = zip(self.columns, values, strict=True)
        return np.stack([(x - column.offset).astype(np.float32) for column, x in pairs], 1)

    def prepare(self, inputs: Examples, steps: "Preprocessing") -> Any:
        mean = (np.array(steps.mean) - self._offsets).astype(np.float32)
        std = np.full(self.shape, steps.std, np.float32)
        is_missing = inputs != inputs
        scaled = jnp.where(is_missing, 0, (inputs - mean[None]) / std[None])
        indices = self._get_indices()
        number_indices = []
        indicators: list[jax.Array] = []
        for model_column in self.model_columns:
            index = indices[fold(model_column.name)]
            if model_column.categories is None:
                number_indices.append(index)
            if model_column.categories:
                codes = self.columns[index].parse(model_column.categories) - self._offsets[index]
                indicators.append(inputs[:, index : index + 1] == codes.astype(np.float32)[None])
            elif model_column.has_gaps:
                indicators.append(is_missing[:, index : index + 1])
        numbers = [scaled[:, np.array(number_indices)]] if number_indices else []
        return jnp.concatenate([part.astype(jnp.float32) for part in numbers + indicators], 1)

    def moments(self, sample: Examples) -> Moments:
        """The means are in the table's own units, as a config's `mean` is."""
        filled = (
            x[~np.isnan(x), None] if not np.isnan(x).all() else np.zeros((1, 1)) for x in sample.T
        )
        means, deviations = zip(*map(super().moments, filled), strict=True)
        return tuple((np.ravel(means) + self._offsets).tolist()), sum(deviations, ())

    def describe(self, sample: Examples) -> str:
        groups: dict[str, list[str]] = {"numbers": [], "dates": [], "categories": []}
        for column in self.columns:
            if column.categories is not None:
                groups["categories"].append(column.name)
            elif column.format and column.format.date_pattern:
                groups["dates"].append(column.name)
            else:
                groups["numbers"].append(column.name)
        groups["missing numbers"] = [column.name for column in self.columns if column.has_gaps]
        return "; ".join(
            f"{kind} in {abridge(names, 8)}" for kind, names in groups.items() if names
        )

    def check_augment(self, augment: AugmentConfig) -> None:
        super().check_augment(augment)
        if augment.mixup and any(column.categories is not None for column in self.columns):
            raise KdjaxError("categories cannot be blended; use augment.replace in place of mixup")

    def edit(self, examples: Examples, edits: np.ndarray, pool: Examples) -> Examples:
        seeds, masked, replaced = (edits[:, part, None] for part in range(3))
        places = seeds.astype(np.uint64) << 20 | np.arange(self.shape[0], dtype=np.uint64)
        chance, donor = uniform(2 * places), uniform(2 * places + 1)
        borrowed = np.take_along_axis(pool, (donor * len(pool)).astype(int), 0)
        return np.select(
            [chance < masked, chance < masked + replaced], [np.float32("nan"), borrowed], examples
        )

    def check_suits(self, data: Modality, sample: Examples, origin: str) -> None:
        super().check_suits(data, sample, origin)
        assert isinstance(data, Records)
        data_columns = {fold(column.name): column for column in data.columns}
        for column in self.model_columns:
            data_column = data_columns.get(fold(column.name))
            if data_column is None:
                names = abridge((other.name for other in data.columns), 10)
                raise KdjaxError(
                    f"{origin} reads the column {column.name}, but the data's inputs are {names}; "
                    "add the column to the table and to data.inputs"
                )
            words = (*(data_column.categories or ()), *data_column.rare_categories)
            words = tuple(word for word in words if not cells.is_missing(word))
            if column.categories is None and words:
                raise KdjaxError(
                    f"{origin} reads {column.name} as numbers, but the data has categories "
                    f"there, such as {quoted(words[0])}; correct the column"
                )

    def adapt_preprocessing(self, steps: "Preprocessing") -> "Preprocessing":
        trained = steps.inputs
        assert isinstance(trained, Records)
        if trained.columns == self.columns and trained.trained_columns is None:
            return steps
        indices, trained_indices = self._get_indices(), trained._get_indices()
        trained_mean, trained_std = (np.full(trained.shape, x) for x in (steps.mean, steps.std))
        columns, mean, std = list(self.columns), [0.0] * len(indices), [1.0] * len(indices)
        for model_column in trained.model_columns:
            name = fold(model_column.name)
            index, trained_index = indices[name], trained_indices[name]
            mean[index] = float(trained_mean[trained_index])
            std[index] = float(trained_std[trained_index])
            columns[index] = _add_categories(columns[index], model_column.categories or ())
        changes = {"columns": tuple(columns), "trained_columns": trained.model_columns}
        return steps.model_copy(
            update={"inputs": self.model_copy(update=changes), "mean": (*mean,), "std": (*std,)}
        )

    def restore(self, examples: np.ndarray) -> np.ndarray:
        """With categories and dates as strings, and None for one that is missing."""
        pairs = zip(self.columns, np.asarray(examples).T, strict=True)
        rows = np.stack([column.decode(encoded) for column, encoded in pairs], 1)
        return rows if rows.dtype == object or self._offsets.any() else rows.astype(np.float32)

    def _from_waves(self, waves: np.ndarray, steps: "Preprocessing") -> np.ndarray:
        numbers = np.array(steps.mean) - self._offsets + waves * steps.std
        return np.where([one.categories is None for one in self.columns], numbers, waves > 0)


def _find_table_mark(columns: Sequence[Sequence[str]]) -> cells.DecimalMark | None:
    """Returns the decimal mark of the numeric columns, if they agree on one."""
    marks = {cells.find_decimal_mark(column) for column in columns if cells.holds_numbers(column)}
    marks.discard(None)
    return marks.pop() if len(marks) == 1 else None


def _add_categories(column: Column, categories: tuple[str, ...]) -> Column:
    """Appends the `categories` that `column` lacks, so that a saved copy still reads them."""
    if column.categories is None:
        return column
    known = set(map(fold, column.categories))
    added = tuple(category for category in categories if fold(category) not in known)
    return column.model_copy(update={"categories": column.categories + added})


def _infer_version_2_column(name: str, column: Sequence[str]) -> Column:
    """Version 2 stored no formats, read dates as categories, and kept values of single rows."""
    if cells.holds_numbers(column):
        return Column(name=name, has_gaps=any(map(cells.is_missing, column)))
    categories = [category for category, _ in rank_categories(column)[:MAX_CATEGORIES]]
    return Column(name=name, categories=tuple(sorted(categories, key=fold)))
