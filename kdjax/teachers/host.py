"""Teachers that another library runs, on NumPy arrays."""

import abc
import logging
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from kdjax.backends.mesh import Devices, fetch, own_share
from kdjax.config.schema import TeacherConfig
from kdjax.data.dataset import Dataset
from kdjax.errors import KdjaxError, first_line
from kdjax.formats.pretrained import Stated, choose_preprocessing
from kdjax.models.inference import Forward
from kdjax.models.layers import Outputs
from kdjax.tasks.endings import Ending
from kdjax.teachers.teacher import ModelTeacher

log = logging.getLogger(__name__)


class HostTeacher(ModelTeacher):
    """An object with no `mean` and `std` gets examples just as the user's own arrays have them."""

    always_cached = True
    takes_float64 = False
    """Whether it gets a table in float64 where float32 would lose resolution."""

    def __init__(self, section: TeacherConfig, data: Dataset, stated: Stated | None = None) -> None:
        """`stated` is what its source says of its inputs."""
        self.name, self.outputs = str(section.model), len(data.task.names)
        self._is_headless = section.fits_head
        self._task, self._order = data.task, data.task.order_of(section.classes)
        self._ending: Ending = "logits"
        self._lock = threading.Lock()  # others' code may not be safe on threads
        self.preprocessing = None
        if data.modality.is_tokenised:
            self._view: Callable[[Any], Any] = data.modality.restore
        elif section.is_object and data.as_given and not (section.mean or section.std):
            self._view = data.as_given
        else:
            self.preprocessing = choose_preprocessing(section, stated or {"foreign": True}, data)
            self._view = jax.jit(self.preprocessing.__call__)

    @abc.abstractmethod
    def _call(self, inputs: np.ndarray, features: tuple[str, ...] | None) -> Outputs:
        """Its float32 scores and the named features, or with None, all that it has."""

    def _convert_inputs(self, examples: np.ndarray) -> np.ndarray:
        inputs = np.array(self._view(examples))
        if inputs.dtype == np.float64 and not self.takes_float64:
            return inputs.astype(np.float32)
        return inputs

    def _scores(self, examples: np.ndarray, features: tuple[str, ...] | None = ()) -> Outputs:
        inputs = self._convert_inputs(examples)
        try:
            return self._call(inputs, features)
        except KdjaxError:
            raise
        except Exception as error:  # others' code can raise anything
            raise KdjaxError(
                f"cannot use {self.name} on {inputs.dtype}{inputs.shape}: {first_line(error)}"
            ) from error

    def _learn_outputs(self, probe: Outputs, data: Dataset) -> None:
        """Finds out what it ends in, given its scores and features for a few examples."""
        self.feature_shapes = {name: array.shape[1:] for name, array in probe.features.items()}
        if self._is_headless:
            return
        task = self._task
        self._ending = self._find_ending(probe, data)
        if (shape := task.outputs_from(probe.logits, self._ending).shape[1:]) != (self.outputs,):
            raise KdjaxError(
                f"{self.name} gives outputs of shape {shape}, but the data has "
                f"{self.outputs} {task.noun}; train it on those, or set teacher.finetune=head"
            )
        if self._ending != "logits":
            log.info(f"{self.name} gives probabilities, which are turned into logits.")

    def _find_ending(self, probe: Outputs, data: Dataset) -> Ending:
        if data.task.ending_of(probe.logits) == "logits":
            return "logits"
        # A few logits can lie in [0, 1] by chance.
        return data.task.ending_of(self._scores(data.train.sample(64)).logits)

    def forward(self, devices: Devices, features: tuple[str, ...]) -> Forward:
        def run(inputs: jax.Array) -> Outputs:
            ours = own_share(inputs if isinstance(inputs, np.ndarray) else fetch(inputs), axis=1)
            with self._lock:
                outputs = self._run(ours.reshape(-1, *ours.shape[2:]), features)
            batched = jax.tree.map(lambda x: x.reshape(*ours.shape[:2], *x.shape[1:]), outputs)
            return devices.shard(batched, axis=1)

        return run

    def batch_size(self, devices: Devices) -> int:
        return 64 * jax.process_count()

    def answer(self, example: np.ndarray) -> object:
        return self._run(example, ())

    def _run(self, examples: np.ndarray, names: tuple[str, ...]) -> Outputs:
        scores, features = self._scores(examples, names)
        if self._is_headless:
            return Outputs(np.zeros((len(scores), self.outputs), np.float32), features)
        outputs = self._task.outputs_from(scores, self._ending)
        return Outputs(outputs[:, self._order] if self._order else outputs, features)
