"""What can be checked of a GPU or a TPU with none at hand. None of it is a measurement on one."""

import chex
import jax
import numpy as np
import pytest

from kdjax import backends, sweep
from kdjax.backends.backend import Backend
from kdjax.backends.mesh import Devices
from kdjax.config.loss import LossConfig
from kdjax.config.training import TrainConfig
from kdjax.data.loader import Loader
from kdjax.data.preprocessing import Preprocessing
from kdjax.data.text.packing import pack
from kdjax.data.text.sequences import Sequences
from kdjax.data.text.texts import Texts
from kdjax.losses.linear import HiddenLogits
from kdjax.models import families
from kdjax.models.model import build_model
from kdjax.tasks.language import LanguageModelling
from kdjax.training import Batch, Recipe, Settings, Targets
from tests import helpers

FAMILIES = {
    "mlp": ("mlp", {"hidden": [64]}),
    "resnet8": ("resnet8", {}),
    "resnet18": ("resnet18", {}),
    "wrn": ("wrn_10_1", {}),
    "mobilenet": ("mobilenetv3_small_100", {}),
    "convnext": ("convnext_tiny", {}),
    "vit": ("vit_tiny_patch16_224", {"depth": 1}),
    "encoder": ("encoder", {"vocabulary": 64, "width": 32, "depth": 1, "hidden": 64}),
    "decoder": ("decoder", {"width": 32, "depth": 1, "hidden": 64}),
}


def step_of(name, options, rows=4, tokens=56, length=16, **train):
    """A recipe, its model's variables and a batch."""
    random, task = np.random.default_rng(0), helpers.numbered(10)
    batch = helpers.random_batch(rows, (32, 32, 3), mask=np.arange(rows) > 0, learning_rate=0.01)
    inputs = {"shape": (32, 32, 3), "kind": "pixels"}
    if name == "encoder":
        texts = [np.stack([ids, 0 * ids]) for ids in random.integers(64, size=(rows, 9))]
        inputs, batch = Texts.of(["text"]), batch._replace(inputs=pack(texts, multiple=8))
    elif name == "decoder":
        inputs = Sequences(shape=(3, length), vocabulary=tokens)
        task, width = LanguageModelling(tuple(map(str, range(tokens)))), options["width"]
        examples = inputs.conform(random.integers(tokens, size=(rows, length)), "")
        examples[:, 2] = np.where(np.tri(rows, length, 2, bool), examples[:, 0, ::-1], -1)
        states, head = (
            random.standard_normal((*x, width), np.float32) for x in ((rows, length), (tokens,))
        )
        targets, counts = Targets(HiddenLogits(states, None), {}), (examples[:, 2] >= 0).sum(1)
        batch = Batch(examples, counts, batch.mask, targets, None, Settings(0.01), head)
    shape = dict(inputs)["shape"]
    steps = Preprocessing(inputs=inputs, shape=shape, mean=(0.5,), std=(0.25,))
    model = build_model(name, options, steps, task)
    recipe = Recipe.of(model, TrainConfig(**{"optimizer": "sgd"} | train), LossConfig())
    return recipe, model.module.init(0), batch


@pytest.fixture
def accelerator(monkeypatch):
    jax.clear_caches()
    monkeypatch.setattr(backends, "current", lambda: Backend("any"))
    yield
    jax.clear_caches()


def test_each_familys_step_lowers_for_cuda_and_tpu(accelerator):
    covered = {families.family_of(name) for name, _ in FAMILIES.values()}
    assert covered == set(families.FAMILIES)
    for name, options in FAMILIES.values():
        recipe, variables, batch = step_of(name, options, precision="bfloat16")
        traced = jax.jit(recipe.step).trace(recipe.init(variables, 0), batch)
        text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
        assert "bf16" in text
        assert "custom_call @kdjax" not in text


def test_an_accelerators_policy_trains_the_same_models(config, tmp_path, request):
    config["train"] |= {"augment": {"shift": 1}, "optimizer": "sgd"}
    given = [
        "--config",
        str(helpers.saved(config, tmp_path / "c.yaml")),
        "--grid=loss.temperature=1,2",
    ]
    assert sweep.main([*given, f"workdir={tmp_path}/own"]) == 0
    request.getfixturevalue("accelerator")
    assert sweep.main([*given, f"workdir={tmp_path}/theirs"]) == 0
    for member in "members/1-seed0", "members/2-seed0":
        found = (helpers.weights(tmp_path / name / member) for name in ("own", "theirs"))
        chex.assert_trees_all_close(*found, atol=1e-5)


def test_a_held_out_split_shares_the_devices_copy(arrays, accelerator):
    data = helpers.dataset(arrays, validation=50)
    train = Loader(data.train, data.modality, Devices.first(), 1)
    assert train._resident is train.of(data.validation)._resident is not None
