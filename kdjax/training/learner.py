"""One model on its way through the loop."""

import collections
import functools
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kdjax import backends
from kdjax.backends.mesh import Devices, fetch
from kdjax.models.pure_module import Variables
from kdjax.training.batch import Batch, Settings
from kdjax.training.checkpoints import Checkpoints
from kdjax.training.feed import Chunk
from kdjax.training.schedule import Timetable
from kdjax.training.state import TrainState
from kdjax.training.step import Metrics, Recipe
from kdjax.training.tally import LOSSES, EpochRow


class Learner:
    """It resumes from its checkpoints, and reads each chunk's metrics while the next one runs."""

    def __init__(
        self,
        recipe: Recipe,
        timetable: Timetable,
        fresh: TrainState,
        checkpoints: Checkpoints,
        devices: Devices,
        merit: Callable[[EpochRow], float | None] | None = None,
    ) -> None:
        """With `merit`, it keeps the variables of the epoch that has the most."""
        self.recipe, self.timetable, self.checkpoints = recipe, timetable, checkpoints
        state, self.tally = checkpoints.restore(
            fresh._replace(best=fresh.variables if merit else None), devices
        )
        self._merit, self._best = merit, _on_host(state.best)
        self.state: TrainState = devices.place(state._replace(best=None))
        self.devices, self.step = devices, self.tally.step
        self.failure: str | None = None
        self._unread: collections.deque[tuple[Metrics, Settings, Any]] = collections.deque()

    def settings(self, chunk: Chunk) -> Settings:
        return self.timetable(
            chunk.steps, active=(chunk.steps >= self.step) & (chunk.steps < chunk.end)
        )

    def advance(self, chunk: Chunk) -> None:
        settings = self.settings(chunk)
        batches = chunk.batches._replace(settings=self.devices.replicate(settings))
        self.accept(
            chunk, settings, *compiled_steps(self.recipe, self.devices)(self.state, batches)
        )

    def accept(self, chunk: Chunk, settings: Settings, state: TrainState, metrics: Metrics) -> None:
        self.state, self.step = state, chunk.end
        self._unread.append((metrics, settings, (chunk.examples, chunk.labelled)))
        self.catch_up(leave=1)

    def catch_up(self, leave: int = 0) -> None:
        """Waits for the steps that were started, and counts them."""
        while len(self._unread) > leave and not self.failure:
            metrics, settings, counts = self._unread.popleft()
            metrics = {name: np.asarray(values) for name, values in metrics.items()}
            counted = settings.active.copy()
            if (broken := counted & ~np.isfinite(metrics["loss"])).any():
                counted[broken.argmax() :] = False
                self.failure = self._explain(metrics, int(broken.argmax()), int(counted.sum()))
            metrics, settings, counts = jax.tree.map(
                operator.itemgetter(counted), (metrics, settings, counts)
            )
            self.tally.add(metrics, settings, *counts)

    def _explain(self, metrics: EpochRow, position: int, good_steps: int) -> str:
        names = [name for name in LOSSES[::-1] if not np.isfinite(metrics[name][position])]
        terms = " and ".join(sorted(name for name in names if name != "loss")) or "the total loss"
        step = self.tally.step + good_steps + 1
        return f"{terms} became {metrics[names[0]][position]} at step {step:,}"

    def close_epoch(self, held_out: dict[str, float]) -> EpochRow:
        row = self.tally.close_epoch(self.recipe.objective.task.training_metric, held_out)
        if self._merit and self.kept_epoch == row["epoch"]:
            self._best = _on_host(self.state.variables)
        return row

    @property
    def kept_epoch(self) -> int:
        """The last, or the earliest of the best."""
        merits = [self._merit(row) if self._merit else row["epoch"] for row in self.tally.history]
        return 1 + int(np.argmax([-np.inf if merit is None else merit for merit in merits]))

    @property
    def kept(self) -> Variables:
        return self._best or _on_host(self.state.variables)

    def save(self) -> None:
        """On every host."""
        self.checkpoints.save(self.state._replace(best=self._best), self.tally, self.devices)


def _on_host(variables: Any) -> Any:
    """Copies, as the next step takes over the memory that a CPU's arrays would share."""
    return jax.tree.map(np.array, fetch(variables))


@functools.lru_cache(maxsize=64)
def compiled_steps(recipe: Recipe, devices: Devices) -> Callable[..., tuple[TrainState, Metrics]]:
    """The step over a chunk of batches. It takes over the memory of the state it is given."""

    def steps(state: TrainState, batches: Batch) -> tuple[TrainState, Metrics]:
        state, metrics = recipe.steps(state, batches)
        return devices.keep_layout(state), metrics

    is_large = devices.shards or recipe.model.family.predicts_tokens
    options = backends.current().compiler_options(loop=recipe.loops_well, large=is_large)
    layout = None if devices.shards else devices.replicated, devices.replicated
    return jax.jit(steps, donate_argnums=0, out_shardings=layout, compiler_options=options)


def advance_on_threads(learners: Sequence[Learner], chunk: Chunk, pool: Executor) -> None:
    """JAX runs one thread's calls in turn, and a step seldom keeps a CPU busy.

    So several learners run side by side, and a lone one beside the teacher's next batch.
    """

    def run(learner: Learner) -> None:
        learner.advance(chunk)
        if len(learners) > 1:  # no more at once than there are threads
            learner.catch_up()

    list(pool.map(run, learners))


def advance_stacked(learners: Sequence[Learner], chunk: Chunk) -> None:
    """One call for several learners with one recipe, as an accelerator has room for them all."""
    devices, settings = learners[0].devices, [learner.settings(chunk) for learner in learners]
    run = _compiled_together(learners[0].recipe, devices)
    results = run(
        [learner.state for learner in learners], devices.replicate(settings), chunk.batches
    )
    for learner, own, result in zip(learners, settings, results, strict=True):
        learner.accept(chunk, own, *result)


@functools.lru_cache(maxsize=64)
def _compiled_together(recipe: Recipe, devices: Devices) -> Callable[..., Any]:
    def together(states: list[TrainState], settings: list[Settings], batches: Batch) -> list[Any]:
        def steps(state: TrainState, own: Settings) -> tuple[TrainState, Metrics]:
            return recipe.steps(state, batches._replace(settings=own))

        stacked = jax.tree.map(
            lambda *leaves: jnp.stack(leaves), *zip(states, settings, strict=True)
        )
        results = jax.vmap(steps)(*stacked)
        return [jax.tree.map(operator.itemgetter(i), results) for i in range(len(states))]

    options = backends.current().compiler_options(loop=True)
    return jax.jit(
        together, donate_argnums=0, out_shardings=devices.replicated, compiler_options=options
    )
