"""Export to a directory that transformers loads as its own."""

import logging
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from kdjax import storage
from kdjax.data.text.tokenizer import Tokenizer
from kdjax.errors import KdjaxError
from kdjax.formats.model_folder import write_safetensors
from kdjax.formats.tokenizer_files import TOKEN_ID_KEYS
from kdjax.models.predictor import Predictor
from kdjax.tasks import key_of

log = logging.getLogger(__name__)

MAX_PADDING_ROWS = 2**17
_PROBLEMS = {
    "classification": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


def write_folder(predictor: Predictor, path: Path) -> None:
    tokenizer = predictor.model.preprocessing.tokenizer
    if not tokenizer:
        raise KdjaxError("--format huggingface is for models that read text; use onnx or torch")
    with storage.atomic(path) as scratch:
        if tokenizer.is_causal:
            _write_language_model(predictor, tokenizer, scratch)
        else:
            _write_classifier(predictor, tokenizer, scratch)


def _write_classifier(predictor: Predictor, tokenizer: Tokenizer, directory: Path) -> None:
    model, params = predictor.model, dict(predictor.variables.params)
    _fold_scale(predictor, params)
    tensors, config = model.family.to_transformers(params, model.options)
    config |= {
        "id2label": dict(enumerate(predictor.class_names)),
        "label2id": {name: index for index, name in enumerate(predictor.class_names)},
        "problem_type": _PROBLEMS[key_of(model.task)],
    }
    input_names = ["input_ids", "attention_mask"]
    if model.options["types"] > 1 and not tokenizer.omits_token_types:
        input_names.insert(1, "token_type_ids")
    storage.write_json(directory / "config.json", config)
    write_safetensors(tensors, directory / "model.safetensors", format="pt")
    tokenizer.save(directory, model_input_names=input_names)


def _write_language_model(predictor: Predictor, tokenizer: Tokenizer, directory: Path) -> None:
    model, params = predictor.model, dict(predictor.variables.params)
    settings = tokenizer.export_settings
    for name in params.keys() & {"words.weight", "head.weight"}:
        params[name] = _pad_rows(params[name], settings.vocab_size, tokenizer.origin)
    tensors, config = model.family.to_transformers(params, model.options)

    dtype = settings.dtype
    largest_weight = max(float(np.abs(tensor).max()) for tensor in tensors.values())
    if largest_weight > float(jnp.finfo(dtype).max):
        log.warning(f"Exporting in float32: a weight of {largest_weight:g} overflows {dtype}.")
        dtype = "float32"
    tensors = {name: np.asarray(tensor, jnp.dtype(dtype)) for name, tensor in tensors.items()}

    token_ids = {key: tokenizer.ids.get(key) for key in TOKEN_ID_KEYS} | settings.token_ids
    generation_config = token_ids | settings.generation_config
    for content in token_ids, generation_config:
        content["eos_token_id"] = _add_stop_token(
            content["eos_token_id"], tokenizer.ids["eos_token_id"]
        )
    # transformers before version 5 reads `torch_dtype`.
    config |= token_ids | {"dtype": dtype, "torch_dtype": dtype}
    storage.write_json(directory / "config.json", config)
    storage.write_json(directory / "generation_config.json", generation_config)
    write_safetensors(tensors, directory / "model.safetensors", format="pt")
    tokenizer.save(directory, model_input_names=["input_ids", "attention_mask"])


def _add_stop_token(stop_ids: Any, eos_token_id: int) -> int | list[int]:
    """Training texts end in the tokenizer's EOS, so generation must stop at it too."""
    if stop_ids is None or stop_ids == eos_token_id:
        return eos_token_id
    stop_ids = stop_ids if isinstance(stop_ids, list) else [stop_ids]
    return stop_ids if eos_token_id in stop_ids else [*stop_ids, eos_token_id]


def _pad_rows(table: np.ndarray, vocab_size: int, origin: str) -> np.ndarray:
    """Restores the teacher's `vocab_size`, which its draft model must share.

    A padding row is the mean row, and so has the mean logit. A row of zeros could have the largest.
    """
    padding_count = vocab_size - len(table)
    if padding_count <= 0:
        return table
    if padding_count > MAX_PADDING_ROWS:
        raise KdjaxError(
            f"vocab_size={vocab_size:,} of {origin} exceeds its {len(table):,} tokens by more than "
            f"{MAX_PADDING_ROWS:,}; correct it in export.json"
        )
    table = np.asarray(table, np.float32)
    return np.concatenate([table, np.tile(table.mean(0), (padding_count, 1))])


def _fold_scale(predictor: Predictor, params: dict[str, np.ndarray]) -> None:
    """A head that gives standardised numbers is made to give the numbers themselves."""
    model = predictor.model
    ends = np.array([[0], [1]], np.float32).repeat(len(model.task.names), 1)
    shift, one = model.task.outputs_from(ends, model.ending)
    params["head.weight"] = params["head.weight"] * (one - shift)[:, None]
    params["head.bias"] = params["head.bias"] * (one - shift) + shift
