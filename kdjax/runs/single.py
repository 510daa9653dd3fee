"""One run: teacher, student, baseline, verdict."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from kdjax.backends.compilation import keep_compilations
from kdjax.backends.hosts import on_lead
from kdjax.config.loading import ConfigSource, override, parse_override, to_yaml
from kdjax.config.schema import Config
from kdjax.reporting.console import showing_notices
from kdjax.runs import dry_run
from kdjax.runs.conclusion import Conclusion
from kdjax.runs.given import take_objects
from kdjax.runs.members import baseline_of
from kdjax.runs.planner import Planner
from kdjax.runs.summary import Summary
from kdjax.runs.together import train_alone


def distill(
    config: ConfigSource | None = None, overrides: Iterable[str] = (), **sections: Any
) -> Summary:
    """Does what `python -m kdjax.train` does.

    It continues a run that was cut short and does not repeat one that finished. It turns on JAX's
    persistent compilation cache if that is not set up.

    Args:
        config: a YAML file, the name of a bundled config, a mapping or a `Config`.
        overrides: strings such as `loss.temperature=2`, which are applied last.
        sections: top-level keys of a config, which replace its own. Three also take objects.
            `data`: a source, a data frame, or a dict of `x_train`, `y_train` and so on.
            `teacher`: a trained Flax or PyTorch module, anything with `predict_proba`, a `weights`
            string, or a Flax class or built-in name to train first.
            `student`: a Flax module, class or factory, or a built-in name.

    Returns:
        What summary.json holds, by role.

    Raises:
        KdjaxError: for bad input, before any training.
    """
    plain, given = take_objects(sections)
    changes = [*plain.items(), *map(parse_override, overrides)]
    planner = Planner(
        override({"workdir": _unused_workdir()} if config is None else config, changes), given
    )
    config, folder = planner.config, planner.folder
    keep_compilations()
    with showing_notices():
        conclusion = _plan(planner)
        setup, (student,) = conclusion.setup, conclusion.students
        pages = []
        with folder.locked():
            folder.claim("run", config, setup.inputs | student.inputs, planner.version)
            teacher = setup.ready()
            # The config's own baseline waits for a tuned one to replace it, unless it has begun.
            begun = [stage for stage in conclusion.baselines if stage.checkpoints.steps()]
            for stage in student, *begun:
                train_alone(stage, teacher)
            finished = [stage for stage in (student, *conclusion.baselines) if stage.is_finished]
            search = conclusion.confirm(finished)
            if not config.baseline:
                conclusion.baselines = [x for x in conclusion.baselines if x.is_finished]
            for stage in conclusion.baselines:
                train_alone(stage, teacher)
            on_lead(lambda: pages.append(conclusion.publish(search, student, to_yaml(config))))
            trust = student.start.model.name if given.student is None else given.student
            return Summary(folder.summary(), folder.path, next(iter(pages), None), trust)


def show_plan(config: Config, devices: int | None) -> None:
    """Checks a run, and prints what it would do on this many devices."""
    with showing_notices():
        if dry_run.lacks_weights(config):
            return dry_run.print_sizes(config, devices)
        conclusion = _plan(planner := Planner(config))
        inputs = conclusion.setup.inputs | conclusion.students[0].inputs
        planner.folder.check("run", planner.config, inputs)
        stages = {one.role: one for one in [*conclusion.students, *conclusion.baselines]}
        dry_run.print_plan(planner, stages, devices, conclusion)


def _plan(planner: Planner) -> Conclusion:
    config = planner.config
    setup = planner.setup(config, planner.folder.path)
    student, baselines = planner.stage("student", config, setup), []
    has_labels = student.data.train.labelled.any()
    if has_labels and (config.baseline or planner.folder.has_finished("baseline")):
        baseline = planner.stage("baseline", baseline_of(config, student.data), setup)
        is_tuned = "member" in planner.folder.summary().get("baseline", {})
        baselines = [baseline] if config.baseline or baseline.is_finished or is_tuned else []
    return Conclusion(planner, setup, [student], baselines)


def _unused_workdir() -> str:
    names = (f"runs/run-{number}" for number in itertools.count(1))
    return next(name for name in names if not Path(name).exists())
