"""What every teacher offers."""

import abc
import functools
from collections.abc import Sequence, Set

import numpy as np

from kdjax import cache, storage
from kdjax.backends.mesh import Devices
from kdjax.behaviour import Behaviour, environment
from kdjax.data.loader import Loader
from kdjax.data.text.tokenizer import Tokenizer
from kdjax.models.inference import Forward
from kdjax.models.model import Model
from kdjax.models.predictor import Predictor
from kdjax.models.pure_module import Variables
from kdjax.teachers.targets import (
    Layout,
    LiveTargets,
    Pause,
    StoredTargets,
    TargetSource,
    cached_table,
)


class Teacher(abc.ABC):
    """A source of targets. It is always in inference mode and has its own preprocessing."""

    name: str
    fingerprint: str
    """Changes with its weights and settings."""
    code: Sequence[Behaviour] = ()
    """Changes with what a user's own code makes of those."""
    members: Sequence["ModelTeacher"] = ()
    """If it is an ensemble."""
    parameters: int | None = None
    flops: int = 0
    """Of one example's forward pass."""
    trained_on: np.ndarray = np.zeros(0, np.int64)
    predictor: Predictor | None = None
    """If it can be saved as a model folder."""
    on_devices: Model | None = None
    """What of it shares the student's devices."""
    tokenizer: Tokenizer | None = None
    token_features: Set[str] = frozenset()
    """Those that lie as a batch of texts was packed, and so cannot be stored."""
    outputs: int
    feature_shapes: dict[str, tuple[int, ...]]

    @abc.abstractmethod
    def targets(
        self, loader: Loader, features: tuple[str, ...], views: int, uses: int
    ) -> TargetSource:
        """Targets for training on `views` views of the loader's split, each seen `uses` times."""

    @abc.abstractmethod
    def logits(self, loader: Loader, pause: Pause) -> np.ndarray | None:
        """For each example of the split, if it has them."""

    def prepare(self, loader: Loader, pause: Pause) -> dict[str, float]:
        """Does any long work on the training split, and gives what the summary should say of it."""
        return {}

    def likeness(self, model: Model, variables: Variables, loader: Loader) -> dict[str, float]:
        """How like it another model is on a split, in the task's metrics `beside_teacher`."""
        return {}

    def answer(self, example: np.ndarray) -> object:
        """Runs it on a batch of one, as if it were deployed; None if it cannot be run."""
        return None


class ModelTeacher(Teacher):
    """A teacher that can be run on any input."""

    always_cached = False
    state = ""
    """Anything more that its cached outputs depend on."""

    @abc.abstractmethod
    def forward(self, devices: Devices, features: tuple[str, ...]) -> Forward:
        """Its logits are in the order of the data's task."""

    @abc.abstractmethod
    def batch_size(self, devices: Devices) -> int: ...

    def targets(
        self, loader: Loader, features: tuple[str, ...], views: int, uses: int
    ) -> TargetSource:
        fits = 4 * self.layout(features).width * len(loader.split) * views <= cache.limit()
        # Unaugmented targets serve any later run too, however short this one is.
        reused = uses > 1 or loader.augment.distinct_views is not None
        if fits and (reused or self.always_cached) and self.token_features.isdisjoint(features):
            return self.stored(loader, features)
        return LiveTargets(self.forward(loader.devices, features), self.batch_size(loader.devices))

    def logits(self, loader: Loader, pause: Pause) -> np.ndarray:
        stored = self.stored(loader, ())
        return np.array(stored.unpack(stored.table(0, pause)).logits)

    def layout(self, features: tuple[str, ...]) -> Layout:
        return Layout(self.outputs, {name: self.feature_shapes[name] for name in features})

    def stored(self, loader: Loader, features: tuple[str, ...]) -> StoredTargets:
        layout = self.layout(features)

        def table(view: int, pause: Pause) -> np.ndarray:
            start = functools.partial(self.forward, loader.devices, tuple(layout.features))
            size = self.batch_size(loader.devices)
            key = storage.fingerprint(self.fingerprint, environment(), list(self.code), self.state)
            return cached_table(key, start, size, loader, view, layout, pause)

        return StoredTargets(table, layout, loader.devices)
