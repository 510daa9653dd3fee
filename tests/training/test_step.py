import chex
import jax
import numpy as np
import pytest
from flax import linen, nnx

from experiments.scaling import compile_step
from kdjax.backends.mesh import Devices
from kdjax.models.layers import BatchNorm, Context, Init
from kdjax.models.pure_module import from_linen, from_nnx
from kdjax.training import methods
from kdjax.training.loss_scale import GROWTH_INTERVAL, LossScale
from tests import helpers


def mlp(**options):
    return helpers.predictor("mlp", hidden=[12], **options)


def test_the_projection_and_the_student_both_train_on_the_feature_term():
    loss = {"features": [{"student": "hidden1", "teacher": "t"}], "feature_weight": 1}
    recipe, state = helpers.recipe_and_state(mlp(), {"t": (5,)}, loss)
    batch = helpers.random_batch(
        8, features={"t": (5,)}, hard_weight=0, soft_weight=0, feature_weight=1
    )
    after, _ = jax.jit(recipe.step)(state, batch)
    changed = jax.tree.map(lambda a, b: bool((a != b).any()), state.params, after.params)
    assert all(changed["adapters"].values())
    assert len(changed["adapters"]) == 2
    assert changed["model"]["fc1.weight"]
    assert not changed["model"]["fc2.weight"]


@pytest.mark.parametrize("name", ["resnet8", "tests.own_code:NnxNet", "tests.own_code:LinenNet"])
def test_padding_changes_nothing_even_in_batch_norm(name):
    recipe, state = helpers.recipe_and_state(helpers.predictor(name))
    padded = helpers.random_batch(8, mask=[1] * 5 + [0] * 3)
    exact = jax.tree.map(lambda x: x[:5], padded._replace(settings=None))._replace(
        settings=padded.settings
    )
    after = jax.jit(recipe.step)(state, padded)
    chex.assert_trees_all_close(after, jax.jit(recipe.step)(state, exact), atol=1e-5, rtol=1e-5)
    assert not all(jax.tree.leaves(jax.tree.map(np.array_equal, after[0].buffers, state.buffers)))


def test_unlabelled_rows_get_only_the_teachers_terms():
    recipe, state = helpers.recipe_and_state(mlp())
    batch, step = helpers.random_batch(8), jax.jit(recipe.step)
    partly = step(state, batch._replace(labels=np.where(np.arange(8) < 3, batch.labels, -1)))[1]
    assert partly["soft_loss"] == step(state, batch)[1]["soft_loss"]
    assert partly["hard_loss"] == step(state, batch._replace(mask=np.arange(8) < 3))[1]["hard_loss"]


def test_mixed_labels_count_by_their_shares():
    recipe, state = helpers.recipe_and_state(mlp())
    batch, step = helpers.random_batch(8), jax.jit(recipe.step)
    other = batch.labels[::-1]
    first, second = (
        step(state, batch._replace(labels=y))[1]["hard_loss"] for y in (batch.labels, other)
    )
    mixed = step(state, batch._replace(mixed_with=(other, np.full(8, 0.25, np.float32))))[1]
    assert mixed["hard_loss"] == pytest.approx(0.75 * first + 0.25 * second)


@pytest.mark.parametrize("parts", [2, 4])
def test_accumulation_equals_the_large_batch(parts):
    loss = {"features": [{"student": "hidden1", "teacher": "t"}], "feature_weight": 1}
    mask = [1, 1, 1, 0, 1, 0, 1, 0, 1, 1, 0, 0]  # with four parts, the last is all padding
    batch = helpers.random_batch(12, features={"t": (5,)}, mask=mask, feature_weight=3.0)
    batch.labels[[0, 4]] = -1
    results = []
    for accumulate in (1, parts):
        recipe, state = helpers.recipe_and_state(
            mlp(), {"t": (5,)}, loss, accumulate=accumulate, clip_norm=9
        )
        results.append(jax.jit(recipe.step)(state, batch))
    chex.assert_trees_all_close(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["resnet8", "tests.own_code:NnxNet", "tests.own_code:LinenNet"])
def test_half_precision_computes_narrow_and_keeps_float32(name, precision):
    recipe, state = helpers.recipe_and_state(helpers.predictor(name), precision=precision)
    batch = helpers.random_batch(8)
    after, metrics = jax.eval_shape(recipe.step, state, batch)
    kept = jax.tree.leaves((after.params, after.buffers, after.optimizer, metrics["loss"]))
    assert {leaf.dtype.name for leaf in kept} == {"float32"}
    (_, features), _ = jax.eval_shape(
        lambda v: recipe.model.apply(v, batch.inputs, None, precision), state.variables
    )
    assert {feature.dtype.name for feature in features.values()} == {precision}


