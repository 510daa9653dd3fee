"""LoRA adapters (Hu et al., 2022) as PEFT saves them, merged into their base model's weights."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from kdjax.errors import KdjaxError, quoted
from kdjax.formats.config_limits import read_config_file
from kdjax.formats.repository import Repository
from kdjax.formats.saved_tensors import read_tensors
from kdjax.models.families import family_of
from kdjax.models.pure_module import Arrays

CONFIG_FILENAME = "adapter_config.json"
# These are applied here, are evident from the tensors, or matter only in training. Any other
# field that is set selects a variant of LoRA, so a variant that PEFT adds later is refused too.
_SUPPORTED_FIELDS = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "auto_mapping"),
    *("lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("r", "rank_pattern", "bias", "fan_in_fan_out", "modules_to_save", "target_modules"),
    *("exclude_modules", "layers_to_transform", "layers_pattern"),
    *("lora_dropout", "eva_config", "inference_mode", "peft_version", "runtime_config"),
    *("megatron_core", "qalora_group_size"),  # never empty, and used only by other fields
}
# The others, such as PiSSA, also change the base weights.
_SUPPORTED_INITIALIZERS = True, False, "gaussian", "eva", "orthogonal"
_CLASS_SUFFIX_BY_TASK_TYPE = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "CAUSAL_LM": "ForCausalLM",
    "FEATURE_EXTRACTION": "Model",
}
# An adapter that has a tokenizer takes only these from its base model.
_MODEL_FILENAMES = (
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
)
_FACTOR_KEY = re.compile(r"(?P<layer>.+)\.lora_(?P<embedding>embedding_)?[AB](\.weight)?")
_CLASSIFIER_KEY = re.compile(r"(classifier(\.out_proj|\.1)?|score)\.weight")
_TOKEN_TABLE_KEY = re.compile(r".*\b(embed_tokens|wte|word_embeddings)(\.base_layer)?\.weight")
_TIED_LAYER = re.compile(r"\b(embed_tokens|wte|lm_head)\.")
_MERGE_ADVICE = "merge it with PEFT's merge_and_unload(), and give the saved model as `weights`"


def read_adapter_config(path: Path) -> dict[str, Any]:
    """Reads adapter_config.json, and raises a KdjaxError for anything but plain LoRA."""
    config = read_config_file(path)
    unsupported = [key for key, value in config.items() if value and key not in _SUPPORTED_FIELDS]
    if config.get("init_lora_weights", True) not in _SUPPORTED_INITIALIZERS:
        unsupported.append("init_lora_weights")
    if config.get("task_type") not in (None, *_CLASS_SUFFIX_BY_TASK_TYPE):
        unsupported.append("task_type")
    if not isinstance(config.get("lora_alpha", 0), int | float):
        unsupported.append("lora_alpha")
    if not _is_simple_alpha_pattern(config.get("alpha_pattern") or {}):
        unsupported.append("alpha_pattern")
    if config.get("peft_type") != "LORA":
        unsupported = ["peft_type"]
    if unsupported:
        setting = f"{unsupported[0]}={quoted(config.get(unsupported[0]))}"
        raise KdjaxError(f"{path} has {setting}, and only plain LoRA is read; {_MERGE_ADVICE}")
    return config


def _is_simple_alpha_pattern(alpha_pattern: object) -> bool:
    """Its keys are regular expressions, which must not be able to backtrack exponentially."""
    if not isinstance(alpha_pattern, dict):
        return False
    for pattern, alpha in alpha_pattern.items():
        if len(re.findall(r"[*+?{(]", pattern)) > 4 or re.search(r"\)[*+{]", pattern):
            return False
        try:
            re.compile(rf"({pattern})")
        except re.error:
            return False
        if not isinstance(alpha, int | float):
            return False
    return True


@dataclasses.dataclass(frozen=True)
class AdapterRepository(Repository):
    """An adapter, presented as the model that merging it gives."""

    base: Repository
    adapter_config: dict[str, Any] = dataclasses.field(compare=False)

    weights_filenames: ClassVar = "adapter_model.safetensors", "adapter_model.bin"

    def file(self, name: str) -> Path | None:
        """Returns the adapter's file, or else the base model's. Two tokenizers are never mixed."""
        path = super().file(name)
        if path is None and (name in _MODEL_FILENAMES or not self.has_tokenizer):
            return self.base.file(name)
        return path

    @functools.cached_property
    def has_tokenizer(self) -> bool:
        return any(map(super().file, ("tokenizer.json", "vocab.txt", "tokenizer_config.json")))

    def weights(self) -> Path:
        return self.base.weights()

    @property
    def has_weights_here(self) -> bool:
        return self.base.has_weights_here

    @functools.cached_property
    def adapter_tensors(self) -> Arrays:
        """By their names in the base model."""
        path = next(filter(None, map(super().file, self.weights_filenames)), None)
        if path is None:
            raise KdjaxError(f"{self.location} has no adapter_model.safetensors; copy it there")
        tensors = read_tensors(path, lambda _: False)
        return {key.removeprefix("base_model.model."): tensor for key, tensor in tensors.items()}

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The base model's config, with the head and the vocabulary that the adapter gives it."""
        own_path = super().file("config.json")
        config = read_config_file(own_path) if own_path else dict(self.base.config)
        suffix = _CLASS_SUFFIX_BY_TASK_TYPE.get(self.adapter_config.get("task_type") or "")
        trained_class = (self.adapter_config.get("auto_mapping") or {}).get("base_model_class")
        if suffix:
            trained_class = f"{str(config.get('model_type')).title().replace('-', '')}{suffix}"
        has_same_head = not trained_class or self.base.is_for(suffix or trained_class)
        if not has_same_head:
            config["architectures"] = [trained_class]
        if not (has_same_head or own_path):
            config |= {"id2label": None, "label2id": None, "problem_type": None}

        for key, tensor in self.adapter_tensors.items():
            if tensor.ndim != 2:
                continue
            if _TOKEN_TABLE_KEY.fullmatch(key):
                config["vocab_size"] = len(tensor)
            if _CLASSIFIER_KEY.fullmatch(key) and len(tensor) != len(config.get("id2label") or ()):
                config["id2label"] = {str(index): f"LABEL_{index}" for index in range(len(tensor))}
                config["label2id"] = None
        if self._adapts_tied_layers:
            config["tie_word_embeddings"] = False
        return config

    @property
    def _adapts_tied_layers(self) -> bool:
        """PEFT adapts a tied head and the embeddings separately, so merging unties them."""
        return self.base.predicts_tokens and any(map(_TIED_LAYER.search, self.adapter_tensors))

    def read_tensors(self) -> Arrays:
        assert self.architecture is not None
        tensors = self.base.read_tensors()
        if self._adapts_tied_layers:
            tensors = self._untie_head(tensors)
        is_gpt2 = self.config["model_type"] == "gpt2"
        return self.merge_into(
            tensors,
            is_transposed=lambda layer: is_gpt2 and ".c_" in layer,
            normalize_key=family_of(self.architecture[0]).normalize_key,
        )

    def _untie_head(self, tensors: Arrays) -> Arrays:
        table_key = next(filter(_TOKEN_TABLE_KEY.fullmatch, tensors), None)
        assert self.base.architecture is not None
        if table_key is None or not self.base.architecture[1]["tied"]:
            return tensors
        table = tensors[table_key]
        for key, tensor in self.adapter_tensors.items():
            if _TOKEN_TABLE_KEY.fullmatch(key) and ".base_layer." in key:  # it may be resized
                table = tensor
        return tensors | {"lm_head.weight": table}

    def merge_into(
        self,
        tensors: Arrays,
        is_transposed: Callable[[str], bool],
        normalize_key: Callable[[str], str] = str,
    ) -> Arrays:
        """Returns the base model's state dict with the adapter merged in.

        Args:
            tensors: the base model's state dict, which is not modified.
            is_transposed: whether a layer stores its weight as (inputs, outputs).
            normalize_key: maps all the names that transformers has for a tensor to one.
        """
        merged = dict(tensors)
        base_keys = {normalize_key(key): key for key in tensors}
        is_embedding_by_layer = {}
        for key, tensor in self.adapter_tensors.items():
            match = _FACTOR_KEY.fullmatch(key)
            if match:
                is_embedding_by_layer[match["layer"]] = bool(match["embedding"])
            else:  # from modules_to_save, a trained bias or a resized embedding
                key = key.replace(".base_layer.", ".")
                merged[base_keys.setdefault(normalize_key(key), key)] = tensor

        for layer, is_embedding in is_embedding_by_layer.items():
            base_key = base_keys.get(normalize_key(f"{layer}.weight"))
            template = "{}.lora_embedding_{}" if is_embedding else "{}.lora_{}.weight"
            down, up = (self.adapter_tensors.get(template.format(layer, x)) for x in "AB")
            if base_key is None or down is None or up is None:
                raise self._make_mismatch_error(layer)
            weight = np.asarray(merged[base_key], np.float32)
            rank = len(down) if down.ndim == 2 else 0
            if is_embedding or is_transposed(layer):
                down, up = up.T, down.T
            if weight.ndim != 2 or not rank:
                raise self._make_mismatch_error(layer)
            if (up.shape, down.shape) != ((weight.shape[0], rank), (rank, weight.shape[1])):
                raise self._make_mismatch_error(layer)
            update = up.astype(np.float32) @ down.astype(np.float32)
            merged[base_key] = weight + self._compute_scale(layer, rank) * update
        return merged

    def _compute_scale(self, layer: str, rank: int) -> float:
        alpha = self.adapter_config.get("lora_alpha", 8)
        for pattern, layer_alpha in (self.adapter_config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", layer):
                alpha = layer_alpha
                break
        return alpha / (math.sqrt(rank) if self.adapter_config.get("use_rslora") else rank)

    def _make_mismatch_error(self, layer: str) -> KdjaxError:
        return KdjaxError(
            f"{self.location} adapts {quoted(layer)}, but {self.base.location} has no linear or "
            f"embedding layer of that name and shape; check base_model_name_or_path, or "
            f"{_MERGE_ADVICE}"
        )
