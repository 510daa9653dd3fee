"""A language model as a teacher, whose logits are never held whole."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kdjax import cache, storage
from kdjax.backends.mesh import Devices, fetch
from kdjax.behaviour import environment
from kdjax.data.loader import Loader
from kdjax.errors import KdjaxError
from kdjax.losses.linear import HiddenLogits, map_logits
from kdjax.losses.top_k import TopLogits, top_logits
from kdjax.models import inference
from kdjax.models.layers import Outputs
from kdjax.models.model import Model
from kdjax.models.predictor import Predictor
from kdjax.models.pure_module import Variables
from kdjax.tasks import Task
from kdjax.teachers.live import FlaxTeacher
from kdjax.teachers.targets import (
    Layout,
    LiveTargets,
    Pause,
    StoredTargets,
    TargetSource,
    cached_table,
)


class LanguageTeacher(FlaxTeacher):
    """It gives its last hidden states at every step or, with `top_k`, stores its top logits."""

    def __init__(self, predictor: Predictor, precision: str, top_k: int | None) -> None:
        super().__init__(predictor, precision)
        if top_k and top_k >= self.outputs:
            raise KdjaxError(f"there are only {self.outputs:,} tokens; set teacher.top_k to null")
        self.outputs, self._top_k = 1, top_k

    def targets(
        self, loader: Loader, features: tuple[str, ...], views: int, uses: int
    ) -> TargetSource:
        devices, size, k = loader.devices, self.batch_size(loader.devices), self._top_k
        if not k:
            run, head = _states(
                self.predictor.model, self._on(devices), devices, features, self.precision
            )
            return LiveTargets(run, size, head)

        def run_packed() -> inference.Forward:
            given = self.predictor.model, self._on(devices), devices
            return inference.forward(*given, (), self.precision, _Top(k))

        layout = Layout(loader.modality.shape[1] * (2 * k + 1), {})
        if 4 * layout.width * len(loader.split) > cache.limit():
            packed = run_packed()
            return LiveTargets(lambda rows: _unpack(k, packed(rows).logits), size)

        def table(view: int, pause: Pause) -> np.ndarray:
            key = storage.fingerprint(self.fingerprint, environment(), "top", k)
            return cached_table(key, run_packed, size, loader, view, layout, pause)

        return StoredTargets(table, layout, devices, functools.partial(_unpack, k))

    def forward(self, devices: Devices, features: tuple[str, ...]) -> inference.Forward:
        return inference.forward(
            self.predictor.model, self._on(devices), devices, (), self.precision
        )

    def likeness(self, model: Model, variables: Variables, loader: Loader) -> dict[str, float]:
        devices = loader.devices
        sides = [
            _states(model, devices.place(variables), devices, (), "float32"),
            _states(self.predictor.model, self._on(devices), devices, (), self.precision),
        ]
        sums = dict.fromkeys(model.task.beside_teacher, 0.0)
        for rows, inputs in loader.in_order(self.batch_size(devices)):
            logits = [run(inputs).logits._replace(head=head) for run, head in sides]
            for key, values in fetch(_compare(model.task, devices.count, logits, inputs)).items():
                sums[key] += float(values[: rows.stop - rows.start].sum(dtype=np.float64))
        return {key: total / int(loader.split.labels.sum()) for key, total in sums.items()}

    def _on(self, devices: Devices) -> Variables:
        return devices.place(self.predictor.variables, self.precision)


def _states(
    model: Model, variables: Variables, devices: Devices, features: tuple[str, ...], precision: str
) -> tuple[inference.Forward, jax.Array]:
    """What gives `HiddenLogits` with no head, and that head."""
    run = inference.forward(model, variables, devices, features, precision, _without_head)
    return run, model.family.head_of(variables.params)


def _without_head(logits: HiddenLogits, *_: Any) -> HiddenLogits:
    return logits._replace(head=None)


@dataclasses.dataclass(frozen=True)
class _Top:
    """Reads each example as one row of floats, which hold any token's id exactly."""

    k: int

    def __call__(self, logits: HiddenLogits, inputs: Any, devices: int) -> jax.Array:
        values, ids = map_logits(functools.partial(top_logits, k=self.k), [logits], devices=devices)
        return jnp.concatenate([values, ids.astype(jnp.float32)], -1).reshape(len(ids), -1)


def _unpack(k: int, rows: Any) -> Outputs:
    tokens = rows.reshape(*rows.shape[:-1], -1, 2 * k + 1)
    return Outputs(TopLogits(tokens[..., : k + 1], tokens[..., k + 1 :].astype(np.int32)), {})


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compare(task: Task, devices: int, sides: list[HiddenLogits], inputs: jax.Array) -> Any:
    ours, theirs = (side._replace(states=side.states[0]) for side in sides)
    return task.likeness(ours, theirs, inputs[0], devices)
