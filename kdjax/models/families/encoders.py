"""How transformers names and stores the text encoders, and how a student is cut out of one."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flax import nnx

from kdjax.config.schema import CutConfig
from kdjax.errors import KdjaxError
from kdjax.models.families.config_fields import ConfigFields
from kdjax.models.families.encoder import ACTIVATIONS, Encoder
from kdjax.models.families.family import (
    QKV,
    Family,
    cut_blocks,
    keep_units,
    most_active,
    with_joined_qkv,
)

# Our option, its default in transformers, and its name there for BERT and for DistilBERT.
_OPTIONS = (
    ("vocabulary", 30522, "vocab_size", "vocab_size"),
    ("positions", 512, "max_position_embeddings", "max_position_embeddings"),
    ("types", 2, "type_vocab_size", None),
    ("width", 768, "hidden_size", "dim"),
    ("depth", 12, "num_hidden_layers", "n_layers"),
    ("heads", 12, "num_attention_heads", "n_heads"),
    ("hidden", 3072, "intermediate_size", "hidden_dim"),
    ("activation", "gelu", "hidden_act", "activation"),
    ("epsilon", 1e-12, "layer_norm_eps", None),
    ("dropout", 0.1, "hidden_dropout_prob", "dropout"),
    ("attention_dropout", 0.1, "attention_probs_dropout_prob", "attention_dropout"),
    ("head_dropout", None, "classifier_dropout", "seq_classif_dropout"),
)
_DEFAULTS_BY_LAYOUT = {"distilbert": {"depth": 6}, "roberta": {"vocabulary": 50265}}
# Our layer, and its name for BERT and for DistilBERT.
_EMBEDDINGS = {
    "words": "word_embeddings",
    "positions": "position_embeddings",
    "types": "token_type_embeddings",
    "norm": "LayerNorm",
}
_BLOCK = (
    ("attn.query", "attention.self.query", "attention.q_lin"),
    ("attn.key", "attention.self.key", "attention.k_lin"),
    ("attn.value", "attention.self.value", "attention.v_lin"),
    ("attn.proj", "attention.output.dense", "attention.out_lin"),
    ("norm1", "attention.output.LayerNorm", "sa_layer_norm"),
    ("mlp.fc1", "intermediate.dense", "ffn.lin1"),
    ("mlp.fc2", "output.dense", "ffn.lin2"),
    ("norm2", "output.LayerNorm", "output_layer_norm"),
)
# Each layout's class, its prefix, and its names for the pooler and the head.
_LAYOUTS = {
    "bert": ("Bert", "bert", "bert.pooler.dense", "classifier"),
    "distilbert": ("DistilBert", "distilbert", "pre_classifier", "classifier"),
    "roberta": ("Roberta", "roberta", "classifier.dense", "classifier.out_proj"),
    "xlm-roberta": ("XLMRoberta", "roberta", "classifier.dense", "classifier.out_proj"),
}
_FOR_OTHER_JOBS = r"cls\.|lm_head\.|vocab_|qa_outputs\.|pooler\.|embeddings\.\w+_ids|classifier\."


class Encoders(Family):
    examples = ("encoder",)
    token_table = "words.weight"
    under_the_head = ("pooler.weight", "pooler.bias")

    def factory(self, name: str) -> Callable[..., nnx.Module] | None:
        return Encoder if name == "encoder" else None

    def most_tokens(self, options: Mapping[str, Any]) -> int:
        return options["positions"] - options["first_position"]

    def from_transformers(self, config: ConfigFields) -> tuple[str, dict[str, Any]] | None:
        layout = config.get("model_type")
        if layout not in _LAYOUTS:
            return None
        config.require(position_embedding_type="absolute")
        config.require_unset("is_decoder", "is_causal", "add_cross_attention")
        # Only other heads and the initialisers read these.
        config.ignore("tie_word_embeddings", "tie_weights_", "qa_dropout", "embedding_size")
        config.ignore("sinusoidal_pos_embds")
        is_distilbert = layout == "distilbert"
        options = {"layout": layout, "first_position": 0}
        for option, default, bert_name, distilbert_name in _OPTIONS:
            name = distilbert_name if is_distilbert else bert_name
            default = _DEFAULTS_BY_LAYOUT.get(layout, {}).get(option, default)
            options[option] = config.get(name, default) if name else default
            if is_distilbert and option in ("width", "depth", "heads"):  # BERT's name is an alias
                options[option] = config.get(bert_name, options[option])
        if options["activation"] not in ACTIVATIONS:
            config.reject("activation" if is_distilbert else "hidden_act")
        if options["head_dropout"] is None:
            options["head_dropout"] = 0.2 if is_distilbert else options["dropout"]
        if is_distilbert:
            options["types"] = 0
        if "roberta" in layout:
            options["first_position"] = config.get("pad_token_id", 1) + 1
        return "encoder", options

    def normalize_key(self, key: str) -> str:
        key = re.sub(r"^(bert|distilbert|roberta)\.", "", key)
        return re.sub("beta$", "bias", re.sub("gamma$", "weight", key))

    def own_tensors(
        self, tensors: Mapping[str, Any], options: Mapping[str, Any], outputs: int
    ) -> dict[str, Any]:
        layers = {self.normalize_key(name): layer for layer, name in _names(options).items()}
        arrays = {}
        for key, tensor in tensors.items():
            key = self.normalize_key(key)
            layer, _, leaf = key.rpartition(".")
            if layer in layers or not re.match(_FOR_OTHER_JOBS, key):
                arrays[f"{layers.get(layer, layer)}.{leaf}"] = tensor
        return with_joined_qkv(arrays)

    def to_transformers(
        self, arrays: Mapping[str, Any], options: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        layout, names, tensors = options["layout"], _names(options), {}
        if (options.get("head_size") or 0) * options["heads"] not in (0, options["width"]):
            raise KdjaxError(
                "transformers has no form for a model that lost heads; export it to ONNX"
            )
        for key, array in arrays.items():
            layer, _, leaf = key.rpartition(".")
            layers = [layer.replace("qkv", part) for part in QKV] if "qkv" in layer else [layer]
            for one, part in zip(layers, np.split(array, len(layers)), strict=True):
                tensors[f"{names[one]}.{leaf}"] = part
        config = {
            key: options[ours]
            for ours, _, *keys in _OPTIONS
            if (key := keys[layout == "distilbert"])
        }
        return tensors, config | {
            "model_type": layout,
            "architectures": [f"{_LAYOUTS[layout][0]}ForSequenceClassification"],
            "pad_token_id": max(options["first_position"] - 1, 0),
        }

    def cut(
        self,
        arrays: Mapping[str, Any],
        options: Mapping[str, Any],
        wanted: CutConfig,
        activity: Callable[[str], np.ndarray],
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        head_size = options.get("head_size") or options["width"] // options["heads"]

        def narrow(block: dict[str, Any], number: int) -> None:
            if wanted.heads:
                channels = np.arange(options["heads"] * head_size).reshape(-1, head_size)
                best = most_active(activity(f"heads{number}")[channels].sum(1), wanted.heads)
                inner = channels[best].ravel()
                thrice = (inner + channels.size * np.arange(3)[:, None]).ravel()
                keep_units(block, {"attn.qkv": thrice}, "attn.proj", inner)
            if wanted.hidden:
                units = most_active(activity(f"units{number}"), wanted.hidden)
                keep_units(block, {"mlp.fc1": units}, "mlp.fc2", units)

        kept, own = cut_blocks(arrays, options, wanted, narrow)
        return kept, own | {"head_size": head_size}


def _names(options: Mapping[str, Any]) -> dict[str, str]:
    """Each of our layers' in transformers' classifier."""
    _, prefix, pooler, head = _LAYOUTS[options["layout"]]
    stack = "transformer" if (is_distilled := prefix == "distilbert") else "encoder"
    names = {ours: f"{prefix}.embeddings.{theirs}" for ours, theirs in _EMBEDDINGS.items()}
    for number in range(options["depth"]):
        names |= {
            f"blocks.{number}.{ours}": f"{prefix}.{stack}.layer.{number}.{theirs[is_distilled]}"
            for ours, *theirs in _BLOCK
        }
    return names | {"pooler": pooler, "head": head}
