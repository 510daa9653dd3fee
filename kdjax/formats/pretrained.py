"""From a config's `teacher` or `student` section to a model, loaded or fresh."""

import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from kdjax.config.schema import ModelConfig, StudentConfig, TeacherConfig
from kdjax.data.dataset import Dataset
from kdjax.errors import KdjaxError, abridge
from kdjax.formats import model_folder, pytorch
from kdjax.formats.mapped import map_tensors
from kdjax.formats.saved_tensors import read_tensors
from kdjax.formats.stated import Stated, choose_preprocessing, locate
from kdjax.models.catalogue import same_model
from kdjax.models.cutting import cut_from
from kdjax.models.model import Model, build_model
from kdjax.models.predictor import Predictor
from kdjax.models.pure_module import Arrays, Variables
from kdjax.tasks import Task, key_of
from kdjax.tasks.class_labels import are_numbers
from kdjax.tasks.endings import Ending

log = logging.getLogger(__name__)


def prepare_predictor(config: ModelConfig, data: Dataset, seed: int, trains: bool) -> Predictor:
    """The model for this data. If it `trains`, a head for other classes is replaced."""
    return open_model(config, data, trains)(seed)


def open_model(
    config: ModelConfig, data: Dataset, trains: bool, own: Any = None
) -> Callable[[int], Predictor]:
    """Reads and checks a model once.

    Args:
        config: the `teacher` or `student` section.
        data: what the model must fit.
        trains: whether it will be trained, so that a head for other outputs may be replaced.
        own: the module, class or factory that `config.model` stands for, if one was passed.

    Returns:
        What gives its starting point for any seed.
    """
    if isinstance(config, StudentConfig) and config.from_teacher:
        whole = ModelConfig(
            **config.model_dump(exclude={"from_teacher"}) | {"weights": config.from_teacher.weights}
        )
        return cut_from(open_model(whole, data, trains), config.from_teacher, data)
    source, stated = locate(config, own, data.run_version)
    name, options = _architecture(config, stated)
    task, preprocessing = data.task, choose_preprocessing(config, stated, data)
    model = build_model(name, options, preprocessing, task, own)
    arrays: Arrays = {}
    if isinstance(source, Path):
        if stated.get("library") == "transformers":
            is_large = source.suffix == ".json" or (data.tokenizer and source.suffix != ".bin")
            saved = map_tensors(source) if is_large else read_tensors(source, lambda _: False)
            tensors = model.family.own_tensors(saved, options, len(task.names))
        else:
            tensors = pytorch.read_state_dict(source, model, config.weights_key)
        if "model" not in stated and (evident := model.family.options_in(name, tensors)):
            model = build_model(name, evident | options, preprocessing, task)
        arrays = pytorch.from_state_dict(tensors, model)
    elif source:
        arrays = source.variables.params | source.variables.buffers

    shapes = model.module.shapes
    fresh = list(shapes.params | shapes.buffers)
    if source and data.tokenizer:
        fresh = []
    elif source:
        axes = _head_axes(model, own)
        lacking = [name for name in model.family.under_the_head if name not in arrays]
        fresh = ([*lacking, *axes] if lacking else _unfit(arrays, shapes, axes)) if trains else []
        if not trains:
            _check_outputs(stated.get("task"), arrays, axes, task, str(config.weights))
        if not fresh:
            model = _as_trained(model, source, trains)
        else:
            log.info(f"Giving {config.weights} a new head for {len(task.names)} {task.noun}.")
            heads = tuple(part.rpartition(".")[0] + "." for part in fresh)
            arrays = {key: array for key, array in arrays.items() if not key.startswith(heads)}

    def variables(seed: int) -> Variables:
        if not source:
            return jax.device_get(model.module.init(seed))
        new = jax.device_get(model.module.init(seed)).params if fresh else {}
        return model_folder.fill(
            model, arrays | {part: new[part] for part in fresh}, str(config.weights)
        )

    if model.is_own_code:
        model = model.ending_in(_ending(model, variables(0), data) or model.ending)
    seen = {"trained_on": source.trained_on} if isinstance(source, Predictor) else {}

    def start(seed: int) -> Predictor:
        predictor = Predictor(model, variables(seed), **seen)
        for split in data.splits.values():
            predictor.check_vocabulary(split)
        return predictor

    return start


