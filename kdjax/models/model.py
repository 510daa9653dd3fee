"""A network together with its preprocessing: a pure function from raw inputs to logits."""

import dataclasses
import functools
import json
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import pydantic
from jax.typing import DTypeLike

from kdjax import plugins
from kdjax.backends.backend import PORTABLE
from kdjax.config.loading import describe
from kdjax.data.modality import Examples
from kdjax.data.preprocessing import Preprocessing
from kdjax.errors import KdjaxError, first_line
from kdjax.losses.linear import HiddenLogits
from kdjax.models.catalogue import build_module, find_family
from kdjax.models.cost import Cost
from kdjax.models.families.family import Family
from kdjax.models.layers import Context, Outputs
from kdjax.models.pure_module import Arrays, PureModule, Variables
from kdjax.tasks import Task
from kdjax.tasks.endings import Ending, unpack

MAX_RESIZED_SIDE = 2**14  # resizing allocates a matrix of (old side, new side)


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Make one with `build_model`. Each object is compiled for once."""

    name: str
    options: dict[str, Any]
    preprocessing: Preprocessing
    task: Task
    module: PureModule
    ending: Ending

    def apply(
        self,
        variables: Variables,
        inputs: Examples,
        key: jax.Array | None = None,
        precision: DTypeLike = jnp.float32,
        context: Context | None = None,
    ) -> tuple[Outputs, Arrays]:
        """Logits and features, and the new buffers. With a key it trains; without, it infers."""
        (scores, features), buffers = self.scores(variables, inputs, key, precision, context)
        return Outputs(self.task.outputs_from(scores, self.ending), features), buffers

    def scores(
        self,
        variables: Variables,
        inputs: Examples,
        key: jax.Array | None = None,
        precision: DTypeLike = jnp.float32,
        context: Context | None = None,
    ) -> tuple[Outputs, Arrays]:
        """As `apply`, with whatever the network ends in."""
        params, x = cast((variables.params, self.preprocessing(inputs)), precision)
        outputs, buffers = self.module(
            Variables(params, variables.buffers), x, key, context or Context()
        )
        scores, features = unpack(outputs)
        is_deferred = isinstance(scores, HiddenLogits)
        return Outputs(scores if is_deferred else scores.astype(jnp.float32), features), buffers

    def portable(
        self, variables: Variables, inputs: Examples, precision: DTypeLike = jnp.float32
    ) -> Outputs:
        """Inference in XLA's own operations, for a trace that is to be read or transformed."""
        context = Context(backend=PORTABLE)
        logits, features = self.apply(variables, inputs, None, precision, context)[0]
        return Outputs(logits.dense() if isinstance(logits, HiddenLogits) else logits, features)

    def ending_in(self, ending: Ending) -> "Model":
        return self if ending == self.ending else dataclasses.replace(self, ending=ending)

    @property
    def family(self) -> Family:
        return find_family(self.name)

    @property
    def is_packed(self) -> bool:
        """Whether its batches are packed tokens, whose shape changes from one to the next."""
        return self.preprocessing.inputs.is_tokenised

    @property
    def token_features(self) -> set[str]:
        """Those that lie as a batch was packed, and not in a row for each example."""
        by_token = self.is_packed or self.family.predicts_tokens
        return {name for name, shape in self.output_shapes[1].items() if by_token and shape[1:]}

    @property
    def is_own_code(self) -> bool:
        return plugins.is_import_path(self.name)

    @property
    def parameters(self) -> int:
        return sum(math.prod(array.shape) for array in self.module.shapes.params.values())

    @functools.cached_property
    def _trace(self) -> tuple[Any, Outputs]:
        trace = jax.make_jaxpr(self.portable, return_shape=True)
        return trace(self.module.shapes, self.preprocessing.inputs.blank(1))

    @functools.cached_property
    def cost(self) -> Cost:
        return Cost.of(self._trace[0])

    @property
    def output_shapes(self) -> tuple[tuple[int, ...], dict[str, tuple[int, ...]]]:
        """Of one example's logits and features."""
        logits, features = self._trace[1]
        return logits.shape[1:], {name: feature.shape[1:] for name, feature in features.items()}


def cast(tree: Any, dtype: DTypeLike) -> Any:
    """`tree` with its floating-point arrays in `dtype`."""
    return jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree
    )


def build_model(
    name: str, options: Mapping[str, Any], preprocessing: Preprocessing, task: Task, own: Any = None
) -> Model:
    """Makes a model, and tries it on shapes alone.

    Args:
        name: a built-in model's, or `package.module:factory`.
        options: keyword arguments of the model.
        preprocessing: its view of the data's examples.
        task: what its outputs stand for.
        own: the module, class or factory itself, so that `name` need not be imported.

    Returns:
        The model, without weights.
    """
    # A user's code can change under one name, as in a notebook, so only built-in models are shared.
    build = _build.__wrapped__ if plugins.is_import_path(name) else _build
    try:
        return build(name, json.dumps(options, sort_keys=True), preprocessing, task, own)
    except KdjaxError:
        raise
    except pydantic.ValidationError as error:
        raise KdjaxError(f"the option of {name}: {describe(error)}") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise KdjaxError(f"cannot use the model {name}: {first_line(error)}") from error


@functools.lru_cache(maxsize=64)
def _build(name: str, options: str, preprocessing: Preprocessing, task: Task, own: Any) -> Model:
    if preprocessing.inputs.is_tokenised != bool(find_family(name).token_table):
        raise ValueError(
            "texts go with the built-in text encoders alone; give `weights` for this data"
        )
    if (is_language := preprocessing.inputs.is_sequence) != find_family(name).predicts_tokens:
        raise ValueError("task: language_model and the built-in decoders go only with each other")
    is_resized = preprocessing.shape[:2] != preprocessing.inputs.shape[:2]
    longest_side = max(*preprocessing.shape, *preprocessing.inputs.shape)
    if preprocessing.inputs.is_image and is_resized and longest_side > MAX_RESIZED_SIDE:
        raise ValueError(
            f"resizing images from {preprocessing.inputs.shape} to {preprocessing.shape} exceeds "
            f"the limit of {MAX_RESIZED_SIDE:,} pixels a side"
        )
    example = jax.eval_shape(preprocessing.__call__, preprocessing.inputs.blank(1))
    module = build_module(name, json.loads(options), example, count := len(task.names), own)
    model = Model(name, json.loads(options), preprocessing, task, module, task.own_ending)
    if (shape := model.output_shapes[0][is_language:]) != (count,):
        raise ValueError(f"it gives outputs of shape {shape}, but there are {count} {task.noun}")
    return model
