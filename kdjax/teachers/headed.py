"""A teacher that is kept as it is, under a new linear head."""

import dataclasses
import functools
import logging
from typing import Any

import numpy as np

from kdjax import storage
from kdjax.backends.mesh import Devices
from kdjax.data.dataset import Dataset
from kdjax.data.loader import Loader
from kdjax.data.splitting import identify_examples
from kdjax.errors import KdjaxError, abridge
from kdjax.formats.pretrained import with_head
from kdjax.models.inference import Forward
from kdjax.models.layers import Outputs
from kdjax.models.predictor import Predictor
from kdjax.teachers.targets import Layout, Pause, StoredTargets
from kdjax.teachers.teacher import ModelTeacher

log = logging.getLogger(__name__)

FEWEST_LABELS = 5  # one for each fold


class HeadedTeacher(ModelTeacher):
    """The cache holds the features that the head reads, so they outlast any change of labels."""

    def __init__(
        self, body: ModelTeacher, feature: str | None, data: Dataset, weights: tuple[float, ...]
    ) -> None:
        feature = feature or ("mean" if "mean" in body.feature_shapes else "pooled")
        usable = [name for name in body.feature_shapes if name not in body.token_features]
        if feature not in usable:
            offered = abridge(usable, 12)
            remedy = (
                f"set teacher.head_on to one of {offered}"
                if offered
                else "make it return (logits, {name: feature})"
            )
            raise KdjaxError(f"{body.name} has no feature {feature} to fit a head on; {remedy}")
        self._labelled = data.train.subset(data.train.labelled)
        if len(set(self._labelled.identities)) < FEWEST_LABELS:
            raise KdjaxError(
                f"a head needs at least {FEWEST_LABELS} different labelled examples; label more"
            )
        self._body, self._feature, self._data, self._weights = body, feature, data, weights
        self.name, self.code, self.flops = body.name, body.code, body.flops
        self.parameters, self.always_cached = body.parameters, body.always_cached
        self.outputs, self.feature_shapes = len(data.task.names), body.feature_shapes
        self.token_features, self.tokenizer = body.token_features, body.tokenizer
        self.on_devices = body.on_devices
        self.trained_on = np.union1d(body.trained_on, identify_examples(data, self._labelled))
        self.fingerprint = storage.fingerprint(
            body.fingerprint, feature, data.train.fingerprint, data.task, weights
        )

    def prepare(self, loader: Loader, pause: Pause) -> dict[str, float]:
        from kdjax.teachers.linear_head import fit_head  # slow to import

        task, split = self._data.task, self._labelled
        # With many labels, the whole split's table is the one that training will want too.
        if len(split) > len(loader.split) / 4:
            features = self._features(loader, pause)[loader.split.labelled]
        else:
            features = self._features(loader.of(split), pause)
        if not np.isfinite(features).all():
            raise KdjaxError(
                "the teacher's features are not finite; check its weights, mean and std"
            )
        self._head = fit_head(features, split, task, self._weights)
        key, metric = next(iter(task.metrics.items()))
        score = metric.show(self._head.facts[f"cross_validated_{key}"])
        log.info(
            f"Fitted a head for {self.name} to {len(split):,} labels. "
            f"Its cross-validated {metric.name} is {score}."
        )
        return self._head.facts

    @functools.cached_property
    def predictor(self) -> Predictor | None:  # type: ignore[override]
        own = self._body.predictor
        if own is None or own.model.is_own_code or self._feature != "pooled":
            return None
        return dataclasses.replace(
            with_head(own, self._data.task, *self._head[:2]), trained_on=self.trained_on
        )

    def forward(self, devices: Devices, features: tuple[str, ...]) -> Forward:
        run = self._body.forward(devices, self._with_own(features))

        return lambda inputs: self._through_head(run(inputs).features, features)

    def layout(self, features: tuple[str, ...]) -> Layout:
        return self._body.layout(self._with_own(features))

    def stored(self, loader: Loader, features: tuple[str, ...]) -> StoredTargets:
        inner = self._body.stored(loader, self._with_own(features))

        def finish(rows: np.ndarray) -> Outputs:
            return self._through_head(inner.unpack(rows).features, features)

        return StoredTargets(inner.table, inner.layout, loader.devices, finish)

    def answer(self, example: np.ndarray) -> object:
        return self._body.answer(example)

    def batch_size(self, devices: Devices) -> int:
        return self._body.batch_size(devices)

    def _with_own(self, features: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted({*features, self._feature}))

    def _features(self, loader: Loader, pause: Pause) -> np.ndarray:
        stored = self._body.stored(loader, (self._feature,))
        return self._vectors(stored.unpack(stored.table(0, pause)).features)

    def _vectors(self, found: dict[str, Any]) -> Any:
        positions = range(-len(self.feature_shapes[self._feature]), -1)
        return found[self._feature].mean(tuple(positions))

    def _through_head(self, found: dict[str, Any], wanted: tuple[str, ...]) -> Outputs:
        """For features in NumPy or JAX, with any leading axes."""
        task, (weight, bias, _), vectors = self._data.task, self._head, self._vectors(found)
        scores = vectors.reshape(-1, weight.shape[1]) @ weight.T + bias[None]
        logits = task.outputs_from(scores, task.own_ending).reshape(*vectors.shape[:-1], -1)
        return Outputs(logits, {name: found[name] for name in wanted})
