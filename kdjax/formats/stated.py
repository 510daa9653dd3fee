"""What a source of weights says of its model, and the preprocessing that follows from it."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import pydantic

from kdjax import storage
from kdjax.config.loading import describe
from kdjax.config.schema import RUN_FORMAT_VERSION, ModelConfig
from kdjax.data.dataset import Dataset
from kdjax.data.preprocessing import Preprocessing
from kdjax.data.text.tokenizer import Tokenizer
from kdjax.errors import KdjaxError, quoted
from kdjax.formats import hub, model_folder
from kdjax.formats.tokenizer_files import load_pretrained_tokenizer
from kdjax.models.predictor import Predictor

log = logging.getLogger(__name__)

Stated = dict[str, Any]
"""What a source of weights says of its model: name, options, preprocessing and task."""


def choose_preprocessing(config: ModelConfig, stated: Stated, data: Dataset) -> Preprocessing:
    """The config's word comes first, then that of the weights' source, then the data's."""
    spec = data.modality
    origin = str(config.weights or config.model)
    tokenizer = stated.get("tokenizer")
    if data.tokenizer:
        shared = data.tokenizer
        if config.weights:
            shared = _share_tokenizer(tokenizer, data.tokenizer, origin)
        return Preprocessing(inputs=spec, shape=spec.shape, mean=(0,), std=(1,), tokenizer=shared)
    if tokenizer and tokenizer.is_causal:
        raise KdjaxError(f"{origin} is a language model; set task: language_model")
    if "inputs" in stated:
        stated["inputs"].check_suits(data.modality, data.train.sample(128), origin)
        fields = {name: stated[name] for name in Preprocessing.model_fields}
        trained_steps = Preprocessing.model_construct(**fields)
        adapted_steps = spec.adapt_preprocessing(trained_steps)
        if adapted_steps is not trained_steps:
            spec, stated = adapted_steps.inputs, stated | dict(adapted_steps)
    mean, std = config.mean or stated.get("mean"), config.std or stated.get("std")
    if (config.mean or config.std) and data.may_be_flattened and data.train.sample(128).max() > 1:
        raise KdjaxError(
            f"the mean and std of {origin} are for values from 0 to 1 if the data are flattened "
            "images, and for raw values if they are a table; set data.kind to pixels or numbers"
        )
    if stated.get("foreign") and not (mean and std) and spec.is_normalised:
        raise KdjaxError(
            f"{origin} does not say how its inputs were normalised; set "
            "`mean` and `std` beside it (0 and 1 if they were only scaled to [0, 1])"
        )
    if not (mean and std):
        mean, std = mean or data.statistics[0], std or data.statistics[1]
    shape = stated.get("shape", spec.model_shape)
    if spec.is_image and "shape" not in stated and len(mean) == 3:  # a model for colour images
        shape = (*shape[:2], 3)
    if config.input_size:
        shape = (*config.input_size, shape[-1])
    interpolation = stated.get("interpolation", "bilinear")
    if spec.is_tokenised != bool(tokenizer):
        raise KdjaxError(
            f"{origin} {'reads' if tokenizer else 'does not read'} text, and the data was read as "
            f"{spec.kind}; give other `weights`, or set data.kind or data.inputs"
        )
    tokenizer = tokenizer and tokenizer.cut_to(config.max_tokens)
    try:
        return Preprocessing(
            inputs=spec,
            shape=shape,
            mean=mean,
            std=std,
            interpolation=interpolation,
            tokenizer=tokenizer,
        )
    except pydantic.ValidationError as error:
        raise KdjaxError(f"{origin}: {describe(error)}") from error


def locate(
    config: ModelConfig, own: Any, run_version: int
) -> tuple[Predictor | Path | None, Stated]:
    """A model folder's predictor or a file of tensors, and what is stated with it."""
    if config.weights is None:
        return None, {}
    if repository := hub.find(config.weights, run_version):
        if not repository.architecture:
            raise KdjaxError(
                f"{config.weights} is none of the built-in architectures "
                f"({repository.conversion.unsupported_setting}), so it cannot be trained "
                "here; it can teach as it is, or with teacher.finetune=head"
            )
        name, options = repository.architecture
        stated: Stated = {"model": name, "options": options, "library": repository.library}
        if not (repository.reads_text or repository.predicts_tokens):
            return repository.weights(), repository.preprocessing | stated
        tokenizer = load_pretrained_tokenizer(repository, run_version)
        return repository.weights(), stated | {"tokenizer": tokenizer}
    path = storage.path(config.weights)
    if path.name == "model.safetensors" and (path.parent / "model.json").exists():
        path = path.parent
    if not (path.is_dir() or storage.in_bucket(path)):
        return path, {"foreign": True}
    loaded, code_changed = model_folder.read(path, config.model if own is None else own)
    if code_changed:  # it is scored afresh, and the change may be a mend
        log.warning(f"The code of {config.model} has changed since {path} was trained.")
    model = loaded.model
    stated = {"model": model.name, "options": model.options, "task": model.task}
    return loaded, stated | dict(model.preprocessing)


def language_tokenizer(weights: str, run_version: int = RUN_FORMAT_VERSION) -> Tokenizer:
    """That of the language model in a config's `weights`, which need not be fetched for it."""
    tokenizer: Tokenizer | None = None
    if not (repository := hub.find(weights, run_version)):
        tokenizer = model_folder.load(weights).model.preprocessing.tokenizer
    elif repository.architecture and repository.predicts_tokens:
        tokenizer = load_pretrained_tokenizer(repository, run_version)
    if tokenizer is None or not tokenizer.is_causal:
        setting = repository.conversion.unsupported_setting if repository else ""
        origin = f"{weights}, with {setting}," if setting else weights
        raise KdjaxError(
            f"{origin} is no language model that is built in; name a GPT-2, Llama, SmolLM or "
            "Qwen2 that is not quantised and has plain or llama3 rotary positions"
        )
    return tokenizer


def _share_tokenizer(own: Tokenizer | None, shared: Tokenizer, origin: str) -> Tokenizer:
    """Returns the teacher's tokenizer for a checkpoint, which keeps only its own dtype.

    Logits are compared id by id, so the two must have the same tokens.
    """
    if own is None or not own.is_causal:
        raise KdjaxError(f"{origin} is no language model; give other `weights`")
    if own.tokens != shared.tokens:
        pairs = enumerate(zip((*own.tokens, None), (*shared.tokens, None), strict=False))
        index, (ours, theirs) = next((n, pair) for n, pair in pairs if pair[0] != pair[1])
        raise KdjaxError(
            f"token {index:,} is {quoted(ours)} for {origin} and {quoted(theirs)} for "
            f"{shared.origin}; choose models with one tokenizer, or use student.from_teacher"
        )
    settings = shared.export_settings.model_copy(update={"dtype": own.export_settings.dtype})
    return dataclasses.replace(shared, export_settings=settings)
