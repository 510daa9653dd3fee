import argparse
import datetime
import os

import numpy as np
import pytest
import safetensors.torch
import torch

import kdjax
from experiments import torch_models
from kdjax import KdjaxError
from kdjax.config.schema import TeacherConfig
from kdjax.errors import first_line
from kdjax.formats.pretrained import prepare_predictor
from kdjax.formats.saved_tensors import read_tensors
from kdjax.models.model import build_model
from tests import helpers
from tests.helpers import open_dataset
from tests.parity.test_training import normalised

PIXELS = helpers.images(12)


def data(classes=10):
    labels = np.arange(12) % classes
    return helpers.dataset(
        {"x_train": PIXELS, "y_train": labels, "x_test": ~PIXELS, "y_test": labels}
    )


def opened(path, classes=10, trains=False, **section):
    section = {"model": "resnet8", "weights": path, "mean": 0.5, "std": 0.25} | section
    return prepare_predictor(TeacherConfig(**section), data(classes), 0, trains)


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return torch_models.build("resnet8").eval()


def renamed(state, old, new):
    return {new + key if not old else key.replace(old, new): value for key, value in state.items()}


SAVED_AS = {
    "plain.pt": lambda state: state,
    "wrapped.pth": lambda state: {"state_dict": renamed(state, "", "module."), "epoch": 3},
    "released.pth": lambda state: {
        "model": state,
        "opt": argparse.Namespace(lr=1),
        "best": np.float64(1),
    },
    "compiled.th": lambda state: renamed(state, "", "_orig_mod.module."),
    "linear.pt": lambda state: renamed(renamed(state, "fc.", "linear."), "downsample", "shortcut"),
    "lightning.ckpt": lambda state: {"state_dict": renamed(state, "", "model."), "epoch": 3},
    "dropout.pt": lambda state: renamed(state, "fc.", "fc.1."),
    "weights.safetensors": lambda state: state,
    "narrow.safetensors": lambda state: {key: value.bfloat16() for key, value in state.items()},
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_checkpoints_as_people_save_them(name, module, tmp_path):
    save = safetensors.torch.save_file if name.endswith("safetensors") else torch.save
    save(SAVED_AS[name](module.state_dict()), tmp_path / name)
    expected = module(normalised(PIXELS)).detach()
    np.testing.assert_allclose(
        opened(tmp_path / name)(PIXELS), expected, atol=1e-2 if "narrow" in name else 1e-5
    )


def test_loading_is_strict(module, tmp_path):
    path = tmp_path / "t.pt"
    torch.save(renamed(module.state_dict(), "layer2.0.conv1", "layer2.0.convolution"), path)
    with pytest.raises(
        KdjaxError, match=r"lacks layer2.0.conv1.weight and has no place .*convolution"
    ):
        opened(path)
    torch.save(module.state_dict(), path)
    with pytest.raises(KdjaxError, match=r"is for 10 classes .* the data has 3 .*finetune"):
        opened(path, classes=3)
    with pytest.raises(KdjaxError, match="wrong shape"):
        opened(path, model="resnet8x4", trains=True)
    with pytest.raises(KdjaxError, match="set `mean` and `std`"):
        opened(path, mean=None)


def test_fine_tuning_replaces_only_the_head(module, tmp_path):
    torch.save(module.state_dict(), tmp_path / "t.pt")
    before, after = (
        opened(tmp_path / "t.pt").variables.params,
        opened(tmp_path / "t.pt", 3, True).variables.params,
    )
    assert {name for name in before if not np.array_equal(before[name], after[name])} == {
        "fc.weight",
        "fc.bias",
    }
    assert after["fc.weight"].shape == (3, 64)


def test_no_pickled_code_is_run(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for zipped in True, False:
        saved = {"state_dict": MakesAFolder()}
        torch.save(saved, tmp_path / "t.pt", _use_new_zipfile_serialization=zipped)
        with pytest.raises(KdjaxError, match=r"opening it would run \w+.mkdir"):
            opened(tmp_path / "t.pt")
    assert not (tmp_path / "made").exists()


def test_the_shared_resnet56_loads_as_it_is(shared):
    changes = [
        f"teacher.weights={shared}/cifar10-resnet56.th",
        f"data.source={shared}/cifar10-sample.npz",
    ]
    config = kdjax.load_config("configs/cifar10.yaml", changes)
    sample = open_dataset(config.data)
    logits = prepare_predictor(config.teacher, sample, 0, trains=False)(sample.test.source.examples)
    np.testing.assert_allclose(
        logits, np.load(shared / "cifar10-resnet56-sample-logits.npy"), atol=1e-3
    )
    assert (logits.argmax(-1) == sample.test.labels).sum() == 1847


def test_a_hub_model_comes_with_its_preprocessing(hub):
    arrays = {
        "x_train": PIXELS,
        "y_train": np.arange(12),
        "x_test": ~PIXELS,
        "y_test": np.arange(12),
    }
    section = TeacherConfig(weights="hf:timm/resnet18.a1_in1k")
    ours = prepare_predictor(section, helpers.dataset(arrays, classes=1000), 0, trains=False)

    module = torch_models.build("resnet18", 1000, stem="imagenet").eval()
    module.load_state_dict(safetensors.torch.load_file(hub))
    x = torch.tensor(PIXELS[:2]).movedim(-1, 1) / 255
    x = torch.nn.functional.interpolate(x, 224, mode="bicubic", antialias=True)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    np.testing.assert_allclose(ours(PIXELS[:2]), module((x - mean) / std).detach(), atol=1e-3)


@pytest.mark.parametrize("zipped", [True, False])
def test_things_beside_the_weights_are_skipped(zipped, module, tmp_path):
    beside = {
        "root": tmp_path,
        "args": argparse.Namespace(root=tmp_path, mean=np.ones(3)),
        "losses": np.arange(5.0),
        "when": datetime.datetime(2020, 1, 1),
        "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}},
    }
    state = renamed(module.state_dict(), "", "model.") | {"criterion.weight": torch.ones(10)}
    torch.save(
        beside | {"state_dict": state}, tmp_path / "t.ckpt", _use_new_zipfile_serialization=zipped
    )
    expected = module(normalised(PIXELS)).detach()
    np.testing.assert_allclose(opened(tmp_path / "t.ckpt")(PIXELS), expected, atol=1e-5)


def test_the_old_format_keeps_views_types_and_parameters(tmp_path):
    whole = torch.arange(24.0).reshape(2, 3, 4)
    state = {"turned": whole.permute(2, 0, 1), "part": whole[1, 1:, ::2], "none": whole[:0]}
    state |= {"parameter": torch.nn.Parameter(whole[0]), "count": torch.tensor(7)}
    state |= {str(x)[6:]: whole.to(x) for x in (torch.bfloat16, torch.half, torch.bool, torch.int8)}
    torch.save(state, file := tmp_path / "t.pt", _use_new_zipfile_serialization=False)
    found = read_tensors(file, state.__contains__)
    for name, tensor in state.items():
        np.testing.assert_array_equal(np.float32(found[name]), tensor.detach().float(), strict=True)
    file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(KdjaxError, match="cannot be read"):
        read_tensors(file, state.__contains__)


@pytest.mark.parametrize("zipped", [True, False])
def test_nor_is_code_run_that_has_a_bystanders_name(zipped, module, tmp_path):
    class SavesAFile:
        def __reduce__(self):
            return np.save, (str(tmp_path / "made.npy"), 1)

    saved = {"state_dict": module.state_dict(), "extra": SavesAFile()}
    torch.save(saved, tmp_path / "t.pt", _use_new_zipfile_serialization=zipped)
    opened(tmp_path / "t.pt")
    assert not (tmp_path / "made.npy").exists()


def test_a_missing_head_needs_fine_tuning(module, tmp_path):
    state = {key: value for key, value in module.state_dict().items() if not key.startswith("fc.")}
    deeper = {"fc.0.weight": torch.ones(5, 64), "fc.2.weight": torch.ones(10, 5)}
    for head in ({}, deeper):
        torch.save(state | head, tmp_path / "t.pt")
        with pytest.raises(KdjaxError):
            opened(tmp_path / "t.pt")
        params = opened(tmp_path / "t.pt", 3, trains=True).variables.params
        np.testing.assert_array_equal(params["bn1.weight"], state["bn1.weight"])
        assert params["fc.weight"].shape == (3, 64)


def test_of_several_sets_the_run_says_which_and_the_user_can_choose(module, tmp_path, caplog):
    state = module.state_dict()
    torch.save(
        {"state_dict_ema": state | {"fc.bias": torch.ones(10)}, "state_dict": state},
        tmp_path / "t.pt",
    )
    with caplog.at_level("INFO", "kdjax"):
        np.testing.assert_array_equal(
            opened(tmp_path / "t.pt").variables.params["fc.bias"], state["fc.bias"]
        )
    assert "Taking state_dict from t.pt, and not state_dict_ema" in caplog.text
    assert (
        opened(tmp_path / "t.pt", weights_key="state_dict_ema").variables.params["fc.bias"] == 1
    ).all()
    with pytest.raises(KdjaxError, match="only state_dict_ema, state_dict"):
        opened(tmp_path / "t.pt", weights_key="swa")


def test_a_link_to_a_nameless_file_as_in_a_hub_snapshot(module, tmp_path):
    safetensors.torch.save_file(module.state_dict(), tmp_path / "3f9a")
    (tmp_path / "model.safetensors").symlink_to(tmp_path / "3f9a")
    expected = module(normalised(PIXELS)).detach()
    np.testing.assert_allclose(opened(tmp_path / "model.safetensors")(PIXELS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("resnet26", 15_995_176), ("resnet101", 44_549_160), ("resnet152", 60_192_808)],
)
def test_names_mean_what_they_mean_in_timm(name, parameters):
    steps = helpers.predictor("mlp", (65, 65, 3), hidden=[]).model.preprocessing
    assert build_model(name, {}, steps, helpers.numbered(1000)).parameters == parameters


def test_a_student_is_never_another_model_than_the_config_names(config, teacher):
    with pytest.raises(KdjaxError, match=r"student.model is resnet20, but .* holds a mlp"):
        kdjax.distill(config | {"student": {"model": "resnet20", "weights": str(teacher)}})
    with pytest.raises(KdjaxError, match="wrong shape"):
        kdjax.distill(config, [f"student.weights={teacher}"])  # its layers are not [16]


def test_a_librarys_error_is_never_cut_in_mid_word():
    assert first_line(ValueError("It failed. Then " + "very " * 99 + "badly.")) == "It failed"
    assert first_line(ValueError("very " * 99)) == "ValueError"
