"""The public objective, with whichever methods the config chose."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from kdjax import plugins
from kdjax.config.loss import FeaturePair, LossConfig
from kdjax.data.text.packing import NO_TEXT, Packed
from kdjax.errors import KdjaxError
from kdjax.losses.divergences import kl_div_loss
from kdjax.losses.fused import Loss, Terms, distillation_loss
from kdjax.losses.linear import HiddenLogits
from kdjax.losses.logits import standardize_logits
from kdjax.losses.rows import across, masked
from kdjax.models.adapters import Pair, Shape, as_map, in_shape
from kdjax.models.layers import Context, Init, Outputs
from kdjax.models.pure_module import Arrays, PureModule, Variables, from_nnx
from kdjax.tasks import Task
from kdjax.training import methods
from kdjax.training.batch import Batch
from kdjax.training.by_token import by_token, counted_tokens

Groups = list[list[Pair]]


class _Adapters(nnx.Module):
    """The adapter of each feature loss, as one module."""

    def __init__(self, shapes: Mapping[str, Sequence[tuple[Shape, Shape]]], init: Init) -> None:
        adapters = []
        for name, pairs in shapes.items():
            try:
                adapters.append(methods.feature(name).adapter(pairs, init))
            except ValueError as error:
                raise KdjaxError(f"the feature loss {name}: {error}") from error
        self.of = nnx.List(adapters)

    def __call__(self, groups: Sequence[Sequence[Pair]]) -> list[list[Pair]]:
        return [adapter(pairs) for adapter, pairs in zip(self.of, groups, strict=True)]


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss config without its numbers: two that differ only in those are equal."""

    task: Task
    soft: str | None
    soft_options: str
    standardize: bool
    pairs: tuple[tuple[FeaturePair, Shape, Shape], ...]
    weights: tuple[float, ...] = ()
    smoothing: float = 0
    own_code: str = ""
    """A digest of what a user's losses compute, which can change under one name."""

    @classmethod
    def of(
        cls,
        config: LossConfig,
        task: Task,
        student: Mapping[str, Shape],
        teacher: Mapping[str, Shape],
        labels: np.ndarray | None,
    ) -> "Objective":
        """`student` and `teacher` give the shapes of the features that each offers.

        `labels` are those of the training examples, for any weights that depend on them.
        """
        loss = methods.soft(config.soft, task).loss
        plugins.check_options(loss, config.soft_options, f"the soft loss {config.soft}")
        for pair in config.active_features:
            owner = f"the feature loss {pair.loss}"
            plugins.check_options(methods.feature(pair.loss).loss, pair.options, owner)
        pairs = []
        for pair in (one for x in config.active_features for one in _named(x, student, teacher)):
            ours = _shape(student, pair.student, "student")
            theirs = _shape(teacher, pair.teacher, "teacher")
            pairs.append((pair, as_map(ours, theirs), as_map(theirs, ours)))
        soft = config.soft if config.uses_teacher else None
        weights = task.label_weights(config, task.blank(0) if labels is None else labels)
        options = json.dumps(config.soft_options, sort_keys=True)
        return cls(
            task, soft, options, config.standardize, tuple(pairs), weights, config.label_smoothing
        )

    @property
    def teacher_features(self) -> tuple[str, ...]:
        return tuple(sorted({pair.teacher for pair, *_ in self.pairs}))

    @property
    def methods(self) -> dict[str, methods.Method]:
        soft = {self.soft: methods.soft(self.soft, self.task)} if self.soft else {}
        return soft | {name: methods.feature(name) for name in self._groups}

    @functools.cached_property
    def _groups(self) -> dict[str, list[tuple[FeaturePair, Shape, Shape]]]:
        groups: dict[str, list[Any]] = {}
        for entry in self.pairs:
            groups.setdefault(entry[0].loss, []).append(entry)
        return groups

    @functools.cached_property
    def adapters(self) -> PureModule:
        shapes = {name: [entry[1:] for entry in group] for name, group in self._groups.items()}
        return from_nnx(lambda seed: _Adapters(shapes, Init(seed)), _Adapters(shapes, Init(None)))

    def __call__(
        self, outputs: Outputs, adapted: Groups, batch: Batch, context: Context
    ) -> tuple[jax.Array, Terms]:
        """The total, its terms, and the training metric's `score`. `adapted` is from `adapt`."""
        settings, task, axis_name = batch.settings, self.task, context.axis_name
        teacher = batch.teacher.logits if self.soft and batch.teacher else None
        ours, theirs = ([[pair[side] for pair in group] for group in adapted] for side in (0, 1))
        if isinstance(outputs.logits, HiddenLogits):
            loss = self.methods[self.soft].loss if self.soft else kl_div_loss
            soft = (
                functools.partial(loss, **json.loads(self.soft_options))
                if self.soft_options != "{}"
                else loss
            )
            total, terms = by_token(outputs.logits, teacher, soft, batch, context)
            feature = self._feature_loss(batch, ours, theirs, axis_name=axis_name)
            return total + settings.feature_weight * feature, terms | {"feature_loss": feature}

        hard, labels = task.hard_term(batch.labels, batch.mixed_with, self.weights, self.smoothing)
        scores = task.row_scores(outputs.logits, batch.labels)
        score = across(masked(scores, batch.mask & task.is_labelled(batch.labels)).sum(), axis_name)
        total, terms = distillation_loss(
            outputs.logits,
            teacher,
            labels,
            temperature=settings.temperature,
            hard_weight=settings.hard_weight,
            soft_weight=settings.soft_weight,
            feature_weight=settings.feature_weight if adapted else 0,
            student_features=ours,
            teacher_features=theirs,
            where=batch.mask,
            labelled=task.is_labelled(batch.labels),
            axis_name=axis_name,
            hard_loss=hard,
            soft_loss=self._soft_loss(batch),
            feature_loss=functools.partial(self._feature_loss, batch),
        )
        return total, terms | {"score": score}

    def adapt(
        self, adapters: Variables, outputs: Outputs, batch: Batch, key: jax.Array, context: Context
    ) -> tuple[Groups, Arrays]:
        """The pairs of features as each loss compares them, and the adapters' new buffers."""
        if not self.pairs or batch.teacher is None:
            return [], adapters.buffers
        ours, theirs = outputs.features, jax.lax.stop_gradient(batch.teacher.features)
        groups = [
            [
                (in_shape(ours[pair.student], own), in_shape(theirs[pair.teacher], other))
                for pair, own, other in group
            ]
            for group in self._groups.values()
        ]
        return self.adapters(adapters, groups, key, context)

    def _soft_loss(self, batch: Batch) -> Loss:
        loss = self.task.soft_term(self.methods[self.soft].loss) if self.soft else kl_div_loss
        options = json.loads(self.soft_options)
        if loss is kl_div_loss and not (options or self.standardize):
            return loss  # as it is, so that wide logits are taken in blocks

        def configured(student: Any, teacher: Any, temperature: Any, **rows: Any) -> jax.Array:
            teacher = jax.lax.stop_gradient(teacher)
            labels = self.task.completed(batch.labels, teacher)
            if self.standardize:
                student, teacher = standardize_logits(student), standardize_logits(teacher)
            offered = plugins.accepted(loss, labels=labels, temperature=temperature)
            return _one_number(
                loss(student, teacher, **offered | options | _given(rows)), self.soft
            )

        return configured

    def _feature_loss(
        self, batch: Batch, ours: list[Any], theirs: list[Any], **rows: Any
    ) -> jax.Array:
        total = jnp.float32(0)
        for (name, group), *sides in zip(self._groups.items(), ours, theirs, strict=True):
            method = self.methods[name]
            losses = []
            for (pair, shape, _), student, teacher in zip(group, *sides, strict=True):
                options = pair.options | _counted(batch, shape, method, rows)
                loss = method.loss(student, teacher, **options)
                losses.append(pair.weight * _one_number(loss, name))
            total += (jnp.mean if method.averaged else jnp.sum)(jnp.stack(losses))
        return total


