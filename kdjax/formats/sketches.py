"""A run's language models as shapes, from their config.json files alone."""

from typing import Any

import numpy as np

from kdjax import storage
from kdjax.config.schema import Config
from kdjax.data.preprocessing import Preprocessing
from kdjax.data.text.corpus import row_length
from kdjax.data.text.sequences import Sequences
from kdjax.errors import KdjaxError
from kdjax.formats import hub
from kdjax.formats.model_folder import read_description
from kdjax.models.catalogue import find_family
from kdjax.models.model import Model, build_model
from kdjax.tasks.language import LanguageModelling


def sketches(config: Config) -> tuple[Model, Model]:
    """The teacher and the student."""
    name, options, vocabulary = _described(str(config.teacher.weights))
    shape = 3, row_length(config.data, find_family(name).most_tokens(options))
    inputs = Sequences(shape=shape, vocabulary=vocabulary)
    steps = Preprocessing(inputs=inputs, shape=shape, mean=(0,), std=(1,))
    task = LanguageModelling(tuple(map(str, range(vocabulary))))
    teacher, section = build_model(name, options, steps, task), config.student
    if section.origin:
        name, options, _ = _described(section.origin)
    elif not section.from_teacher:
        name, options = str(section.model), {}
    student = build_model(name, options | section.options, steps, task)
    if cut := section.from_teacher:
        shapes, widths = student.module.shapes.params, student.output_shapes[1]
        _, options = student.family.cut(
            shapes, student.options, cut, lambda x: np.ones(widths[x][-1])
        )
        student = build_model(name, options, steps, task)
    return teacher, student


def _described(weights: str) -> tuple[str, dict[str, Any], int]:
    """The model's name, its options and the size of its vocabulary."""
    if not (repository := hub.find(weights)):
        own = read_description(storage.path(weights))
        return own.model, own.options, len(own.class_names)
    if not (repository.architecture and isinstance(repository.config.get("vocab_size"), int)):
        setting = repository.conversion.unsupported_setting or "no vocab_size"
        raise KdjaxError(
            f"{weights} is no built-in language model ({setting}); name a GPT-2, Llama or Qwen2"
        )
    return *repository.architecture, repository.config["vocab_size"]