def test_an_overflow_skips_the_step_and_lowers_the_scale():
    recipe, state = helpers.recipe_and_state(mlp(), precision="float16")
    step, batch = jax.jit(recipe.step), helpers.random_batch(8)
    after, metrics = step(state._replace(loss_scale=LossScale(np.float32(2**24))), batch)
    chex.assert_trees_all_equal((after.params, after.optimizer), (state.params, state.optimizer))
    assert (metrics["skipped"], after.loss_scale.scale, after.step, after.halted) == (
        True,
        2**23,
        1,
        False,
    )

    calm = LossScale(np.float32(2**8), np.int32(GROWTH_INTERVAL - 1))
    after, metrics = step(state._replace(loss_scale=calm), batch)
    assert (metrics["skipped"], after.loss_scale.scale) == (False, 2**9)
    wide, start = helpers.recipe_and_state(mlp())
    chex.assert_trees_all_close(after.params, jax.jit(wide.step)(start, batch)[0].params, atol=2e-4)


def test_a_loss_that_is_not_finite_freezes_the_state():
    recipe, state = helpers.recipe_and_state(mlp())
    step, bad = jax.jit(recipe.step), helpers.random_batch(8)
    bad.teacher.logits[0] = np.nan
    after = step(step(state, bad)[0], helpers.random_batch(8))[0]
    chex.assert_trees_all_equal(after, state._replace(halted=np.True_))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="only a CPU is slow at it")
@pytest.mark.parametrize("accumulate", [1, 2])
def test_no_convolution_is_ever_inside_a_loop(accumulate):
    student = helpers.predictor("tests.own_code:LinenNet")
    recipe, state = helpers.recipe_and_state(student, accumulate=accumulate)
    # Two steps in a call, as XLA would remove a loop of one by itself.
    compiled = compile_step(recipe, state, helpers.random_batch(8), Devices.first(), steps=2)
    assert " while(" not in compiled.as_text()


def test_weight_averaging():
    recipe, state = helpers.recipe_and_state(mlp(), average=0.5)
    after, _ = jax.jit(recipe.step)(state._replace(step=np.int32(1000)), helpers.random_batch(8))
    halfway = jax.tree.map(lambda a, b: (a + b) / 2, state.params["model"], after.params["model"])
    chex.assert_trees_all_close(after.variables.params, halfway, atol=1e-7)


@pytest.mark.parametrize("name", ["mlp", "tests.own_code:NnxNet", "tests.own_code:LinenNet"])
def test_dropout_differs_from_step_to_step(name):
    recipe, state = helpers.recipe_and_state(helpers.predictor(name, dropout=0.5))
    step, batch = jax.jit(recipe.step), helpers.random_batch(8)
    losses = [step(state._replace(step=np.int32(n)), batch)[1]["loss"] for n in (0, 1, 0)]
    assert losses[0] == losses[2] != losses[1]


@pytest.mark.parametrize("method", sorted(methods.FEATURE.keys() - {"minilm"}))
def test_every_loss_on_maps_is_lowered_by_steps_in_half_precision(method):
    shapes = {"t": (4, 4, 6)}
    loss = {"features": [{"student": "maps", "teacher": "t", "loss": method}], "feature_weight": 1}
    student = helpers.predictor("tests.own_code:NnxNet")
    recipe, state = helpers.recipe_and_state(
        student, shapes, loss, precision="bfloat16", optimizer="adam"
    )
    weights = {"hard_weight": 0.0, "soft_weight": 0.0, "feature_weight": 1.0}
    batch = helpers.random_batch(8, features=shapes, learning_rate=0.01, **weights)
    step, losses = jax.jit(recipe.step), []
    for _ in range(15):
        state, metrics = step(state, batch)
        losses.append(metrics["feature_loss"])
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.parametrize("kind", ["ours", "nnx", "linen"])
def test_batch_norm_where_the_mean_dwarfs_the_deviation(kind):
    x = 10_000 + np.random.default_rng(0).standard_normal((64, 5, 5, 3), np.float32)
    if kind == "linen":
        network = from_linen(linen.BatchNorm(), jax.ShapeDtypeStruct(x.shape, x.dtype))
    else:
        make = {
            "ours": lambda: BatchNorm(3, Init(0)),
            "nnx": lambda: nnx.BatchNorm(3, rngs=nnx.Rngs(0)),
        }
        network = from_nnx(lambda _: make[kind](), make[kind]())
    y, _ = jax.jit(network.apply, static_argnums=3)(
        network.init(0), x, jax.random.key(0), Context()
    )
    assert y.std() == pytest.approx(1, abs=0.01)
