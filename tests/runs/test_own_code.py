"""Caches and run folders follow what a user's code computes."""

import sys
import types

import pytest

import kdjax
from kdjax import KdjaxError, behaviour
from kdjax.formats import pytorch

CODE = """
import jax, jax.numpy as jnp, torch
from flax import nnx
from tests import own_code, own_torch

class Net(own_code.Ending):
    def __call__(self, x):
        return super().__call__({inputs})

class TorchNet(own_torch.Ending):
    def forward(self, x):
        return super().forward({inputs})

def loss(student, teacher, *, where):  # {comment}
    return jnp.square({student} - teacher).mean(-1).mean(where=where)
"""


@pytest.fixture
def edit(monkeypatch):
    """Defines the module `mine` afresh, as running a notebook's cell does."""

    def edit(inputs="x", student="student", comment=""):
        monkeypatch.setitem(sys.modules, "mine", types.ModuleType("mine"))
        code = CODE.format(inputs=inputs, student=student, comment=comment)
        exec(code, vars(sys.modules["mine"]))

    edit()
    return edit


@pytest.mark.parametrize("model", ["mine:Net", "torch:mine:TorchNet"])
def test_a_mended_teacher_is_not_served_from_the_cache(model, edit, config, teacher, tmp_path):
    loaded = kdjax.load(teacher)
    pytorch.write_state_dict(loaded.variables, tmp_path / "t.pt")
    steps = loaded.model.preprocessing
    config["teacher"] = {
        "model": model,
        "weights": f"{tmp_path}/t.pt",
        "mean": steps.mean,
        "std": steps.std,
    }
    edit(inputs="x + 2")
    slipped = kdjax.distill(config)["teacher"]["test_accuracy"]
    edit()
    assert kdjax.distill(config, [f"workdir={tmp_path}/b"])["teacher"]["test_accuracy"] > max(
        0.9, slipped + 0.05
    )
    with pytest.raises(KdjaxError, match="teacher's code is not the same"):
        kdjax.distill(config)


@pytest.mark.parametrize(
    "change",
    [
        {"inputs": "-x"},
        {"student": "2 * student"},
        {"student": "student / 2 + jax.lax.stop_gradient(student / 2)"},
    ],
)
def test_an_edit_is_refused_in_the_same_folder_and_trained_in_another(
    change, edit, config, tmp_path, capsys
):
    config |= {"student": {"model": "mine:Net"}, "loss": {"soft": "mine:loss"}}
    first = kdjax.distill(config)
    assert "nothing was trained" not in capsys.readouterr().out
    edit(comment="a comment changes nothing")
    assert kdjax.distill(config) == first
    assert "nothing was trained" in capsys.readouterr().out

    edit(**change)
    with pytest.raises(KdjaxError, match="code of the student or loss is not the same"):
        kdjax.distill(config)
    kdjax.distill(config, [f"workdir={tmp_path}/b"])
    old, new = ((tmp_path / run / "student/model.safetensors").read_bytes() for run in ("run", "b"))
    assert old != new


def test_a_loss_that_is_edited_beside_a_built_in_model_is_compiled_again(edit, config, tmp_path):
    config["loss"] = {"soft": "mine:loss"}
    before = kdjax.distill(config)["student"]["first_step"]
    edit(student="student + 9")
    after = kdjax.distill(config, [f"workdir={tmp_path}/b"])["student"]["first_step"]
    assert after["soft_loss"] > before["soft_loss"] + 10


def test_under_other_versions_code_is_known_by_its_values(edit, config, tmp_path, monkeypatch):
    config["student"] = {"model": "mine:Net"}
    first = kdjax.distill(config)
    monkeypatch.setattr(behaviour, "environment", lambda: "a later JAX")
    edit(inputs="x + 0")
    assert kdjax.distill(config) == first

    monkeypatch.setattr(behaviour, "environment", lambda: "a still later JAX")
    edit(inputs="-x")
    with pytest.raises(KdjaxError, match="is not the same"):
        kdjax.distill(config)
    with pytest.raises(KdjaxError, match="no longer computes what it did"):
        kdjax.load(tmp_path / "run/student", trust="mine:Net")


def test_a_fault_in_training_mode_is_found_before_the_teacher_trains(config, tmp_path):
    config |= {"teacher": {"model": "mlp"}, "student": {"model": "tests.own_code:ForgottenRngs"}}
    with pytest.raises(KdjaxError, match=r"ForgottenRngs in training: .*rngs"):
        kdjax.distill(config)
    assert not (tmp_path / "run").exists()
