"""From a config's `teacher` section to a teacher that is trained already."""

import dataclasses
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kdjax import storage
from kdjax.config.loss import LossConfig
from kdjax.config.schema import RUN_FORMAT_VERSION, DataConfig, TeacherConfig
from kdjax.config.training import TrainConfig
from kdjax.data.dataset import Dataset
from kdjax.errors import KdjaxError
from kdjax.formats import hub
from kdjax.formats.model_folder import read_description
from kdjax.formats.pretrained import prepare_predictor
from kdjax.formats.saved_head import SavedHead
from kdjax.models.predictor import Predictor
from kdjax.models.pure_module import has_weights
from kdjax.teachers.file import LogitsFile
from kdjax.teachers.headed import HeadedTeacher
from kdjax.teachers.language import LanguageTeacher
from kdjax.teachers.live import Ensemble, FlaxTeacher
from kdjax.teachers.objects import Estimator, FlaxObject
from kdjax.teachers.teacher import ModelTeacher, Teacher

log = logging.getLogger(__name__)

FINE_TUNING = TrainConfig(
    epochs="auto",
    batch_size=32,
    learning_rate=1e-4,
    schedule="linear",
    warmup_steps=50,
    clip_norm=1,
)


def open_teacher(
    section: TeacherConfig,
    data: Dataset,
    precision: str,
    given: Any,
    frame: Callable[[Any], Any],
    loss: LossConfig,
) -> Teacher:
    """Opens a teacher that needs no training.

    Args:
        section: which teacher.
        data: what it will be given, and the task that its outputs must fit.
        precision: of its arithmetic, unless the section says.
        given: the object that the section stands for, if any.
        frame: puts an array in the container that the user's own inputs came in.
        loss: for the weights of the labels, if a head is fitted to them.

    Returns:
        A teacher whose outputs are in the order of the data's.
    """
    if section.logits:
        return LogitsFile(Path(section.logits), data, section.classes)
    teacher = (
        _open_object(section, data, precision, given, frame)
        if section.is_object
        else _open_model(section, data, precision)
    )
    if not section.fits_head:
        return teacher
    weights = data.task.label_weights(loss, data.train.labels[data.train.labelled])
    return HeadedTeacher(teacher, section.head_on, data, weights)


def trained_here(predictor: Predictor, section: TeacherConfig, precision: str) -> FlaxTeacher:
    """For a model whose outputs are in the data's order."""
    if predictor.model.family.predicts_tokens:
        return LanguageTeacher(predictor, precision, section.top_k)
    return FlaxTeacher(predictor, precision)


def may_run_in_torch(section: TeacherConfig) -> bool:
    # The run's version is not known yet, so an adapter beside a whole model is left unopened.
    repository = hub.locate_repository(section.weights)
    if repository and not repository.file("config.json"):
        repository = hub.find(section.weights)
    if section.runs_in_torch or section.is_object or (repository and not repository.architecture):
        return True
    return any(map(may_run_in_torch, section.ensemble))


def with_needed_training(
    section: TeacherConfig, run_version: int = RUN_FORMAT_VERSION
) -> TeacherConfig:
    """A text encoder that has no head is of no use until it is fine-tuned, so it is."""
    repository = None if section.finetune else hub.find(section.weights, run_version)
    if not (repository and repository.reads_text):
        return section
    # Another task's head is replaced only if teacher.finetune says so.
    if repository.is_for("ForSequenceClassification") or repository.head.unsupported_class:
        return section
    train = FINE_TUNING if section.train == TrainConfig() else section.train
    return section.model_copy(update={"finetune": True, "train": train})


def as_the_teacher_names_them(data: DataConfig, section: TeacherConfig) -> DataConfig | None:
    """With the classes that a trained teacher says it has, if it does."""
    names, task_key = section.classes, None
    if section.weights and not section.finetune:
        repository = hub.find(section.weights, data.run_version)
        if repository:
            names, task_key = names or repository.output_names, repository.head.task_key
        elif storage.path(section.weights).is_dir():
            description = read_description(storage.path(section.weights))
            names, task_key = names or tuple(description.class_names), description.task
    if task_key:
        check_task_needs_no_labels(task_key, f"teacher.weights={section.weights}")
    return data.model_copy(update={"classes": names}) if names else None


