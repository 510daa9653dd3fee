"""LoRA adapters, against PEFT."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers

from kdjax import KdjaxError
from kdjax.config.schema import TeacherConfig
from kdjax.formats import hub
from kdjax.formats.pretrained import prepare_predictor
from kdjax.teachers.libraries import load_text_module
from kdjax.teachers.opening import with_needed_training
from tests.formats import test_transformers as images
from tests.language import tiny as language
from tests.text import tiny as text

TEXTS = text.reviews(6)[0]
TOKEN_IDS = np.random.default_rng(0).integers(50, size=(2, 16))


def save_adapter(directory, base_model, base_directory, safe_serialization=True, **settings):
    """Saves an adapter whose trainable parameters are all random, and returns PEFT's model."""
    base_model.name_or_path = str(base_directory)
    model = peft.get_peft_model(base_model, peft.LoraConfig(r=2, lora_alpha=6, **settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(directory, safe_serialization=safe_serialization)
    return model


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize(
    ("layout", "is_tied", "settings"),
    [
        ("llama", False, {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", False, {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"1.self_attn.q.*": 1}}),
        ("llama", True, {"target_modules": ["q_proj", "embed_tokens"]}),
        ("llama", True, {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens"]}),
        ("qwen2", True, {"bias": "all", "safe_serialization": False}),
        ("gpt2", True, {"target_modules": ["c_attn", "c_proj"], "modules_to_save": ["lm_head"]}),
    ],
)
def test_a_language_model_adapter_gives_the_logits_of_peft(layout, is_tied, settings, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    base_model = language.saved(base, layout, tie_word_embeddings=is_tied)
    model = save_adapter(adapter, base_model, base, task_type="CAUSAL_LM", **settings)
    dataset = language.dataset(adapter, tmp_path / "data", language.texts(3))
    expected = model(torch.tensor(TOKEN_IDS)).logits.detach()
    np.testing.assert_allclose(language.opened(adapter, dataset)(TOKEN_IDS), expected, atol=1e-4)


@pytest.mark.parametrize(
    "base_class", ["BertModel", "DistilBertForMaskedLM", "RobertaForSequenceClassification"]
)
def test_a_classifier_adapter_gives_the_logits_of_peft(base_class, tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    text.saved(base, base_class)
    (base / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    base_model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    model = save_adapter(
        adapter, base_model, base, task_type="SEQ_CLS", target_modules="all-linear"
    )
    tokens = transformers.AutoTokenizer.from_pretrained(base)(TEXTS, padding=True)
    inputs = {key: torch.tensor(tokens[key]) for key in ("input_ids", "attention_mask")}
    expected = model(**inputs).logits.detach()
    np.testing.assert_allclose(text.opened(adapter, TEXTS)(TEXTS), expected, atol=1e-4)
    assert not with_needed_training(TeacherConfig(weights=adapter)).finetune


def test_an_adapter_of_an_architecture_that_is_not_built_in(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    text.saved(base, "ElectraForPreTraining")
    auto_class = transformers.AutoModelForSequenceClassification
    base_model = auto_class.from_pretrained(base, num_labels=3)
    model = save_adapter(adapter, base_model, base, task_type="SEQ_CLS")
    expected = text.their_logits(model, transformers.AutoTokenizer.from_pretrained(base), TEXTS)
    actual = load_text_module(hub.find(str(adapter)), None)(np.array(TEXTS, object))
    np.testing.assert_allclose(actual.detach(), expected, atol=1e-4)


def test_an_image_classifier_adapter_gives_the_logits_of_peft(tmp_path):
    base, adapter, class_name = tmp_path / "base", tmp_path / "adapter", "ViTForImageClassification"
    base_model = images.saved(base, class_name, **images.MODELS[class_name])
    settings = {"target_modules": "all-linear", "modules_to_save": ["classifier"]}
    model = save_adapter(adapter, base_model, base, **settings)
    pixels, dataset = images.colour_data((32, 32))
    actual = prepare_predictor(TeacherConfig(weights=adapter), dataset, 0, False)(pixels)
    expected = model(images.standardised(pixels)).logits.detach()
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_an_adapter_beside_its_base_model_is_applied(tmp_path):
    model = save_adapter(tmp_path, text.saved(tmp_path), tmp_path, task_type="SEQ_CLS")
    expected = text.their_logits(model, transformers.AutoTokenizer.from_pretrained(tmp_path), TEXTS)
    np.testing.assert_allclose(text.opened(tmp_path, TEXTS)(TEXTS), expected, atol=1e-4)


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"lora_bias": True},
        {"init_lora_weights": "pissa"},
        {"layer_replication": [[0, 1]]},
        {"a_later_variant": {"rank": 1}},
        {"alpha_pattern": {"(.*)*x": 1}},
        {"task_type": "SEQ_2_SEQ_LM"},
        {"base_model_name_or_path": "/no/such/directory"},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_an_unsupported_adapter_is_refused_by_its_setting(setting, tmp_path):
    peft.LoraConfig().save_pretrained(tmp_path)
    update_json(tmp_path / "adapter_config.json", **setting)
    with pytest.raises(KdjaxError, match=f"{next(iter(setting))}="):
        hub.find(str(tmp_path))


def test_an_adapter_for_another_base_model_is_refused(tmp_path):
    save_adapter(tmp_path / "adapter", text.saved(tmp_path / "base"), tmp_path / "base")
    text.saved(tmp_path / "base", hidden_size=16)
    with pytest.raises(KdjaxError, match="check base_model_name_or_path"):
        text.opened(tmp_path / "adapter", TEXTS)
