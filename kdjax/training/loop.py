"""The one training loop."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Protocol

import jax

from kdjax import backends
from kdjax.backends.allocator import Trimmer
from kdjax.backends.threads import MODELS_AT_ONCE, THREADS
from kdjax.training.feed import Chunk, Feed
from kdjax.training.learner import Learner, advance_on_threads, advance_stacked
from kdjax.training.supervisor import Supervisor
from kdjax.training.tally import EpochRow

SMALL_STEP_FLOPS = 2e8  # a forward pass below this leaves most of a machine idle
LONG_STEP_FLOPS = 2e11


class Observer(Protocol):
    def teaching(self, done: float) -> None:
        """The teacher is filling its cache."""

    def stepped(self, step: int, learners: Sequence[Learner]) -> None: ...

    def finished_epoch(self, learner: Learner, row: EpochRow) -> None: ...


def train(
    learners: Sequence[Learner],
    feed: Feed,
    epochs: int,
    evaluate: Callable[[Learner], dict[str, float]],
    observer: Observer,
    checkpoint_seconds: float | None = None,
) -> None:
    """Takes learners that share their batches to the end of epoch `epochs`, and saves them.

    One whose loss turns non-finite stays at its last good state, with its `failure` set.
    """
    small = all(_is_small(learner, feed.batch_size) for learner in learners)
    # Where that costs nothing, a step's buffers are given back before the next one's are taken.
    is_long = learners[0].recipe.model.cost.flops * feed.batch_size > LONG_STEP_FLOPS
    waits = is_long and backends.current().shares_host_memory
    with (
        Supervisor(learners, checkpoint_seconds) as supervisor,
        ThreadPoolExecutor(THREADS if small else MODELS_AT_ONCE) as pool,
    ):

        def pause(done: float) -> None:
            observer.teaching(done)
            supervisor.poll()

        clock, trim = time.monotonic(), Trimmer(always=waits)
        for chunk in feed.chunks(min(learner.step for learner in learners), epochs, pause):
            alive = [learner for learner in learners if not learner.failure]
            if not alive:
                break
            behind = [learner for learner in alive if learner.step < chunk.end]
            if waits:
                jax.block_until_ready(chunk.batches)
                trim()
            _advance(behind, chunk, small, pool)
            for learner in behind if waits else ():
                learner.catch_up()
            ends_epoch = chunk.end % feed.steps_per_epoch == 0 or chunk.end == feed.steps
            held_out = {learner: _score(learner, evaluate) for learner in behind if ends_epoch}

            elapsed, clock = time.monotonic() - clock, time.monotonic()
            for learner in behind:
                learner.tally.seconds += elapsed / len(behind)
                if ends_epoch and not learner.failure:
                    observer.finished_epoch(learner, learner.close_epoch(held_out[learner]))
            observer.stepped(chunk.end, alive)
            trim()
            supervisor.poll()
        supervisor.save()
        trim()


def _is_small(learner: Learner, batch_size: int) -> bool:
    cost = learner.recipe.model.cost
    return cost.flops * batch_size < SMALL_STEP_FLOPS and not cost.convolves


def _advance(learners: Sequence[Learner], chunk: Chunk, small: bool, pool: Executor) -> None:
    stacks = small and len(learners) > 1 and not backends.current().takes_threads
    fills_the_cores = len(learners) == 1 and learners[0].recipe.model.cost.convolves
    stacks &= not any(learner.devices.shards for learner in learners)
    if stacks and len({learner.recipe for learner in learners}) == 1:
        advance_stacked(learners, chunk)
    elif all(learner.devices.takes_threads for learner in learners) and not fills_the_cores:
        advance_on_threads(learners, chunk, pool)
    else:
        for learner in learners:
            learner.advance(chunk)


def _score(learner: Learner, evaluate: Callable[[Learner], dict[str, float]]) -> dict[str, float]:
    learner.catch_up()
    train, epoch = learner.timetable.train, len(learner.tally.history) + 1
    due = epoch % train.evaluate_every == 0 or epoch == train.epochs
    return evaluate(learner) if due and not learner.failure else {}