def _architecture(config: ModelConfig, stated: Stated) -> tuple[str, dict[str, Any]]:
    name, options = stated.get("model") or config.model, stated.get("options", {})
    if name is None:
        raise KdjaxError(f"{config.weights} does not say what model it is for; set `model`")
    is_same = config.model is None or same_model(config.model, name)
    if not isinstance(config, TeacherConfig):
        if not is_same:
            raise KdjaxError(
                f"student.model is {config.model}, but {config.weights} holds a {name}; "
                "set one of the two to null"
            )
        return name, options | config.options
    if not is_same:  # a config's teacher is often swapped by its weights alone
        log.info(f"The teacher is the {name} in {config.weights}, not a {config.model}.")
    return name, (config.options if is_same else {}) | options


def with_head(predictor: Predictor, task: Task, weight: np.ndarray, bias: np.ndarray) -> Predictor:
    """A built-in model with this linear head on its `pooled` feature."""
    model, (params, buffers) = predictor.model, predictor.variables
    head = {name: weight if params[name].ndim == 2 else bias for name in _head_axes(model, None)}
    model = dataclasses.replace(model, task=task, ending=task.own_ending)
    return dataclasses.replace(predictor, model=model, variables=Variables(params | head, buffers))


def _head_axes(model: Model, own: Any) -> dict[str, int]:
    """The head's parameters, and the axis of each that grows with the number of classes."""
    wider = dataclasses.replace(model.task, names=(*model.task.names, ""))
    try:
        grown = build_model(model.name, model.options, model.preprocessing, wider, own)
    except KdjaxError:  # a user's model with a fixed number of them
        return {}
    ours, theirs = model.module.shapes.params, grown.module.shapes.params
    return {
        name: int(np.argmax(np.not_equal(ours[name].shape, theirs[name].shape)))
        for name in ours
        if name in theirs and theirs[name].shape != ours[name].shape
    }


def _unfit(arrays: Arrays, shapes: Variables, head: dict[str, int]) -> list[str]:
    """The head's parameters, if the given one is missing or of another shape."""
    fits = all(name in arrays and arrays[name].shape == shapes.params[name].shape for name in head)
    return [] if fits else list(head)


def _check_outputs(
    theirs: Task | None, arrays: Arrays, head: dict[str, int], ours: Task, origin: str
) -> None:
    """A file of tensors knows only how many outputs it has."""
    counts = [arrays[name].shape[axis] for name, axis in head.items() if name in arrays]
    if head and not counts and arrays:
        raise KdjaxError(
            f"{origin} has no head ({abridge(head, 1)}); set teacher.finetune=head to fit one"
        )
    names = theirs.names if theirs else [*map(str, range(min(counts, default=len(ours.names))))]
    by_number = len(names) == len(ours.names) and (are_numbers(names) or are_numbers(ours.names))
    if key_of(theirs or ours) != key_of(ours) or not (
        by_number or sorted(names) == sorted(ours.names)
    ):
        raise KdjaxError(
            f"{origin} is for {len(names)} {(theirs or ours).noun} ({abridge(names)}) and the data "
            f"has {len(ours.names)} {ours.noun} ({abridge(ours.names)}); set teacher.finetune to "
            "head or true to train it on yours, or list its own in data.classes"
        )


def _as_trained(model: Model, source: Predictor | Path, trains: bool) -> Model:
    """A head that is kept keeps its scale and, in a teacher, the order of its outputs."""
    if isinstance(source, Path):
        return model.ending_in("logits")
    theirs, names = source.model.task, model.task.names
    if key_of(theirs) != key_of(model.task):
        return model
    if trains or sorted(theirs.names) != sorted(names):
        theirs = dataclasses.replace(theirs, names=names)
    model = model.ending_in(source.model.ending)
    return model if theirs == model.task else dataclasses.replace(model, task=theirs)


def _ending(model: Model, variables: Variables, data: Dataset) -> Ending | None:
    """Fresh weights can give small logits, but only probabilities stay in [0, 1] for any."""
    run = jax.jit(lambda variables, inputs: model.scores(variables, inputs)[0][0])
    inputs, random = data.train.sample(8), np.random.default_rng(0)
    if data.task.ending_of(scores := run(variables, inputs)) == "logits":
        return None
    shaken = jax.tree.map(
        lambda x: x + random.normal(size=x.shape).astype(x.dtype), variables.params
    )
    ending = data.task.ending_of(
        np.concatenate([scores, run(variables._replace(params=shaken), inputs)])
    )
    if ending == "logits":
        return None
    log.info(f"{model.name} ends in a {ending}, so its outputs are taken as probabilities.")
    return ending
