"""Trained objects as teachers: Flax modules, and estimators in the manner of scikit-learn."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from kdjax import backends, storage
from kdjax.backends.backend import PORTABLE
from kdjax.backends.mesh import Devices
from kdjax.behaviour import Behaviour
from kdjax.config.schema import TeacherConfig
from kdjax.data.dataset import Dataset
from kdjax.data.loader import Loader
from kdjax.errors import KdjaxError, first_line
from kdjax.models.cost import Cost
from kdjax.models.layers import Context, Outputs
from kdjax.models.pure_module import Variables, from_instance
from kdjax.tasks.endings import Ending, unpack
from kdjax.teachers.host import HostTeacher
from kdjax.teachers.object_fingerprint import fingerprint_object
from kdjax.teachers.prediction_cache import PredictionCache
from kdjax.teachers.targets import Pause, StoredTargets

PROBE_SIZE = 512


class FlaxObject(HostTeacher):
    """An NNX module, or a Linen module that is bound to its variables."""

    def __init__(self, section: TeacherConfig, data: Dataset, module: Any) -> None:
        super().__init__(section, data)
        examples = data.train.sample(2)
        inputs = self._convert_inputs(examples)
        try:
            pure = from_instance(module, jax.ShapeDtypeStruct(inputs.shape, inputs.dtype))
        except Exception as error:  # a user's code can raise anything
            raise KdjaxError(f"cannot use {self.name}: {first_line(error)}") from error

        def infer(variables: Variables, inputs: jax.Array) -> Outputs:
            outputs, _ = pure.apply(variables, inputs, None, Context(backend=PORTABLE))
            return Outputs(*unpack(outputs))

        variables = pure.init(0)
        self._infer: Callable[[Any], Outputs] = functools.partial(jax.jit(infer), variables)
        self._learn_outputs(self._scores(examples, None), data)  # and that it takes these inputs
        cost = Cost.of(jax.make_jaxpr(infer)(variables, inputs[:1]))
        self._infer = backends.current().freeze(infer, cost.convolves)(variables)
        self.flops = cost.flops
        arrays = [np.asarray(array) for array in jax.tree.leaves(variables)]
        self.parameters = sum(array.size for array in variables.params.values())
        self.fingerprint = storage.fingerprint(self.preprocessing, *arrays, *self._order)
        self.code = [Behaviour.of(infer, variables, inputs)]

    def _call(self, inputs: np.ndarray, features: tuple[str, ...] | None) -> Outputs:
        scores, found = self._infer(inputs)
        kept = {name: found[name] for name in (found if features is None else features)}
        return jax.tree.map(lambda x: np.asarray(x, np.float32), Outputs(scores, kept))


class Estimator(HostTeacher):
    """Anything with `predict_proba`, or for numbers, with `predict`.

    It is called once for each distinct input, so `answer` does not call it to be timed.
    """

    takes_float64 = True

    def __init__(
        self, section: TeacherConfig, data: Dataset, estimator: Any, frame: Callable[[Any], Any]
    ) -> None:
        """`frame` puts an array in the container that the user's own inputs came in."""
        predict, names = data.task.estimate(estimator)
        super().__init__(section.model_copy(update={"classes": section.classes or names}), data)

        def predict_batch(inputs: np.ndarray) -> np.ndarray:
            return np.asarray(predict(frame(inputs)), np.float32)

        examples = data.train.sample(PROBE_SIZE)
        example = self._convert_inputs(examples[:1])
        container = frame(example)
        column_names = list(getattr(container, "columns", ()))
        input_format = type(container), column_names, example.dtype, example.shape

        def compute_key() -> str | None:
            state = fingerprint_object(estimator)
            return state and storage.fingerprint(state, type(data.task).__name__, input_format)

        self._cache = PredictionCache(predict_batch, compute_key)
        # A run of version 2 stored a fingerprint of outputs that were computed in one batch.
        self._predict = predict_batch if data.run_version < 3 else self._cache
        probe = self._scores(examples)
        self._predict = self._cache
        self._learn_outputs(probe, data)
        self._cache.save()
        # A run knows it by its outputs, as an equal refit pickles differently. The cache is strict.
        self.fingerprint = storage.fingerprint(
            self.preprocessing, probe.logits.round(5), self._order
        )
        self.state = self._cache.header.shard_prefix

    def _call(self, inputs: np.ndarray, features: tuple[str, ...] | None) -> Outputs:
        return Outputs(self._predict(inputs), {})

    def _find_ending(self, probe: Outputs, data: Dataset) -> Ending:
        return data.task.ending_of(probe.logits)

    def prepare(self, loader: Loader, pause: Pause) -> dict[str, float]:
        latency_ms = self._cache.header.latency_ms
        return {"latency_ms": latency_ms} if latency_ms else {}

    def stored(self, loader: Loader, features: tuple[str, ...]) -> StoredTargets:
        targets = super().stored(loader, features)

        def compute_table(view: int, pause: Pause) -> np.ndarray:
            try:
                return targets.table(view, pause)
            finally:  # an interrupted run keeps its outputs too
                with self._lock:
                    self._cache.save()

        return StoredTargets(compute_table, targets.layout, loader.devices)

    def answer(self, example: np.ndarray) -> None:
        return None

    def batch_size(self, devices: Devices) -> int:
        return 2048 * jax.process_count()