def _named(
    pair: FeaturePair, student: Mapping[str, Shape], teacher: Mapping[str, Shape]
) -> list[FeaturePair]:
    """A pair with no names stands for one for each of the student's layers."""
    if pair.student:
        return [pair]
    stem = methods.feature(pair.loss).stem
    ours, theirs = (
        next(n for n in itertools.count() if f"{stem}{n + 1}" not in side)
        for side in (student, teacher)
    )
    if not (ours and theirs):
        raise KdjaxError(f"{pair.loss} finds no {stem}1 in both models to pair; name its features")
    names = ((f"{stem}{n}", f"{stem}{max(n * theirs // ours, 1)}") for n in range(1, ours + 1))
    return [pair.model_copy(update={"student": own, "teacher": other}) for own, other in names]


def _counted(
    batch: Batch, shape: Shape, method: methods.Method, rows: dict[str, Any]
) -> dict[str, Any]:
    """Says which rows count or, for features that lie as texts were packed, which tokens."""
    if "where" not in rows:  # as a language model's features are all by token
        return _given(rows) | {"where": counted_tokens(batch)}
    if not (isinstance(batch.inputs, Packed) and shape[1:]):
        return _given(rows)
    owners = batch.inputs.owners
    real = (owners != NO_TEXT) & jnp.asarray(batch.mask)[owners]
    return _given(rows) | {"where": real} | plugins.accepted(method.loss, segments=owners)


def _given(rows: dict[str, Any]) -> dict[str, Any]:
    """A user's loss needs to know of `axis_name` only if it is ever run under one."""
    return {name: value for name, value in rows.items() if value is not None}


def _one_number(loss: jax.Array, name: str | None) -> jax.Array:
    if jnp.shape(loss):
        raise KdjaxError(f"the loss {name} must return one number, a mean")
    return loss


def _shape(offered: Mapping[str, Shape], name: str, role: str) -> Shape:
    if name not in offered:
        choices = ", ".join(f"{known} {shape}" for known, shape in offered.items())
        remedy = f"choose from {choices}" if offered else "make it return (logits, {name: feature})"
        raise KdjaxError(f"the {role} has no feature {name}; {remedy}")
    return offered[name]
