import functools

import chex
import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import kdjax
from experiments.scaling import collectives, compile_step
from kdjax.backends.mesh import Devices
from kdjax.data.loader import _assemble
from kdjax.data.views import View
from kdjax.models.inference import forward
from kdjax.training import Batch
from tests import helpers
from tests.kernels.through import convolve
from tests.losses.cases import LOSSES, inputs
from tests.text import tiny

UNEVEN = np.array([1, 1, 0, 0, 1, 0, 1, 1, 0, 0, 0, 1, 1, 1, 0, 0], bool)
FEATURES = {"t": (2, 2, 5)}


def by_device(tree):
    return jax.tree.map(lambda x: x.reshape(8, -1, *x.shape[1:]), tree)


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_has_its_one_device_value_and_gradient(name):
    student, teacher = inputs(name, rows=16)

    def differentiate(student, teacher, where, axis_name=None):
        def loss(weights):
            return LOSSES[name](student * weights, teacher, where=where, axis_name=axis_name)

        value, gradient = jax.value_and_grad(loss)(
            np.linspace(1, 2, student.shape[-1], dtype=np.float32)
        )
        return value, gradient if axis_name is None else jax.lax.pmean(gradient, axis_name)

    arguments, devices = (student, teacher, UNEVEN), Devices.first()
    named = functools.partial(differentiate, axis_name="batch")
    found = [
        jax.jit(differentiate)(*devices.shard(arguments)),
        jax.jit(jax.shard_map(named, mesh=devices.mesh, in_specs=P("batch"), out_specs=P()))(
            *arguments
        ),
        jax.tree.map(lambda x: np.asarray(x)[3], jax.pmap(named, "batch")(*by_device(arguments))),
    ]
    for result in found:
        chex.assert_trees_all_close(
            jax.device_get(result), jax.jit(differentiate)(*arguments), rtol=1e-4, atol=1e-6
        )


@pytest.mark.parametrize(("name", "accumulate"), [("resnet8", 1), ("mlp", 2)])
def test_the_step_is_alike_on_1_2_and_8_devices_and_under_pmap_and_shard_map(name, accumulate):
    layer, method = {"resnet8": ("layer2", "fitnet"), "mlp": ("hidden1", "mse")}[name]
    loss = {"features": [{"student": layer, "teacher": "t", "loss": method}], "feature_weight": 0.2}
    recipe, start = helpers.recipe_and_state(
        helpers.predictor(name), FEATURES, loss, accumulate=accumulate
    )
    batches = [
        helpers.random_batch(
            16,
            features=FEATURES,
            seed=seed,
            mask=np.roll(UNEVEN, seed),
            feature_weight=0.2,
            learning_rate=0.003,
        )
        for seed in range(3)
    ]

    def train(step, place):
        state = start
        for batch in batches:
            state, _ = step(
                state, place(batch._replace(settings=None))._replace(settings=batch.settings)
            )
        return jax.device_get((state.params, state.buffers))

    named, split = functools.partial(recipe.step, axis_name="batch"), P("batch")
    mapped = jax.pmap(named, "batch", in_axes=(None, Batch(0, 0, 0, 0, None, None)), out_axes=None)
    specs = (P(), Batch(split, split, split, split, None, P()))
    sharded = jax.jit(
        jax.shard_map(named, mesh=Devices.first().mesh, in_specs=specs, out_specs=P())
    )
    one, *others = [train(jax.jit(recipe.step), Devices.first(count).shard) for count in (1, 2, 8)]
    for other in [*others, train(mapped, by_device), train(sharded, lambda rows: rows)]:
        chex.assert_trees_all_close(other, one, atol=1e-5)
    assert (
        max(np.abs(one[0]["model"][k] - start.params["model"][k]).max() for k in one[0]["model"])
        > 1e-3
    )


def test_a_depthwise_kernel_gets_the_gradient_of_the_whole_batch():
    random = np.random.default_rng(0)
    kernel, x = (random.standard_normal(s, np.float32) for s in ((3, 3, 1, 4), (16, 6, 6, 4)))
    settings = (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"), 4
    gradient = jax.grad(lambda kernel, x: (convolve(x, kernel, *settings) ** 2).sum())
    mesh, specs = Devices.first().mesh, (P(), P("batch"))
    sharded = jax.jit(jax.shard_map(gradient, mesh=mesh, in_specs=specs, out_specs=P()))
    np.testing.assert_allclose(sharded(kernel, x), gradient(kernel, x), rtol=1e-4)


@pytest.mark.parametrize("name", ["mlp", "resnet8", "resnet8x4"])
def test_the_compiled_step_sends_only_gradients_batch_statistics_and_a_few_sums(name):
    student = helpers.predictor(name, (16, 16, 3))
    recipe, state = helpers.recipe_and_state(student)
    found = collectives(
        compile_step(recipe, state, helpers.random_batch(64, (16, 16, 3)), Devices.first())
    )
    assert {kind for kind, _ in found} == {"all-reduce"}
    # Batch norm's sums go forward, and their gradients come back as those of its parameters.
    needed = student.model.parameters + sum(
        buffer.size for buffer in student.variables.buffers.values()
    )
    assert needed <= sum(values for _, values in found) <= needed + 16


def test_gathering_augmenting_and_the_teacher_send_nothing():
    devices, teacher = Devices.first(), helpers.predictor("resnet8")
    view = devices.shard(
        View(np.zeros((3, 16, 1), np.int32), np.zeros((3, 16, 1, 2), np.int32)), axis=1
    )
    arguments = devices.replicate(helpers.images(50)), None, view, 2, devices
    assert not collectives(_assemble.lower(*arguments).compile())
    run = forward(teacher.model, devices.replicate(teacher.variables), devices, ("layer2",))
    assert not collectives(run.func.lower(*run.args, _assemble(*arguments)).compile())


def test_the_reference_batch_of_12_runs(config, capsys):
    assert kdjax.distill(config, ["train.batch_size=12"])["student"]["test_accuracy"] > 0.7
    assert "Using 6 of the devices" in capsys.readouterr().out


def test_texts_give_the_same_student_on_eight_devices_as_on_one(tmp_path, monkeypatch):
    tiny.saved(tmp_path / "bert")
    x, y = tiny.reviews(48)
    job = {
        "data": {"x_train": x, "y_train": y, "x_test": x[:5], "y_test": y[:5]},
        "teacher": {"weights": tmp_path / "bert", "min_accuracy": 0, "classes": ["no", "yes"]},
        "student": {"from_teacher": {"layers": 1}},
        "loss": {"features": [{"loss": "hidden", "weight": 1}]},
        "train": {"epochs": 1, "batch_size": 16, "optimizer": "sgd", "learning_rate": 0.1},
        "baseline": False,
    }
    kdjax.distill(workdir=tmp_path / "eight", **job)
    monkeypatch.setattr(Devices, "for_batch", lambda size: Devices.first(1))
    kdjax.distill(workdir=tmp_path / "one", **job)
    found = (helpers.weights(tmp_path / name) for name in ("eight", "one"))
    chex.assert_trees_all_close(*found, atol=1e-5)
