"""What the rest of the package needs to know of a kind of input."""

import math
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import pydantic

from kdjax.config.training import AugmentConfig
from kdjax.errors import KdjaxError

if TYPE_CHECKING:
    from kdjax.data.preprocessing import Preprocessing
    from kdjax.data.tables.sheets import Sheet

Examples = Any
"""An array with a row for each example, or a dict of such arrays, as for ids and their mask."""
Range = tuple[float, float]
Moments = tuple[tuple[float, ...], tuple[float, ...]]


class Modality(pydantic.BaseModel, frozen=True, allow_inf_nan=False):
    """One example as all models are given it, and how others are brought to that form.

    This base has the ways of dense numbers. It is stored with a model, as `preprocessing.inputs`.
    """

    shape: tuple[pydantic.PositiveInt, ...]
    kind: str

    dtype: ClassVar[type] = np.float32
    scale: ClassVar[int] = 1
    """What a model's mean and std are multiplied by to apply to the examples."""
    is_normalised: ClassVar[bool] = True
    """Whether a model needs a mean and std."""
    is_indices: ClassVar[bool] = False
    """Whether a model looks the values up, and so may lack some."""
    is_tabular: ClassVar[bool] = False
    """Whether `read` takes it from a table, and `edit` can mask or replace its words or cells."""
    is_tokenised: ClassVar[bool] = False
    """Whether examples stay on the host until a model's tokenizer has packed them."""
    edits_keep_labels: ClassVar[bool] = True
    """Whether a label still suits an example once `edit` has changed it."""
    is_sequence: ClassVar[bool] = False
    """Whether an example is a row of tokens, for each of which a model has outputs."""

    @property
    def is_image(self) -> bool:
        return len(self.shape) == 3

    @property
    def model_shape(self) -> tuple[int, ...]:
        """Of one example once it is prepared, for a model that does not resize it."""
        return self.shape

    @property
    def offsets(self) -> np.ndarray | None:
        """The float64 values that `conform` subtracts along the last axis, if it subtracts any."""
        return None

    def read(self, sheet: "Sheet") -> Examples:
        """The examples in a table's rows."""
        raise KdjaxError(f"this model was not trained on a table like {sheet.origin}")

    def conform(self, inputs: Any, name: str, outliers: float = 0) -> Examples:
        """A user's batch in this form. What a row becomes depends on no other row.

        Args:
            inputs: examples along the first axis.
            name: what errors call the batch.
            outliers: the share of rows that may be on another scale than the training data.
        """
        check_numeric(inputs := np.asarray(inputs), name)
        return self._convert(self._reshape(inputs, name), name, outliers)

    def _convert(self, inputs: np.ndarray, name: str, outliers: float) -> Examples:
        """Their values, once they have the right shape."""
        return inputs

    def edit(self, examples: Examples, edits: np.ndarray, pool: Examples) -> Examples:
        """Masks some parts of each example, and replaces some with those of others.

        Args:
            examples: a batch, on the host.
            edits: for each, a seed and the shares to mask and to replace.
            pool: the examples that replacements come from.
        """
        raise NotImplementedError

    def real_tokens(self, inputs: Examples) -> Any:
        """For a batch of texts as a model takes it, which places count."""
        raise NotImplementedError

    def blank(self, count: int) -> Examples:
        """The shapes and types of a batch."""
        return jax.ShapeDtypeStruct((count, *self.shape), self.dtype)

    def probe(self, steps: "Preprocessing") -> Examples:
        """Three made-up examples of the data's scale, the same on any machine."""
        waves = np.sin(np.arange(3 * math.prod(self.shape)) ** 2 % 1009).reshape(3, *self.shape)
        return self._from_waves(waves, steps).astype(self.dtype)

    def _from_waves(self, waves: np.ndarray, steps: "Preprocessing") -> np.ndarray:
        return waves + 1

    def prepare(self, inputs: Examples, steps: "Preprocessing") -> Any:
        """One model's own view of a batch: resized, grey repeated as colour, and standardised."""
        x = inputs.astype(jnp.float32)
        if steps.shape[:-1] != x.shape[1:-1]:
            x = jax.image.resize(
                x, (x.shape[0], *steps.shape[:-1], x.shape[-1]), steps.interpolation
            )
        x = jnp.broadcast_to(x, (x.shape[0], *steps.shape))
        mean, std = (np.array(v, ndmin=x.ndim) * self.scale for v in (steps.mean, steps.std))
        return (x - np.float32(mean)) * np.float32(1 / std)

    def moments(self, sample: Examples) -> Moments:
        """The mean and standard deviation along the last axis."""
        # Block by block, so that large images need no float64 copy of the whole sample.
        blocks = np.array_split(sample.reshape(-1, sample.shape[-1]), 16)
        rows = sample.size // sample.shape[-1]
        mean = sum(block.sum(0, dtype=np.float64) for block in blocks) / rows
        std = np.sqrt(sum(np.square(block - mean).sum(0) for block in blocks) / rows)
        std = np.where(std > 1e-7 * np.abs(mean), std, self.scale)
        mean, std = (np.array([mean, std]) / self.scale).astype(np.float32)
        return tuple(mean.tolist()), tuple(std.tolist())

    def describe(self, sample: Examples) -> str:
        return f"{self._heading}, from about {sample.min():.4g} to {sample.max():.4g}"

    @property
    def _heading(self) -> str:
        return f"{'×'.join(map(str, self.shape))} {self.kind}"

    def check_augment(self, augment: AugmentConfig) -> None:
        if augment.edits and not self.is_tabular:
            raise KdjaxError(
                f"mask and replace are for texts and tables, not {self.kind}; remove them"
            )
        if (augment.moves or augment.cutmix) and not self.is_image:
            raise KdjaxError(
                f"shift, crop, flip and cutmix are for images, not {self.kind} of shape "
                f"{self.shape}; remove them, or set data.shape if these are flattened images"
            )

    def check_suits(self, data: "Modality", sample: Examples, origin: str) -> None:
        """Refuses other data for a model that was trained on this, as its mean and std were."""
        if data.kind != self.kind:
            raise KdjaxError(
                f"{origin} was trained on {self.kind}, and the data was read as {data.kind}; "
                "give it data like its own, or set data.kind"
            )

    def adapt_preprocessing(self, steps: "Preprocessing") -> "Preprocessing":
        """Returns a trained model's `steps` for examples in this encoding, after `check_suits`."""
        return steps

    def riskiest(self, examples: Examples) -> Examples:
        """Of examples that are indices, the one that is likeliest to lie outside a model's."""
        return examples[:1]

    def restore(self, examples: np.ndarray) -> np.ndarray:
        """The values of conformed examples, on the scale that the training arrays had."""
        return np.asarray(examples, np.float32)

    def __repr_name__(self) -> str:
        return "InputSpec"  # stored runs hold a PyTorch teacher's fingerprint of this very text

    def _reshape(self, inputs: np.ndarray, name: str) -> np.ndarray:
        given, wanted = inputs.shape[1:], self.shape
        if self.is_image and given != wanted and given == (wanted[2], *wanted[:2]):
            return np.moveaxis(inputs, 1, -1)
        given_axes, wanted_axes = ([n for n in shape if n != 1] for shape in (given, wanted))
        flat = len(given_axes) == 1 or len(wanted_axes) == 1
        if given_axes != wanted_axes and not (flat and math.prod(given) == math.prod(wanted)):
            raise KdjaxError(
                f"{name} has shape {inputs.shape}, but should be a batch of {wanted} examples"
            )
        if given_axes != wanted_axes and len(wanted_axes) == 3:
            return _unflatten_colour(inputs, wanted, name)
        if given_axes != wanted_axes and len(given_axes) == 3:
            raise KdjaxError(
                f"{name} has shape {inputs.shape}; flatten it as the training data was"
            )
        return inputs.reshape(len(inputs), *wanted)


