"""A student that starts as part of a larger model."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from kdjax.backends.mesh import Devices, fetch
from kdjax.config.schema import CutConfig
from kdjax.data.dataset import Dataset
from kdjax.data.modality import Examples
from kdjax.losses.rows import masked
from kdjax.models.model import build_model
from kdjax.models.predictor import Predictor
from kdjax.models.pure_module import Variables

SAMPLE, AT_ONCE = 512, 16  # examples on which heads and units are ranked


def cut_from(
    whole: Callable[[int], Predictor], wanted: CutConfig, data: Dataset
) -> Callable[[int], Predictor]:
    """`whole` gives the larger model for any seed, and the result likewise the smaller."""
    activity = functools.cache(lambda: _activity(whole(0), data))

    def start(seed: int) -> Predictor:
        model, (params, buffers) = (given := whole(seed)).model, given.variables
        params, options = model.family.cut(params, model.options, wanted, lambda x: activity()[x])
        smaller = build_model(model.name, options, model.preprocessing, model.task)
        return Predictor(
            smaller.ending_in(model.ending), Variables(params, buffers), given.trained_on
        )

    return start


def _activity(predictor: Predictor, data: Dataset) -> dict[str, np.ndarray]:
    """The sum of squares in each channel of each feature, over examples or their real tokens."""
    model, modality = predictor.model, data.modality
    count, at_once = (SAMPLE // AT_ONCE, 1) if modality.is_sequence else (SAMPLE, AT_ONCE)
    examples = data.train.sample(count)

    def of_batch(variables: Variables, batch: Examples) -> dict[str, jax.Array]:
        found = {}
        for name, x in model.portable(variables, batch).features.items():
            real = modality.real_tokens(batch) if name in model.token_features else None
            found[name] = jnp.square(masked(x, real)).reshape(-1, x.shape[-1]).sum(0)
        return found

    batches = np.resize(examples, (-(-len(examples) // at_once), at_once, *examples.shape[1:]))
    run = jax.jit(lambda variables, x: jax.lax.map(functools.partial(of_batch, variables), x))
    variables = Devices.first().for_model("auto", 4 * model.parameters).place(predictor.variables)
    found = fetch(run(variables, model.preprocessing.encode(batches)))
    return {name: sums.sum(0) for name, sums in found.items()}
