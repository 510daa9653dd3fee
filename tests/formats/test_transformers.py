"""Models that transformers saves, beside transformers itself."""

import json

import numpy as np
import pytest
import torch
import transformers

import kdjax
from kdjax import KdjaxError
from kdjax.config.schema import TeacherConfig
from kdjax.formats.pretrained import prepare_predictor
from tests import helpers

SMALL = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "image_size": 32,
    "patch_size": 8,
}
MODELS = {
    "ViTForImageClassification": SMALL | {"intermediate_size": 40},
    "DeiTForImageClassification": SMALL | {"intermediate_size": 40},
    "DeiTForImageClassificationWithTeacher": SMALL | {"intermediate_size": 40},
    "Dinov2ForImageClassification": SMALL,
    "ConvNextForImageClassification": {},
    "ResNetForImageClassification": {
        "layer_type": "basic",
        "depths": [2] * 4,
        "hidden_sizes": [64, 128, 256, 512],
    },
}
PROCESSOR = {
    "size": {"height": 32, "width": 32},
    "image_mean": [0.2, 0.4, 0.6],
    "image_std": [0.3] * 3,
    "do_center_crop": False,
    "crop_pct": 1,
}


def saved(folder, name, labels=10, **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**{"num_labels": labels} | settings)).eval()
    with torch.no_grad():
        for parameter in model.parameters():  # fresh norms, biases and tokens would hide mistakes
            parameter += torch.randn_like(parameter) * (0.1 if parameter.numel() < 2000 else 0)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    return model


def colour_data(shape, classes=10):
    x, y = helpers.images(10, (*shape, 3)), np.arange(10)
    return x, helpers.dataset(
        {"x_train": x, "y_train": y, "x_test": ~x, "y_test": y}, classes=classes
    )


def standardised(x, mean=PROCESSOR["image_mean"], std=0.3):
    return torch.tensor((x / 255 - mean) / std, dtype=torch.float32).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("name", "shape"),
    [(name, (32, 32)) for name in MODELS]
    + [(name, shape) for name in list(MODELS)[1:4:2] for shape in [(16, 24), (59, 48)]],
)
def test_a_saved_folder_gives_its_own_logits_at_any_resolution(name, shape, tmp_path):
    model, (x, data) = saved(tmp_path, name, **MODELS[name]), colour_data(shape)
    ours = prepare_predictor(TeacherConfig(weights=tmp_path, input_size=shape), data, 0, False)
    resizes = {"interpolate_pos_encoding": True} if name.startswith("DeiT") else {}
    expected = model(standardised(x), **resizes).logits.detach()
    np.testing.assert_allclose(ours(x), expected, atol=1e-4, rtol=1e-5)


def test_the_real_dinov2(hub):
    name, (x, data) = "facebook/dinov2-small", colour_data((70, 98))
    section = TeacherConfig(weights=f"hf:{name}", input_size=(70, 98))
    with pytest.raises(KdjaxError, match=r"has no head.*finetune=head"):
        prepare_predictor(section, data, 0, trains=False)
    ours = prepare_predictor(section, data, 0, trains=True)
    inputs = standardised(x, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    expected = transformers.AutoModel.from_pretrained(name)(inputs).pooler_output.detach()
    np.testing.assert_allclose(
        ours.model.portable(ours.variables, x).features["pooled"], expected, atol=1e-4
    )


def test_a_revision_is_pinned_and_recorded(hub, config):
    name = "hf:timm/mobilenetv3_small_100.lamb_in1k"
    teacher = {"weights": name, "finetune": "head", "input_size": 32}
    summary = kdjax.distill(config, teacher=teacher)
    revision = summary["teacher"]["revision"]
    assert len(revision) == 40
    pinned = teacher | {"weights": f"{name}@{revision}"}
    again = kdjax.distill(config, teacher=pinned, workdir=config["workdir"] + "2")
    assert again["student"]["test_accuracy"] == summary["student"]["test_accuracy"] > 0.3


@pytest.mark.parametrize("name", ["PoolFormerForImageClassification", "ViTModel"])
def test_any_other_model_is_run_by_transformers(name, config, tmp_path):
    sizes = {"depths": [1] * 4, "hidden_sizes": [16, 32, 48, 64]}
    saved(tmp_path / "other", name, 7, **SMALL | {"hidden_act": "relu"} if "ViT" in name else sizes)
    teacher = {"weights": str(tmp_path / "other"), "min_accuracy": 0}
    with pytest.raises(KdjaxError, match="finetune=head"):
        kdjax.distill(config, teacher=teacher)
    with pytest.raises(KdjaxError, match="cannot be trained here"):
        kdjax.distill(config, teacher=teacher | {"finetune": True})
    assert (
        kdjax.distill(config, teacher=teacher | {"finetune": "head"})["teacher"]["test_accuracy"]
        > 0.25
    )


def test_code_in_a_repository_is_never_run(config, tmp_path):
    (folder := tmp_path / "remote").mkdir()
    (folder / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    card = {"model_type": "own", "auto_map": {"AutoConfig": "net.Config", "AutoModel": "net.Net"}}
    (folder / "config.json").write_text(json.dumps(card))
    with pytest.raises(KdjaxError, match="transformers cannot load"):
        kdjax.distill(config, teacher={"weights": str(folder), "finetune": "head"})
    assert not (tmp_path / "ran").exists()
