"""A trained model."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify

from kdjax import backends, storage
from kdjax.backends.threads import MODELS_AT_ONCE, map_ahead
from kdjax.behaviour import Behaviour
from kdjax.data.dataset import Split
from kdjax.data.modality import Examples
from kdjax.data.text.packing import in_blocks, row_length
from kdjax.data.text.sequences import unpacked
from kdjax.errors import KdjaxError
from kdjax.models.model import Model
from kdjax.models.pure_module import Variables


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """A callable from a batch of raw inputs, as in the data set, to logits or predicted values."""

    model: Model
    variables: Variables
    trained_on: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    """The `Split.marks` of the labelled examples that it was trained on, where they are known."""

    @property
    def class_names(self) -> list[str]:
        """What each output stands for."""
        return list(self.model.task.names)

    def __call__(self, inputs: Any) -> jax.Array:
        """Outputs of shape (batch, outputs), for any number of examples, under `jit` too."""
        if isinstance(inputs, jax.core.Tracer):
            return self._traced(inputs)
        if self.model.family.predicts_tokens and np.asarray(inputs).dtype.kind in "UO":
            return jnp.stack([self._after(text) for text in np.ravel(inputs).tolist()])
        return self.logits(self.model.preprocessing.inputs.conform(inputs, "the input"))

    def _after(self, text: str) -> jax.Array:
        """A language model's logits for the token that follows a text."""
        tokenizer = self.model.preprocessing.tokenizer
        ids = tokenizer.framed(tokenizer.encode([text])[0].ids)[-tokenizer.limit :]
        ids = ids or [tokenizer.ids["eos_token_id"]]
        length = min(row_length(len(ids)), tokenizer.limit)
        return self(np.resize(ids, (1, length)))[0, len(ids) - 1]

    def logits(self, batch: Examples) -> jax.Array:
        """For examples that are in the training data's form already."""
        count = len(jax.tree.leaves(batch)[0])
        if count and self.model.is_packed:
            tokens = backends.current().inference_tokens
            tokenizer = self.model.preprocessing.tokenizer
            return jax.device_put(in_blocks(self._forward, tokenizer(batch), tokens, 1, _each)[1])
        # Sizes are rounded up to a power of two, so that few of them are ever compiled.
        size = min(self.model.cost.batch_size(1), 1 << max(count - 1, 0).bit_length())
        forward = self._forward

        def part(start: int) -> np.ndarray:
            rows = jax.tree.map(lambda x: x.take(range(start, start + size), 0, mode="clip"), batch)
            failure, logits = forward(rows)
            if failure and failure.get():
                raise KdjaxError(
                    f"{self.model.name} has no embedding for token ids up to {rows.max():,}; "
                    "use the tokenizer that it was made for"
                )
            return np.asarray(logits)

        parts = _each(part, range(0, count, size))
        logits = np.concatenate([*parts] or [np.zeros((0, len(self.class_names)), np.float32)])
        return jax.device_put(logits[:count])

    def check_vocabulary(self, split: Split) -> None:
        """Only `logits` checks token ids, so give it the example that has the largest."""
        if (modality := self.model.preprocessing.inputs).is_indices:
            self.logits(modality.riskiest(split.read(np.arange(len(split)))))

    def _traced(self, inputs: jax.Array) -> jax.Array:
        if (spec := self.model.preprocessing.inputs).is_sequence:
            return self.model.portable(self.variables, unpacked(inputs)).logits
        shapes = (spec.shape, spec.shape[:-1]) if spec.shape[-1] == 1 else (spec.shape,)
        if inputs.shape[1:] not in shapes or inputs.dtype != spec.dtype:
            raise TypeError(
                f"traced values cannot be inspected, so pass {np.dtype(spec.dtype)} examples of "
                f"shape {spec.shape}, not {inputs.dtype} of {inputs.shape[1:]}"
            )
        if spec.offsets is not None:
            inputs = inputs - spec.offsets.astype(np.float32)[None]
        return self.model.portable(self.variables, inputs.reshape(-1, *spec.shape)).logits

    @functools.cached_property
    def _forward(self) -> Callable[[Examples], Any]:
        return _compiled(self.model)(self.variables)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of its weights and description, in a form that run folders rely on across releases."""
        arrays = sorted((self.variables.params | self.variables.buffers).items())
        model = self.model
        steps = model.preprocessing.model_dump()
        steps["inputs"] = model.preprocessing.inputs.model_dump(
            include={"shape", "kind", "columns"}
        )
        if tokenizer := model.preprocessing.tokenizer:
            steps["tokenizer"] = tokenizer.fingerprint
        description = model.name.removeprefix("cifar_"), model.options, steps
        return storage.fingerprint(description, *(np.asarray(array) for _, array in arrays))

    @functools.cached_property
    def code(self) -> list[Behaviour]:
        """What it computes, unless it is built in and its name says so."""
        if not (model := self.model).is_own_code:
            return []
        given = self.variables, model.preprocessing.probe()
        return [Behaviour.of(model.apply, *given, part=lambda outputs: outputs[0][0])]


def _each[T, U](function: Callable[[T], U], items: Sequence[T]) -> Iterator[U]:
    """On threads only where they gain, as they do not see the caller's matmul precision."""
    if len(items) > 1 and backends.current().takes_threads:
        return map_ahead(function, items, MODELS_AT_ONCE)
    return map(function, items)


@functools.lru_cache(maxsize=64)
def _compiled(model: Model) -> Callable[[Variables], Callable[[Examples], Any]]:
    """It gives any failure of an index, which JAX would clamp or fill with NaN, and the logits."""

    def logits(variables: Variables, inputs: jax.Array) -> jax.Array:
        return model.portable(variables, inputs).logits

    def checked(variables: Variables, inputs: jax.Array) -> tuple[Any, jax.Array]:
        if not model.preprocessing.inputs.is_indices:
            return None, logits(variables, inputs)
        return checkify.checkify(logits, checkify.index_checks)(variables, inputs)

    return backends.current().freeze(checked, model.cost.convolves)
