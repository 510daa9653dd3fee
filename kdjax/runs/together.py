"""Takes stages through the loop, and puts what they trained in their folders."""

import dataclasses
import functools
import logging
from collections.abc import Sequence

import jax
import numpy as np

from kdjax.backends.hosts import is_lead, on_lead
from kdjax.backends.mesh import uneven
from kdjax.data.splitting import identify_examples
from kdjax.errors import KdjaxError
from kdjax.formats import hub
from kdjax.models.inference import predict_logits
from kdjax.models.pure_module import Variables
from kdjax.reporting.console import Progress
from kdjax.reporting.metrics import MetricsLog
from kdjax.runs import results
from kdjax.runs.stage import Stage
from kdjax.teachers.targets import Unaugmented
from kdjax.teachers.teacher import Teacher
from kdjax.training import loop
from kdjax.training.feed import Feed
from kdjax.training.learner import Learner
from kdjax.training.tally import EpochRow
from kdjax.training.vocabulary import Vocabulary

log = logging.getLogger(__name__)


def train_alone(stage: Stage, teacher: Teacher | None = None) -> None:
    """Unless that is done already."""
    if not stage.is_finished:
        train_together([stage], teacher, stage.role)
    if stage.failure:
        raise KdjaxError(
            f"the {stage.role}'s {stage.failure}; its last good state is in "
            f"{stage.folder.path / 'checkpoints'}. Lower the learning rate or set clip_norm, "
            "in a new workdir"
        )


class _Watcher(Progress):
    """Shows progress, and writes each learner's rows to its own stage's files."""

    def __init__(self, name: str, stages: dict[Learner, Stage], epochs: int, feed: Feed) -> None:
        first = min(learner.step for learner in stages)
        super().__init__(name, first, feed.end_of(epochs), feed.batch_size)
        self.logs = {
            one: MetricsLog(stage.folder.path, stage.role) for one, stage in stages.items()
        }
        for learner, metrics in self.logs.items():
            on_lead(functools.partial(metrics.restart, learner.tally.history))

    def finished_epoch(self, learner: Learner, row: EpochRow) -> None:
        if is_lead():
            self.logs[learner].append(row)


def train_together(
    stages: Sequence[Stage],
    teacher: Teacher | None,
    name: str,
    epochs: int | None = None,
    sharers: int = 1,
) -> None:
    """Trains stages that see the same batches, to the end of epoch `epochs` or of their run.

    `sharers` such groups will want these very targets, which may make them worth caching.
    """
    first, train = stages[0], stages[0].train
    epochs, loader, targets = epochs or train.epochs, first.loader(), None
    if teacher and first.loss.uses_teacher:
        needed = {name for stage in stages for name in stage.recipe.objective.teacher_features}
        shown = loader.with_augment(train.augment.for_teacher)
        views = min(shown.augment.distinct_views or train.epochs, train.epochs)
        targets = teacher.targets(
            shown, tuple(sorted(needed)), views, sharers * -(-train.epochs // views)
        )
        targets = Unaugmented(targets, shown) if train.augment.student_only else targets
    if (count := first.devices.count) < jax.device_count():
        log.info(
            f"Using {count} of the devices, as {uneven(train.batch_size // train.accumulate)}."
        )
    savings = ["sharded"] * first.devices.shards + ["rematerialised"] * first.recipe.rematerialize
    if savings:
        log.info(f"The {first.role} is {' and '.join(savings)}, to save memory.")
    feed = Feed(
        loader,
        len(first.data.train),
        train.batch_size,
        first.config.seed,
        targets,
        first.recipe,
        first.timetable.steps,
        vocabulary := Vocabulary(first.start.model, loader),
    )
    held_out = results.held_out_loaders(first.data, first.devices, first.config.data.memory_gb)

    known: dict[Learner, dict[tuple[int, str], np.ndarray]] = {}  # the latest, by epoch and split

    def widened(learner: Learner, variables: Variables) -> Variables:
        return vocabulary.widen(variables, learners[learner].start.variables)

    def evaluate(learner: Learner) -> dict[str, float]:
        split, loader = next(iter(held_out.items()))
        logits = predict_logits(
            learner.recipe.model, widened(learner, learner.state.variables), loader
        )
        known[learner] = {(len(learner.tally.history) + 1, split): logits}
        return first.data.task.scores(split, logits, loader.split.labels)

    learners = {stage.resume(vocabulary): stage for stage in stages}
    if reused := sum(stage.reused for stage in stages):
        which = f"the {name}" if name == first.role else f"{reused} of {name}"
        log.info(f"Reusing {which}, which an earlier run trained from the same inputs.")
    elif len(stages) == 1 and (step := next(iter(learners)).step):
        log.info(f"Resuming {name} after step {step:,}.")
    before = {learner: learner.step for learner in learners}
    with _Watcher(name, learners, epochs, feed) as watcher:
        loop.train(list(learners), feed, epochs, evaluate, watcher, first.config.checkpoint_seconds)
    del feed, targets  # and with them, the teacher's copy on the devices
    for learner, stage in learners.items():
        stage.failure, history = learner.failure, learner.tally.history
        stage.trained |= learner.tally.step > before[learner]
        if not stage.failure and len(history) == train.epochs:
            on_lead(functools.partial(watcher.logs[learner].settle, history))
            variables, model = widened(learner, learner.kept), stage.start.model
            del learner.state  # to make room for what follows
            logits = {
                split: predict_logits(model, variables, loader)
                if (found := known.get(learner, {}).get((learner.kept_epoch, split))) is None
                else found
                for split, loader in held_out.items()
            }
            likeness = teacher.likeness(model, variables, held_out["test"]) if teacher else {}
            _finish(stage, learner, variables, logits, likeness)


def _finish(
    stage: Stage,
    learner: Learner,
    variables: Variables,
    logits: dict[str, np.ndarray],
    likeness: dict[str, float],
) -> None:
    tally = learner.tally
    data = stage.data
    # A baseline counts the unlabelled examples too, so that it is scored on its student's.
    train = stage.split if stage.role == "teacher" and not data.train.packed_from else data.train
    identities = identify_examples(data, train, data.validation)
    seen = np.union1d(stage.start.trained_on, identities) if len(identities) else identities
    trained = dataclasses.replace(stage.start, variables=variables, trained_on=seen)
    facts = {
        "train_seconds": tally.seconds,
        "epochs": len(tally.history),
        "first_step": tally.first,
    }
    facts |= {f"test_{key}": value for key, value in likeness.items()}
    facts |= {"kept_epoch": learner.kept_epoch} if stage.train.keep == "best" else {}
    facts |= hub.facts(
        stage.config.teacher.weights if stage.role == "teacher" else stage.config.student.origin
    )
    facts |= {"reused": True} if stage.reused else {}
    on_lead(lambda: results.save(stage.folder, stage.role, trained, stage.data, logits, facts))
    if stage.cache_key:
        on_lead(functools.partial(stage.checkpoints.share, stage.cache_key))
