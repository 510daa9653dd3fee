"""How transformers names and stores the language models, and how a student is cut out of one."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flax import nnx

from kdjax import plugins
from kdjax.config.schema import CutConfig
from kdjax.errors import KdjaxError
from kdjax.models.families.config_fields import ConfigFields
from kdjax.models.families.decoder import Decoder
from kdjax.models.families.family import (
    QKV,
    Family,
    cut_blocks,
    keep_units,
    most_active,
    renamed,
)

# Our option, and its name in transformers for GPT-2 and for the others.
_OPTIONS = (
    ("positions", "n_positions", "max_position_embeddings"),
    ("width", "n_embd", "hidden_size"),
    ("depth", "n_layer", "num_hidden_layers"),
    ("heads", "n_head", "num_attention_heads"),
    ("key_heads", None, "num_key_value_heads"),
    ("head_size", None, "head_dim"),
    ("hidden", "n_inner", "intermediate_size"),
    ("epsilon", "layer_norm_epsilon", "rms_norm_eps"),
    ("tied", "tie_word_embeddings", "tie_word_embeddings"),
)
# Each layout's class, transformers' defaults for our options, and what its config must say.
_GPT2_DEFAULTS: dict[str, Any] = {
    "positions": 1024,
    "width": 768,
    "depth": 12,
    "heads": 12,
    "epsilon": 1e-5,
}
_LLAMA_DEFAULTS: dict[str, Any] = {
    "positions": 2048,
    "width": 4096,
    "depth": 32,
    "heads": 32,
    "hidden": 11008,
}
_LLAMA_DEFAULTS |= {"epsilon": 1e-6, "tied": False}
_LAYOUTS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "gpt2": (
        "GPT2LMHeadModel",
        _GPT2_DEFAULTS | {"tied": True},
        {"activation_function": "gelu_new", "scale_attn_weights": True}
        | {"scale_attn_by_inverse_layer_idx": False, "add_cross_attention": False},
    ),
    "llama": (
        "LlamaForCausalLM",
        _LLAMA_DEFAULTS,
        {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False},
    ),
    "qwen2": (
        "Qwen2ForCausalLM",
        _LLAMA_DEFAULTS | {"positions": 32768, "hidden": 22016},
        {"hidden_act": "silu", "use_sliding_window": False},
    ),
}
# These affect only training, other heads, rounding or the layers that `layer_types` selects.
_INERT_FIELDS = (
    *("vocab_size", "n_ctx", "pretraining_tp", "reorder_and_upcast_attn"),
    *("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop"),
    *("classifier_dropout", "hidden_dropout", "summary_first_dropout", "summary_last_dropout"),
    *("summary_type", "summary_use_proj", "summary_activation", "summary_proj_to_labels"),
    *("sliding_window", "max_window_layers", "is_llama_config", "rope_interleaved"),
)
_SCALING = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
# Our layer, and its name likewise.
_OUTER = ("words", "wte", "embed_tokens"), ("positions", "wpe", ""), ("norm", "ln_f", "norm")
_BLOCK = (
    ("norm1", "ln_1", "input_layernorm"),
    ("query", "attn.c_attn", "self_attn.q_proj"),
    ("key", "", "self_attn.k_proj"),
    ("value", "", "self_attn.v_proj"),
    ("proj", "attn.c_proj", "self_attn.o_proj"),
    ("norm2", "ln_2", "post_attention_layernorm"),
    ("gate", "", "mlp.gate_proj"),
    ("up", "mlp.c_fc", "mlp.up_proj"),
    ("down", "mlp.c_proj", "mlp.down_proj"),
)
_NOT_WEIGHTS = r".*\.(attn\.bias|masked_bias|inv_freq)"


class Decoders(Family):
    examples = ("decoder",)
    predicts_tokens = True

    def factory(self, name: str) -> Callable[..., nnx.Module] | None:
        return Decoder if name == "decoder" else None

    def most_tokens(self, options: Mapping[str, Any]) -> int:
        return _complete(options)["positions"]

    def head_of(self, params: Mapping[str, Any]) -> Any:
        return params.get("head.weight", params["words.weight"])

    def from_transformers(self, config: ConfigFields) -> tuple[str, dict[str, Any]] | None:
        layout = config.get("model_type")
        if layout not in _LAYOUTS:
            return None
        _, defaults, required_values = _LAYOUTS[layout]
        config.require(**required_values, is_causal=True)
        config.ignore(*_INERT_FIELDS)
        if any(kind != "full_attention" for kind in config.get("layer_types") or ()):
            config.reject("layer_types")
        for class_name in config.get("architectures") or ():
            if re.search("Classif|QuestionAnswering", class_name):
                config.reject("architectures")

        options = {"layout": layout}
        for option, gpt2_name, name in _OPTIONS:
            value = defaults.get(option)
            if layout == "gpt2" and gpt2_name:
                value = config.get(gpt2_name, value)
            if layout != "gpt2" or option in ("positions", "width", "depth", "heads"):
                value = config.get(name, value)  # for GPT-2, this name is an alias
            options[option] = value
        options["hidden"] = options["hidden"] or 4 * options["width"]
        if layout != "gpt2":
            options |= _convert_rope_parameters(config, options["positions"])
        return "decoder", options

    def normalize_key(self, key: str) -> str:
        return re.sub(r"^(transformer|model)\.", "", key)

    def own_tensors(
        self, tensors: Mapping[str, Any], options: Mapping[str, Any], outputs: int
    ) -> dict[str, Any]:
        """They are views. Rows beyond the tokenizer's are only padding, and are left out."""
        bare, found = r"^(transformer|model)\.", {}
        ours = {re.sub(bare, "", theirs): own for own, theirs in _names(options).items()}
        for key, x in renamed(tensors, [(bare, "")]).items():
            layer, _, leaf = key.rpartition(".")
            if re.fullmatch(_NOT_WEIGHTS, key):
                continue
            layer, x = ours.get(layer, layer), x.T if ".c_" in key else x
            layers = [layer.replace("query", one) for one in QKV] if "c_attn" in key else [layer]
            for one, part in zip(layers, np.split(x, len(layers)), strict=True):
                found[f"{one}.{leaf}"] = part[:outputs] if one in ("words", "head") else part
        head = found.pop("head.weight", None) if options["tied"] else None
        if head is not None and not np.array_equal(found.setdefault("words.weight", head), head):
            raise KdjaxError(
                "config.json ties the head to the embeddings, but their weights differ; "
                "set tie_word_embeddings to false there"
            )
        return found

    def to_transformers(
        self, arrays: Mapping[str, Any], options: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        options = _complete(options)
        layout, names, tensors = options["layout"], _names(options), {}
        is_whole = options["heads"] * options["head_size"] == options["width"]
        is_plain = is_whole and options["key_heads"] == options["heads"]
        if not is_plain if layout == "gpt2" else options["width"] % options["heads"]:
            raise KdjaxError(f"transformers has no {layout} with such heads; keep all of them")
        for key, x in arrays.items():
            layer, _, leaf = key.rpartition(".")
            if "c_attn" in (name := names.get(layer, "")):
                x = np.concatenate([arrays[key.replace("query", one)] for one in QKV])
            if name:
                tensors[f"{name}.{leaf}"] = x.T if ".c_" in name else x
        config = {key: options[ours] for ours, *keys in _OPTIONS if (key := keys[layout != "gpt2"])}
        if layout == "gpt2":
            config["n_ctx"] = options["positions"]  # llama.cpp's converter requires it
        else:
            config["rope_theta"] = float(options["rope_theta"])
        if scaling := options["rope_scaling"]:
            config["rope_scaling"] = dict(zip(_SCALING, scaling, strict=True), rope_type="llama3")
        return tensors, config | {
            "model_type": layout,
            "architectures": [_LAYOUTS[layout][0]],
            "vocab_size": len(arrays["words.weight"]),
        }

    def cut(
        self,
        arrays: Mapping[str, Any],
        options: Mapping[str, Any],
        wanted: CutConfig,
        activity: Callable[[str], np.ndarray],
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        options = _complete(options)
        groups, together = options["key_heads"], options["heads"] // options["key_heads"]
        if (wanted.heads or 0) % together:
            raise KdjaxError(
                f"the teacher's heads share keys in groups of {together}; "
                "make from_teacher.heads a multiple of that"
            )

        def narrow(block: dict[str, Any], number: int) -> None:
            if wanted.heads:
                scores = activity(f"heads{number}").reshape(groups, -1).sum(1)
                best, size = most_active(scores, wanted.heads // together), options["head_size"]
                wide, few = (
                    np.arange(groups * n).reshape(groups, n)[best].ravel()
                    for n in (together * size, size)
                )
                keep_units(block, {"query": wide, "key": few, "value": few}, "proj", wide)
            if wanted.hidden:
                units = most_active(activity(f"units{number}"), wanted.hidden)
                keep_units(block, {"up": units, "gate": units}, "down", units)

        kept, own = cut_blocks(arrays, options, wanted, narrow)
        return kept, own | {"key_heads": own["heads"] // together}


def _convert_rope_parameters(config: ConfigFields, max_positions: int) -> dict[str, Any]:
    """Returns the options `rope_theta` and `rope_scaling`."""
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    config.ignore("rope_parameters")  # if rope_scaling overrides it
    rope = {
        "rope_theta": config.get("rope_theta", 10_000),
        "original_max_position_embeddings": max_positions,
    }
    rope |= config.get(field) or {}
    # Unlike rope_theta, this one takes precedence when it is at the top level.
    length_field = "original_max_position_embeddings"
    rope[length_field] = config.get(length_field, rope[length_field])
    if config.get("partial_rotary_factor") not in (None, 1):
        config.reject("partial_rotary_factor")
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    is_llama3 = rope_type == "llama3" and all(key in rope for key in _SCALING)
    is_per_layer = any(isinstance(value, dict) for value in rope.values())
    is_partial = rope.get("partial_rotary_factor", 1) != 1
    if is_per_layer or is_partial or not (rope_type == "default" or is_llama3):
        config.reject(field)
    scaling = [rope[key] for key in _SCALING] if is_llama3 else None
    return {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}


def _complete(options: Mapping[str, Any]) -> dict[str, Any]:
    parameters = plugins.parameters_of(Decoder).items()
    own = {name: x.default for name, x in parameters if x.default is not x.empty} | dict(options)
    usual = {"key_heads": own["heads"], "head_size": own["width"] // own["heads"]}
    return own | {name: own[name] or size for name, size in usual.items()}


def _names(options: Mapping[str, Any]) -> dict[str, str]:
    """Each of our layers' in transformers."""
    is_later = options["layout"] != "gpt2"
    prefix, stack = ("model", "layers") if is_later else ("transformer", "h")
    names = {ours: f"{prefix}.{theirs[is_later]}" for ours, *theirs in _OUTER}
    for number in range(options["depth"]):
        names |= {
            f"blocks.{number}.{ours}": f"{prefix}.{stack}.{number}.{theirs[is_later]}"
            for ours, *theirs in _BLOCK
            if theirs[is_later]
        }
    return names | {"head": "lm_head"}
