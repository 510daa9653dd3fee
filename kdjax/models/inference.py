"""Runs a model in inference mode over the loader's batches."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kdjax import backends
from kdjax.backends.backend import PORTABLE
from kdjax.backends.mesh import Devices, fetch
from kdjax.backends.threads import MODELS_AT_ONCE, map_ahead
from kdjax.data.loader import Loader
from kdjax.data.modality import Examples
from kdjax.data.text.packing import Packed, in_blocks
from kdjax.models.layers import Context, Outputs
from kdjax.models.model import Model, cast
from kdjax.models.pure_module import Variables

Forward = Callable[[Examples], Outputs]
"""From inputs of shape (batches, batch size, ...) to outputs with the same leading axes."""
Reading = Callable[[Any, Examples, int], Any]
"""What is kept of a batch's logits, given those, the batch, and the number of devices."""


def forward(
    model: Model,
    variables: Variables,
    devices: Devices,
    features: tuple[str, ...] = (),
    precision: str = "float32",
    read: Reading | None = None,
) -> Forward:
    """`variables` must be on `devices` already. By default, `read` is `Task.condensed`."""
    run = _compiled(model, devices, features, precision, read)(variables)
    if not model.is_packed:
        return run
    steps = model.preprocessing
    if model.token_features.intersection(features):  # so they must lie as the student's do
        return lambda texts: run(devices.distribute(steps.encode(texts, devices.count), axis=1))

    def run_block(block: Packed) -> Outputs:
        placed = devices.distribute(jax.tree.map(lambda x: x[None], block), axis=1)
        return jax.tree.map(lambda x: x[0], fetch(run(placed)))

    def run_texts(texts: np.ndarray) -> Outputs:
        tokens = steps.tokenizer(texts.reshape(-1, texts.shape[-1]))
        size = backends.current().inference_tokens * devices.count
        found = in_blocks(run_block, tokens, size, devices.count)
        batched = jax.tree.map(lambda x: x.reshape(*texts.shape[:2], *x.shape[1:]), found)
        return devices.distribute(batched, axis=1)

    return run_texts


def batch_size(model: Model, devices: Devices) -> int:
    """Texts are cut into blocks later, and many fill those better."""
    if model.family.predicts_tokens:
        tokens = model.preprocessing.inputs.shape[1]
        return devices.count * max(backends.current().inference_tokens // tokens, 1)
    return devices.count * 2048 if model.is_packed else model.cost.batch_size(devices.count)


@functools.lru_cache(maxsize=64)
def _compiled(
    model: Model, devices: Devices, names: tuple[str, ...], precision: str, read: Reading | None
) -> Callable[[Variables], Forward]:
    def of_rows(variables: Variables, rows: Examples) -> Outputs:
        # `freeze` finds its kernels in the trace, but for a language model's attention.
        backend = backends.current() if model.family.predicts_tokens else PORTABLE
        context = Context(backend=backend, devices=devices)
        (logits, features), _ = model.apply(variables, rows, None, precision, context)
        kept = (read or model.task.condensed)(logits, rows, devices.count)
        return Outputs(kept, cast({name: features[name] for name in names}, jnp.float32))

    def infer(variables: Variables, inputs: Examples) -> Outputs:
        batches = len(jax.tree.leaves(inputs)[0])
        if model.is_packed and batches > 1:  # each numbers its own texts
            return jax.vmap(functools.partial(of_rows, variables))(inputs)
        # With the split axis first, joining the batches moves nothing between devices.
        rows = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:]), inputs)
        return jax.tree.map(
            lambda x: x.reshape(-1, batches, *x.shape[1:]).swapaxes(0, 1),
            of_rows(variables, rows),
        )

    return backends.current().freeze(infer, model.cost.convolves, out_shardings=devices.split(1))


def outputs_in_order(
    run: Forward, loader: Loader, batch_size: int, view: int = 0
) -> Iterator[tuple[slice, Outputs]]:
    """The outputs for every example of a split, on the host, a batch at a time."""

    def unpadded(rows: slice, outputs: Outputs) -> tuple[slice, Outputs]:
        return rows, jax.tree.map(lambda x: x[0, : rows.stop - rows.start], fetch(outputs))

    batches = loader.in_order(batch_size, view)
    if loader.devices.takes_threads:
        yield from map_ahead(lambda one: unpadded(one[0], run(one[1])), batches, MODELS_AT_ONCE)
        return
    running = []  # one batch ahead, so that the devices never wait for the host
    for rows, inputs in batches:
        running.append((rows, run(inputs)))
        if len(running) > 1:
            yield unpadded(*running.pop(0))
    yield unpadded(*running.pop())


def predict_logits(model: Model, variables: Variables, loader: Loader) -> np.ndarray:
    run = forward(model, loader.devices.place(variables), loader.devices)
    batches = outputs_in_order(run, loader, batch_size(model, loader.devices))
    return np.concatenate([outputs.logits for _, outputs in batches])
