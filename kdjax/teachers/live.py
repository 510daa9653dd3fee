"""Teachers that are Flax models, alone or together."""

from collections.abc import Sequence

import jax
import numpy as np

from kdjax import storage
from kdjax.backends.mesh import Devices
from kdjax.models import inference
from kdjax.models.inference import Forward
from kdjax.models.layers import Outputs
from kdjax.models.predictor import Predictor
from kdjax.teachers.teacher import ModelTeacher


class FlaxTeacher(ModelTeacher):
    predictor: Predictor

    def __init__(self, predictor: Predictor, precision: str, order: tuple[int, ...] = ()) -> None:
        """`order` is from `Task.order_of`."""
        self.predictor, self.precision, model = predictor, precision, predictor.model
        self.on_devices = model
        self._order = order
        self.fingerprint = storage.fingerprint(predictor.fingerprint, precision, *self._order)
        self.name, self.code, self.trained_on = model.name, predictor.code, predictor.trained_on
        self.parameters, self.flops = model.parameters, model.cost.flops
        self.outputs, self.feature_shapes = len(model.task.names), model.output_shapes[1]
        self.token_features, self.tokenizer = model.token_features, model.preprocessing.tokenizer

    def forward(self, devices: Devices, features: tuple[str, ...]) -> Forward:
        variables = devices.place(self.predictor.variables)
        run = inference.forward(self.predictor.model, variables, devices, features, self.precision)

        def reordered(inputs: jax.Array) -> Outputs:
            logits, found = run(inputs)
            return Outputs(logits[..., np.array(self._order)], found)

        return reordered if self._order else run

    def answer(self, example: np.ndarray) -> object:
        return self.predictor.logits(example)

    def batch_size(self, devices: Devices) -> int:
        return inference.batch_size(self.predictor.model, devices)


class Ensemble(ModelTeacher):
    """The mean of its members' logits: at any temperature, their normalised geometric mean."""

    def __init__(self, members: Sequence[ModelTeacher]) -> None:
        self.members, self.name = members, " + ".join(member.name for member in members)
        self.code = [behaviour for member in members for behaviour in member.code]
        self.flops = sum(member.flops for member in members)
        self.trained_on = np.concatenate([member.trained_on for member in members])
        self.fingerprint = storage.fingerprint([member.fingerprint for member in members])
        self.parameters = sum(member.parameters or 0 for member in members)
        self.outputs, self.feature_shapes = members[0].outputs, {}
        self.always_cached = any(member.always_cached for member in members)

    def forward(self, devices: Devices, features: tuple[str, ...]) -> Forward:
        runs = [member.forward(devices, ()) for member in self.members]

        def average(inputs: jax.Array) -> Outputs:
            return Outputs(sum(run(inputs).logits for run in runs) / len(runs), {})

        return average

    def answer(self, example: np.ndarray) -> object:
        return [member.answer(example) for member in self.members]

    def batch_size(self, devices: Devices) -> int:
        return min(member.batch_size(devices) for member in self.members)
