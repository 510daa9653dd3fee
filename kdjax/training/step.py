"""The one training step, of teachers, students, baselines and the members of a sweep alike."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from kdjax import backends
from kdjax.backends.mesh import Devices
from kdjax.config.loss import WEIGHTS, LossConfig
from kdjax.config.training import TrainConfig
from kdjax.data.dataset import Split
from kdjax.losses.fused import TERMS
from kdjax.losses.rows import AxisName, across
from kdjax.models.adapters import Shape
from kdjax.models.layers import Context
from kdjax.models.model import Model, cast
from kdjax.models.pure_module import Variables
from kdjax.training.batch import Batch
from kdjax.training.loss_scale import LossScale
from kdjax.training.objective import Objective
from kdjax.training.optimizer import Optimizer
from kdjax.training.state import TrainState

Metrics = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """All that the step is compiled for. Equal recipes share one compilation."""

    model: Model
    objective: Objective
    optimizer: Optimizer
    precision: str = "float32"
    accumulate: int = 1
    average: float = 0
    rematerialize: bool = False
    devices: Devices | None = None
    """Those that the step runs on under `jit`, if the trainer has placed its arrays."""

    @classmethod
    def of(
        cls,
        model: Model,
        train: TrainConfig,
        loss: LossConfig,
        teacher_features: Mapping[str, Shape] | None = None,
        split: Split | None = None,
    ) -> "Recipe":
        """The recipe for a model and two sections of a config.

        Args:
            model: the student, such as `kdjax.load(folder).model`.
            train: the optimizer, precision and accumulation.
            loss: the methods. Its numbers come with each batch, in `Settings`.
            teacher_features: the shape of one example's, by name, if the loss matches any.
            split: the training examples, if the loss weighs their labels.

        Returns:
            What `init` and `step` are called on.
        """
        task, labels = (split.task, split.labels[split.labelled]) if split else (model.task, None)
        objective = Objective.of(loss, task, model.output_shapes[1], teacher_features or {}, labels)
        return cls(
            model,
            objective,
            Optimizer.of(train),
            train.precision,
            train.accumulate,
            train.average,
            train.rematerialize is True,
        )

    @property
    def loops_well(self) -> bool:
        """Whether its steps keep their speed in a compiled loop, where all have one shape."""
        is_plain = not (self.model.cost.convolves or self.model.token_features)
        return is_plain or backends.current().loops_any_step

    def scan(self, body: Callable[[Any, Any], Any], carry: Any, items: Any) -> tuple[Any, Any]:
        """`lax.scan`, or the same written out: even when unrolled, a scan can leave a loop."""
        if self.loops_well:
            return jax.lax.scan(body, carry, items)
        outputs = []
        for position in range(len(jax.tree.leaves(items)[0])):
            carry, output = body(carry, jax.tree.map(operator.itemgetter(position), items))
            outputs.append(output)
        return carry, jax.tree.map(lambda *values: jnp.stack(values), *outputs)

    def init(self, variables: Variables, seed: int) -> TrainState:
        """A fresh state, in host arrays or else on the recipe's devices."""
        adapters = self.objective.adapters.init(seed + 1)
        state = TrainState(
            step=np.int32(0),
            seed=np.uint32(seed),
            params={"model": variables.params, "adapters": adapters.params},
            buffers={"model": variables.buffers, "adapters": adapters.buffers},
            optimizer=None,
            average=variables if self.average else None,
            loss_scale=LossScale() if self.precision == "float16" else None,
            halted=np.False_,
        )
        # Both ways make copies, as the step may be given their memory.
        if self.devices is None:
            state = cast(jax.tree.map(np.array, state), np.float32)
            return state._replace(
                optimizer=jax.tree.map(np.array, self.optimizer.init(state.params))
            )
        state = self.devices.place(state, np.float32)
        return state._replace(optimizer=self.optimizer.init_on(self.devices)(state.params))

    def steps(self, state: TrainState, batches: Batch) -> tuple[TrainState, Metrics]:
        """An update for each of some batches, which lie along a first axis."""

        def step(state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
            return self.step(state, batch._replace(teacher_head=batches.teacher_head))

        return self.scan(step, state, batches._replace(teacher_head=None))

    def step(
        self, state: TrainState, batch: Batch, axis_name: AxisName = None
    ) -> tuple[TrainState, Metrics]:
        """One update. Under `pmap` or `shard_map`, `axis_name` is what splits the batch."""
        gradients, buffers, metrics = self._gradients(state, batch, axis_name)

        def updated(state: TrainState) -> TrainState:
            optimizer = self.optimizer(batch.settings)
            updates, moments = optimizer.update(gradients, state.optimizer, state.params)
            params = optax.apply_updates(state.params, updates)
            state = state._replace(params=params, buffers=buffers, optimizer=moments)
            return state if state.average is None else state._replace(average=self._average(state))

        halted = state.halted | (batch.settings.active & ~jnp.isfinite(metrics["loss"]))
        runs = applies = batch.settings.active & ~halted
        loss_scale = state.loss_scale
        if loss_scale is not None:
            finite = jnp.stack([jnp.isfinite(g).all() for g in jax.tree.leaves(gradients)]).all()
            applies, loss_scale = runs & finite, _choose(runs, loss_scale.after(finite), loss_scale)
            metrics |= {"skipped": ~finite, "loss_scale": loss_scale.scale}
        state = backends.current().update_if(applies, updated, state)
        return state._replace(step=state.step + runs, loss_scale=loss_scale, halted=halted), metrics

    def _gradients(
        self, state: TrainState, batch: Batch, axis_name: AxisName
    ) -> tuple[Any, Any, Metrics]:
        key = jax.random.fold_in(jax.random.key(state.seed), state.step)
        if axis_name is not None:
            key = jax.random.fold_in(key, jax.lax.axis_index(axis_name))
        scale = 1.0 if state.loss_scale is None else state.loss_scale.scale
        whole = None if self.accumulate == 1 else self._counts(batch, axis_name)
        loss = functools.partial(self._loss, whole=whole, scale=scale, axis_name=axis_name)
        differentiate = functools.partial(jax.grad(loss, has_aux=True), state.params)

        def add_part(carry: Any, part: Any) -> tuple[Any, Metrics]:
            (total, buffers), (rows, part_key) = carry, part
            rows = rows._replace(settings=batch.settings, teacher_head=batch.teacher_head)
            gradients, (changed, metrics) = differentiate(buffers, rows, part_key)
            buffers = _choose(self._counts(rows, axis_name)[1] > 0, changed, buffers)
            return (jax.tree.map(jnp.add, total, gradients), buffers), metrics

        if self.accumulate == 1:
            gradients, (buffers, metrics) = differentiate(state.buffers, batch, key)
        else:
            # Parts take every n-th row, so that each lies evenly on all devices.
            parts = jax.tree.map(
                lambda x: x.reshape(-1, self.accumulate, *x.shape[1:]).swapaxes(0, 1),
                batch._replace(settings=None, teacher_head=None),
            )
            start = jax.tree.map(jnp.zeros_like, state.params), state.buffers
            keys = jax.random.split(key, self.accumulate)
            (gradients, buffers), metrics = self.scan(add_part, start, (parts, keys))
            metrics = jax.tree.map(jnp.sum, metrics)
        if axis_name is not None:
            # Right under both: pmap leaves each device n times its own part, shard_map the sum.
            gradients = jax.lax.pmean(gradients, axis_name)
        gradients = self.devices.keep_layout(gradients) if self.devices else gradients
        return jax.tree.map(lambda gradient: gradient / scale, gradients), buffers, metrics

    def _loss(
        self,
        params: Any,
        buffers: Any,
        batch: Batch,
        key: jax.Array,
        *,
        whole: Any,
        scale: Any,
        axis_name: AxisName,
    ) -> tuple[jax.Array, tuple[Any, Metrics]]:
        objective, buffers = self.objective, dict(buffers)
        model, adapters = (Variables(params[part], buffers[part]) for part in ("model", "adapters"))
        context = Context(
            batch.mask, axis_name, devices=self.devices, rematerialize=self.rematerialize
        )
        outputs, buffers["model"] = self.model.apply(
            model, batch.inputs, key, self.precision, context
        )
        adapters = adapters._replace(params=cast(adapters.params, self.precision))
        adapted, buffers["adapters"] = objective.adapt(adapters, outputs, batch, key, context)
        shares: Any = (1, 1, 1)
        if whole is not None:  # each mean counts by this part's share of its own rows
            labelled, real = self._counts(batch, axis_name) / jnp.maximum(whole, 1)
            shares = labelled, real, real
        weights = dict(zip(WEIGHTS, map(operator.mul, batch.settings.weights, shares), strict=True))
        part = batch._replace(settings=batch.settings._replace(**weights))
        total, terms = objective(outputs, adapted, part, context)
        metrics = {name: terms[name] * share for name, share in zip(TERMS, shares, strict=True)}
        metrics |= {"loss": total, "score": terms["score"]}
        return total * scale, (buffers, metrics)

    def _average(self, state: TrainState) -> Variables:
        # A short memory at first, so that the initial weights are soon forgotten.
        decay = jnp.minimum(self.average, (1 + state.step) / (10 + state.step))
        return jax.tree.map(
            lambda old, new: old + (1 - decay) * (new - old) if new.dtype == jnp.float32 else new,
            state.average,
            state._replace(average=None).variables,
        )

    def _counts(self, batch: Batch, axis_name: AxisName) -> jax.Array:
        """The predictions in the labelled rows and in the real rows."""
        task = self.objective.task
        rows = jnp.stack([batch.mask & task.is_labelled(batch.labels), batch.mask])
        rows = rows * jnp.broadcast_to(task.sizes(batch.labels), rows.shape)
        return across(rows.sum(1, dtype=jnp.float32), axis_name)


def _choose(condition: jax.Array, new: Any, old: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), new, old)
