"""What a run or a sweep would train, and roughly in how much memory."""

from collections.abc import Mapping

import jax
from rich import filesize

from kdjax import cache
from kdjax.backends.mesh import uneven
from kdjax.config.schema import LANGUAGE, Config
from kdjax.config.training import TrainConfig
from kdjax.errors import KdjaxError
from kdjax.formats import hub
from kdjax.formats.sketches import sketches
from kdjax.reporting.console import console
from kdjax.reporting.tables import print_cells
from kdjax.runs.conclusion import Conclusion
from kdjax.runs.contest import estimate_search_operations
from kdjax.runs.planner import Planner
from kdjax.runs.stage import Stage
from kdjax.training import memory
from kdjax.training.step import Recipe


def print_plan(
    planner: Planner,
    stages: Mapping[str, Stage],
    devices: int | None,
    conclusion: Conclusion,
) -> None:
    """Prints a row for each model.

    Args:
        planner: of the run or sweep.
        stages: by the name to show.
        devices: how many to plan for; by default those that it would use here.
        conclusion: of a student and a baseline like those that the verdict will compare.
    """
    cells = [["", "model", "parameters", "epochs", "steps", "rows a device", "memory a device", ""]]
    for setup in planner.setups.values():
        if setup.stage:
            cells.append(_row("teacher", setup.stage, devices))
        else:
            size = f"{setup.teacher.parameters:,}" if setup.teacher.parameters else "–"
            cells.append(["teacher", setup.teacher.name, size, *"––––", "given"])
    cells += [_row(name, stage, devices) for name, stage in stages.items()]
    print_cells(cells)

    if conclusion.baselines and conclusion.students[0].loss.uses_teacher:
        baseline = conclusion.baselines[0]
        training_count = estimate_search_operations(baseline) / baseline.operations
        cost = f"a search that takes about {training_count:.1f}× the student's steps"
        console().print(
            f"The verdict would be confirmed, starting with {cost}."
            if conclusion.budget
            else f"The verdict would stay unconfirmed; confirm=true starts with {cost}."
        )
    console().print(
        "Memory is an estimate from shapes. This was a dry run, so nothing was trained."
    )


def lacks_weights(config: Config) -> bool:
    """Whether it names a language model that is known only by its config.json."""
    found = map(hub.find, (config.teacher.weights, config.student.origin))
    return config.task == LANGUAGE and any(one and not one.has_weights_here for one in found)


def print_sizes(config: Config, devices: int | None) -> None:
    """The memory that a run of language models needs, with no weights, tokenizer or text."""
    teacher, student = sketches(config)
    taught = memory.Taught(teacher, config.teacher_precision)
    jobs = [("teacher", teacher, config.teacher.train, None)] * config.teacher.needs_training
    cells = [
        ["", "parameters", "rows a device", "arranged", "state", "working", "teacher", "a device"]
    ]
    for name, model, train, source in [*jobs, ("student", student, config.train, taught)]:
        rows = _rows(name, train, count := devices or jax.device_count())
        recipe = Recipe.of(model, train, config.loss.without_teacher())
        for way, shards in memory.ways(recipe, train, count):
            sizes = memory.footprint(way, train, source, count, shards)
            shown = map(filesize.decimal, (*sizes, sum(sizes)))
            cells.append(
                [name, f"{model.parameters:,}", f"{rows:,}", _arranged(way, shards), *shown]
            )
    print_cells(cells)
    console().print(
        f"The teacher has {teacher.parameters:,} parameters. A run takes each model's first row "
        "that fits.\nMemory is an estimate from config.json. No weights or data were read."
    )


def _row(name: str, stage: Stage, devices: int | None) -> list[str]:
    train, model, count = stage.train, stage.start.model, devices or stage.devices.count
    data = 0 if stage.loader().streams else memory.size_of(stage.split.source.examples)
    counts = model.parameters, train.epochs, stage.timetable.steps, _rows(name, train, count)
    sizes = {
        _arranged(way, shards): sum(memory.footprint(way, train, stage.taught, count, shards))
        for way, shards in memory.ways(stage.recipe, train, count)
    }
    shown = [
        f"{filesize.decimal(x + data)}{f' {way}' * (len(sizes) > 1)}" for way, x in sizes.items()
    ]
    return [name, model.name, *(f"{n:,}" for n in counts), "\n".join(shown), _status(stage)]


def _rows(name: str, train: TrainConfig, count: int) -> int:
    if (part := train.batch_size // train.accumulate) % count:
        raise KdjaxError(f"for the {name}, {uneven(part, count)}")
    return part // count


def _arranged(recipe: Recipe, shards: bool) -> str:
    return ("fsdp" if shards else "replicated") + ", rematerialised" * recipe.rematerialize


def _status(stage: Stage) -> str:
    if stage.is_finished:
        return "finished"
    if steps := stage.checkpoints.steps():
        return f"to resume after step {steps[0]:,}"
    return "to reuse" if stage.cache_key and cache.read(stage.cache_key) is not None else "to train"