def check_task_needs_no_labels(task_key: str, origin: str) -> None:
    """Raises a KdjaxError unless the teacher's predictions can stand in for the test labels."""
    if task_key != "classification":
        raise KdjaxError(
            f"{origin} is for task={task_key}, and data.source has no labelled test examples, "
            f"which that task needs; add some, and set task={task_key}"
        )


def _open_object(
    section: TeacherConfig, data: Dataset, precision: str, given: Any, frame: Callable[[Any], Any]
) -> ModelTeacher:
    if given is None:
        raise KdjaxError(
            "this config's teacher was passed from Python; pass it to kdjax.distill again"
        )
    if isinstance(given, Predictor):
        given.model.preprocessing.inputs.check_suits(data.modality, data.sample, "the teacher")
        steps = data.modality.adapt_preprocessing(given.model.preprocessing)
        if steps is not given.model.preprocessing:
            model = dataclasses.replace(given.model, preprocessing=steps)
            given = dataclasses.replace(given, model=model)
        if given.model.preprocessing.inputs.shape != data.modality.shape:
            shapes = given.model.preprocessing.inputs.shape, data.modality.shape
            raise KdjaxError(
                "the teacher takes {} examples, not {}; pass its folder".format(*shapes)
            )
        if not section.fits_head and data.run_version >= 3:
            head = SavedHead.from_task("the teacher", given.model.task)
            classes = head.match_teacher_outputs(data.task, section.classes)
            section = section.model_copy(update={"classes": classes})
        return _from_predictor(given, section, data, section.precision or precision)
    if has_weights(given):
        return FlaxObject(section, data, given)
    if "torch" in sys.modules and isinstance(given, sys.modules["torch"].nn.Module):
        from kdjax.teachers.pytorch import TorchTeacher

        return TorchTeacher(section, data, section.precision or precision, given)
    return Estimator(section, data, given, frame)


def _open_model(section: TeacherConfig, data: Dataset, precision: str) -> ModelTeacher:
    precision = section.precision or precision
    if section.ensemble:
        members = [
            one.model_copy(update={"classes": one.classes or section.classes})
            for one in section.ensemble
        ]
        return Ensemble([_open_model(member, data, precision) for member in members])
    if section.runs_in_torch:
        from kdjax.teachers.pytorch import TorchTeacher  # imports PyTorch

        return TorchTeacher(section, data, precision)
    if section.is_onnx:
        from kdjax.teachers.onnx_file import OnnxTeacher  # needs an extra

        return OnnxTeacher(section, data)
    repository = hub.find(section.weights, data.run_version)
    if repository and not data.modality.is_sequence:
        # A model for another kind of input is refused below for that, which no new head mends.
        suits_inputs = not repository.architecture or (
            repository.reads_text == data.modality.is_tokenised
        )
        if suits_inputs and not section.fits_head:
            classes = repository.match_teacher_outputs(data.task, section.classes)
            section = section.model_copy(update={"classes": classes})
        if not repository.architecture:
            log.info(
                f"{repository.location} is not built in "
                f"({repository.conversion.unsupported_setting}), so {repository.library} runs it."
            )
            from kdjax.teachers.libraries import load_module, load_text_module
            from kdjax.teachers.pytorch import TorchTeacher

            section = section.model_copy(update={"model": repository.name})
            module = (
                load_text_module(repository, section.max_tokens)
                if data.modality.is_tokenised
                else load_module(repository)
            )
            stated = None if data.modality.is_tokenised else repository.preprocessing
            return TorchTeacher(section, data, precision, module, stated)
    predictor = prepare_predictor(section, data, seed=0, trains=section.fits_head)
    return _from_predictor(predictor, section, data, precision)


def _from_predictor(
    predictor: Predictor, section: TeacherConfig, data: Dataset, precision: str
) -> FlaxTeacher:
    if section.fits_head or data.modality.is_sequence:
        return trained_here(predictor, section, precision)
    order = data.task.order_of(section.classes or predictor.class_names)
    if section.classes:  # so that its copy in the run's folder names its outputs rightly
        task = dataclasses.replace(predictor.model.task, names=section.classes)
        predictor = dataclasses.replace(
            predictor, model=dataclasses.replace(predictor.model, task=task)
        )
    return FlaxTeacher(predictor, precision, order)
