"""Model folders: model.safetensors, model.json and, for texts, a tokenizer."""

import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import pydantic
import safetensors.numpy

from kdjax import plugins, storage
from kdjax.behaviour import agree
from kdjax.config.loading import describe
from kdjax.data.images.files import SIXTEEN_BITS
from kdjax.data.images.pixels import Pixels
from kdjax.data.preprocessing import Preprocessing
from kdjax.errors import KdjaxError, abridge, first_line
from kdjax.formats import training_record
from kdjax.formats.mapped import map_tensors
from kdjax.formats.tokenizer_files import load_saved_tokenizer, save_tokenizer
from kdjax.models.catalogue import name_in_version_1
from kdjax.models.model import Model, build_model
from kdjax.models.predictor import Predictor
from kdjax.models.pure_module import Arrays, Variables
from kdjax.tasks import find_task, key_of
from kdjax.tasks.endings import Ending

FORMAT_VERSION = 3
VERSION_2_RECORD = "trained_on.npy"


class Description(pydantic.BaseModel):
    """What model.json holds."""

    format_version: int
    model: str
    options: dict[str, Any]
    preprocessing: Preprocessing
    class_names: list[str] = pydantic.Field(min_length=1)
    task: str = "classification"
    task_options: dict[str, tuple[float, ...]] = {}
    ending: Ending = "logits"
    probe_logits: list[float] = []
    """For a user's own code: what it gave on made-up inputs, so that a change to it is seen."""
    training_record: str | None = pydantic.Field(None, pattern="^[0-9a-f]{32}$")
    """Names the file in its run's directory that identifies its training examples."""


def save(predictor: Predictor, folder: Path) -> None:
    model, (params, buffers) = predictor.model, predictor.variables
    description = Description(
        format_version=FORMAT_VERSION,
        model=model.name,
        options=model.options,
        preprocessing=model.preprocessing,
        class_names=predictor.class_names,
        task=key_of(model.task),
        task_options={key: x for key, x in vars(model.task).items() if key != "names"},
        ending=model.ending,
        probe_logits=[value for behaviour in predictor.code for value in behaviour.values],
        training_record=training_record.compute_digest(predictor.trained_on),
    )
    with storage.atomic(folder) as scratch:
        storage.write_json(scratch / "model.json", description.model_dump(mode="json"))
        write_safetensors(params | buffers, scratch / "model.safetensors")
        if tokenizer := model.preprocessing.tokenizer:
            save_tokenizer(tokenizer, scratch)
    storage.remove(folder / VERSION_2_RECORD)  # of a model that this one replaces


def load(model_folder: str | os.PathLike[str], *, trust: Any = None) -> Predictor:
    """Opens a model folder.

    Nothing in the folder is run.

    Args:
        model_folder: such as `runs/quickstart/student`.
        trust: needed if the model is someone's own code. Either the `package.module:factory` that
            the folder names, which is then imported, or that class, factory or module itself.

    Returns:
        A callable from a batch of raw inputs to logits, or for regression to predicted values.
    """
    predictor, code_changed = read(storage.path(model_folder), trust)
    if code_changed:
        raise KdjaxError(
            f"{predictor.model.name} no longer computes what it did when {model_folder} was "
            "trained; restore its code, or train again in another workdir"
        )
    return predictor