def check_numeric(inputs: np.ndarray, name: str) -> None:
    if inputs.dtype.kind not in "fiub" or inputs.ndim == 0:
        raise KdjaxError(
            f"{name} should be an array of numbers, but is {inputs.dtype}{inputs.shape}"
        )
    if inputs.dtype.kind == "f" and not (finite := np.isfinite(inputs)).all():
        row = np.unravel_index(np.argmin(finite), inputs.shape)[0]
        raise KdjaxError(f"{name} has NaN or infinity in row {row}; fill it in or remove the row")


def peaks_of(inputs: np.ndarray) -> np.ndarray:
    """The largest magnitude in each example."""
    axes = tuple(range(1, inputs.ndim))
    return np.maximum(inputs.max(axes).astype(float), -inputs.min(axes).astype(float))


def _unflatten_colour(rows: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """Flat rows come plane by plane or pixel by pixel; only the right reading is smooth."""
    planar = np.moveaxis(rows.reshape(-1, shape[-1], *shape[:-1]), 1, -1)
    readings = [planar, rows.reshape(-1, *shape)]
    roughness = [
        np.abs(np.diff(images[:100].astype(np.float32), axis=1)).sum() for images in readings
    ]
    if len(rows) and min(roughness) > 0.8 * max(roughness):
        raise KdjaxError(f"cannot tell how {name} was flattened; reshape it to (N, *{shape})")
    return readings[int(np.argmin(roughness))]
