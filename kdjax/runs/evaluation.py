"""Scores a saved model on a data source."""

import dataclasses
import logging
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kdjax import storage
from kdjax.backends.compilation import keep_compilations_if_possible
from kdjax.backends.mesh import Devices
from kdjax.config.schema import DataConfig
from kdjax.data.dataset import Split
from kdjax.data.images.layout import split_named
from kdjax.data.loader import Loader
from kdjax.data.sources import open_split
from kdjax.data.text import corpus
from kdjax.data.text import version2 as text_version2
from kdjax.errors import KdjaxError, local_path
from kdjax.formats.model_folder import load
from kdjax.models.inference import predict_logits
from kdjax.models.predictor import Predictor
from kdjax.runs import version2

log = logging.getLogger(__name__)


class EvaluationData(NamedTuple):
    split: Split
    """Without the examples that the model is known to have been trained on."""
    left_out_count: int
    is_test: bool
    """If not, the split may hold training examples, and its scores are no test scores."""


def evaluate(
    model_folder: str, source: str, trust: str | None, encoding: str = "utf-8"
) -> dict[str, Any]:
    config = data_named(source).model_copy(update={"encoding": encoding})
    keep_compilations_if_possible()
    predictor = load(model_folder, trust=trust)
    modality, task = predictor.model.preprocessing.inputs, predictor.model.task
    split, left_out_count, is_test = read_evaluation_data(model_folder, predictor, config)
    devices = Devices.first().for_model("auto", 4 * predictor.model.parameters)
    loader = Loader(split, modality, devices, config.memory_gb)
    logits = predict_logits(predictor.model, predictor.variables, loader)
    scores: dict[str, Any] = task.scores("test", logits, split.labels)
    if not is_test:
        scores = {key.removeprefix("test_"): score for key, score in scores.items()}
    scores["examples"] = len(split)
    if left_out_count:
        scores["training_examples_left_out"] = left_out_count
    return scores


def data_named(source: str) -> DataConfig:
    if not source.strip():
        raise KdjaxError("--data is empty; name demo, tfds:NAME, a .npz or .csv file, or a folder")
    local_path(source)
    return DataConfig(source=source)


def read_evaluation_data(
    model_directory: str, predictor: Predictor, config: DataConfig
) -> EvaluationData:
    """Reads a source's test split, or else its validation split, or else its labelled examples."""
    steps = predictor.model.preprocessing
    if steps.inputs.is_sequence:
        config = config.model_copy(update={"sequence_length": steps.shape[1]})
        splits = corpus.read_corpus(config, steps.tokenizer).splits
        name = next(name for name in ("test", "validation", "train") if name in splits)
        split = dataclasses.replace(splits[name], is_held_out=name != "train")
    else:
        split = open_split(config, steps.inputs, predictor.model.task)

    if len(predictor.trained_on):
        is_seen, is_known = np.isin(split.identities, predictor.trained_on), True
    else:
        recorded = text_version2.convert_identities(split) if steps.inputs.is_sequence else split
        is_seen, is_known = version2.find_training_rows(storage.path(model_directory), recorded)
    if is_seen.all():
        raise KdjaxError(f"the model was trained on all of {split.origin}; give it other examples")
    is_named_so = split_named(Path(config.source).stem) in ("test", "validation")
    is_test = is_known or split.is_held_out or is_named_so
    if not is_test:
        log.warning(
            f"{config.source} has no test split and may include the model's training examples, "
            "which cannot be recognised here, so these are no test scores. Evaluate the model in "
            "its run's directory, or give a source that has a test split."
        )

    split = split.subset(~is_seen)
    predictor.check_vocabulary(split)
    if steps.inputs.is_sequence:
        split = corpus.packed(split, steps.tokenizer, steps.shape[1])
    return EvaluationData(split, int(is_seen.sum()), is_test)