def read(folder: Path, trust: Any) -> tuple[Predictor, bool]:
    """The predictor, and whether its own code has changed since it was saved."""
    description = read_description(folder)
    trained_on = training_record.read(folder, description.training_record)
    folder = storage.local_copy(folder)
    if description.format_version < 3 and description.preprocessing.inputs.is_image:
        trained_on = training_record.read_identities(folder / VERSION_2_RECORD)
    is_own_code = plugins.is_import_path(description.model)
    own = trust if is_own_code and not isinstance(trust, str) else None
    if is_own_code and own is None and description.model != trust:
        raise KdjaxError(
            f"{folder} needs the code of {description.model!r}; if you trust it, give that name "
            "as --trust, as trust= in kdjax.load, or as `model` in the config"
        )
    try:
        task = find_task(description.task)(
            tuple(description.class_names), **description.task_options
        )
    except TypeError as error:
        raise KdjaxError(f"{folder / 'model.json'} is damaged; restore a copy") from error
    name, options, steps = description.model, description.options, description.preprocessing
    if steps.inputs.is_tokenised or steps.inputs.is_sequence:
        tokenizer = load_saved_tokenizer(folder, name, options, len(task.names))
        steps = steps.model_copy(update={"tokenizer": tokenizer})
    model = build_model(name, options, steps, task, own)
    file = folder / "model.safetensors"
    arrays = map_tensors(file) if model.family.predicts_tokens else read_safetensors(file)
    variables = fill(model, arrays, str(file))
    predictor = Predictor(model.ending_in(description.ending), variables, trained_on)
    saved = description.probe_logits
    return predictor, bool(saved) and not all(agree(saved, one.values) for one in predictor.code)


def read_description(folder: Path) -> Description:
    path = folder / "model.json"
    if not path.is_file():
        hint = folder / "student" if (folder / "student").is_dir() else "a run's student/"
        raise KdjaxError(f"{folder} is not a model folder, as it has no model.json; try {hint}")
    record = storage.read_json(path)
    storage.check_version(record, FORMAT_VERSION, path)
    try:
        description = Description.model_validate(record)
    except pydantic.ValidationError as error:
        raise KdjaxError(f"{path} is damaged ({describe(error)}); restore a copy") from error
    return _from_version_1(description) if description.format_version == 1 else description


def _from_version_1(description: Description) -> Description:
    steps = description.preprocessing
    inputs = steps.inputs
    if isinstance(inputs, Pixels):
        inputs = inputs.model_copy(update={"file_range": SIXTEEN_BITS})  # it knew no other
    changes = {
        "model": name_in_version_1(description.model),
        "preprocessing": steps.model_copy(update={"inputs": inputs}),
    }
    return description.model_copy(update=changes)


def write_safetensors(arrays: Arrays, path: Path, **metadata: str) -> None:
    """Beside a JSON file, whose permissions it gets, as the library's would be private."""
    whole = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    try:
        safetensors.numpy.save_file(whole, path, metadata or None)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {first_line(error)}") from error
    shutil.copymode(next(path.parent.glob("*.json")), path)


def read_safetensors(path: Path) -> Arrays:
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, OSError) as error:
        raise KdjaxError(f"cannot read {path} ({first_line(error)}); copy it again") from error


def fill(model: Model, arrays: Arrays, origin: str) -> Variables:
    """The model's variables from `arrays`, which must hold each of them and nothing else."""
    shapes = model.module.shapes
    wanted = shapes.params | shapes.buffers
    check_fit(wanted, arrays, origin)
    if not model.family.predicts_tokens:  # whose arrays are converted part by part, when placed
        arrays = {name: np.asarray(arrays[name], wanted[name].dtype) for name in wanted}
    return Variables(*({name: arrays[name] for name in part} for part in shapes))


def check_fit(wanted: Arrays, arrays: Arrays, origin: str) -> None:
    problems = {
        "lacks": [name for name in wanted if name not in arrays],
        "has no place in the model for": [name for name in arrays if name not in wanted],
        "has the wrong shape for": [
            f"{name} ({array.shape}, not {wanted[name].shape})"
            for name, array in arrays.items()
            if name in wanted and array.shape != wanted[name].shape
        ],
        "has NaN in": [name for name, array in arrays.items() if np.isnan(array).any()],
    }
    if found := [f"{problem} {abridge(names, 3)}" for problem, names in problems.items() if names]:
        raise KdjaxError(f"{origin} {' and '.join(found)}; check the model's name and options")
