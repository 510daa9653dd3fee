"""What fine-tuning recipes expect."""

import shutil

import chex
import jax
import numpy as np
import pytest

import kdjax
from kdjax import KdjaxError
from kdjax.backends.cpu import divergence
from kdjax.backends.mesh import Devices
from kdjax.config.training import TrainConfig
from kdjax.data.dataset import Source, Split
from kdjax.data.loader import Loader
from kdjax.data.preprocessing import Preprocessing
from kdjax.data.tokens import Tokens
from kdjax.models.inference import predict_logits
from kdjax.models.model import Model
from kdjax.models.pure_module import PureModule, Variables
from kdjax.training import Recipe, Settings
from kdjax.training.feed import Feed
from tests import helpers
from tests.runs.test_resume import unfinish


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_weight_decay_can_spare_biases_and_norms(optimizer):
    student = helpers.predictor("tests.own_code:NormedMLP", (28, 28, 1))
    batch = helpers.random_batch(8, (28, 28, 1), hard_weight=0.0, soft_weight=0.0, weight_decay=1.0)
    for on, expected in (("all", {1, 2}), ("matrices", {2})):
        recipe, state = helpers.recipe_and_state(student, optimizer=optimizer, weight_decay_on=on)
        after = jax.jit(recipe.step)(state, batch)[0].params["model"]
        assert {
            x.ndim for name, x in state.params["model"].items() if (after[name] != x).any()
        } == expected


@pytest.mark.parametrize("steps", [7, 38, 45])
def test_a_budget_in_steps(steps, config, tmp_path):
    changes = [
        f"train.steps={steps}",
        "train.schedule=linear",
        "train.warmup_steps=2",
        "baseline=true",
    ]
    summary = kdjax.distill(config, changes)
    for role in ("student", "baseline"):
        last = helpers.rows(tmp_path / "run", role)[-1]
        assert (last["step"], last["epoch"]) == (steps, -(-steps // 19))
        assert last["learning_rate"] == pytest.approx(3e-3 / (steps - 2))
    assert kdjax.distill(config, changes) == summary


def test_the_best_epoch_is_kept_through_a_resume(config, tmp_path):
    # The rate jumps after three epochs, and ruins the model.
    config["train"] |= {
        "epochs": 5,
        "keep": "best",
        "schedule": "step",
        "milestones": [3],
        "decay": 300,
    }
    with pytest.raises(KdjaxError, match=r"set data\.validation"):
        kdjax.distill(config)
    changes, run = ["data.validation=100", "checkpoint_seconds=0"], tmp_path / "run"
    student = kdjax.distill(config, changes)["student"]
    scores = [row["validation_accuracy"] for row in helpers.rows(run)]
    assert (
        student["validation_accuracy"]
        == scores[student["kept_epoch"] - 1]
        == max(scores)
        > scores[-1] + 0.2
    )

    kept = helpers.weights(run)
    shutil.rmtree(unfinish(run)[0])
    kdjax.distill(config, changes)
    chex.assert_trees_all_equal(helpers.weights(run), kept)


def test_each_pair_has_its_own_weight_and_options():
    student, shapes = helpers.predictor("mlp", hidden=[5, 5]), {"t": (5,)}
    batch = helpers.random_batch(8, features=shapes)

    def term(first, second):
        pairs = [
            {"student": f"hidden{n}", "teacher": "t"} | own for n, own in ((1, first), (2, second))
        ]
        recipe, state = helpers.recipe_and_state(student, shapes, {"features": pairs})
        return float(recipe.step(state, batch)[1]["feature_loss"])

    first, second = term({"weight": 1}, {"weight": 0}), term({"weight": 0}, {"weight": 1})
    assert term({"weight": 2}, {"weight": 5}) == pytest.approx(2 * first + 5 * second)
    assert term({"weight": 1, "options": {"normalize": False}}, {"weight": 0}) > 2 * first
    with pytest.raises(KdjaxError, match="did you mean normalize"):
        term({"weight": 1, "options": {"normalise": False}}, {"weight": 0})


def test_the_trainer_takes_wide_logits_to_the_kernel_with_the_same_result(monkeypatch):
    recipe, state = helpers.recipe_and_state(helpers.predictor("mlp", hidden=[4]))
    batch = helpers.random_batch(50, mask=np.arange(50) < 45)
    batch.labels[5:30] = -1
    whole = jax.jit(lambda: recipe.step(state, batch))()
    monkeypatch.setattr(divergence, "covers", lambda logits: True)
    fused = jax.jit(lambda: recipe.step(state, batch))
    assert "kdjax_divergence" in fused.lower().as_text()
    chex.assert_trees_all_close(fused(), whole, rtol=1e-5, atol=1e-6)


def test_an_example_can_be_a_dict_of_arrays():
    class Masked(Tokens, frozen=True):
        def blank(self, count):
            return dict.fromkeys(("ids", "mask"), super().blank(count))

    def apply(variables, x, key, context):
        return (variables.params["table"][x["ids"]] * x["mask"][..., None]).sum(1), {}

    random, task, modality = np.random.default_rng(0), helpers.numbered(2), Masked(shape=(2,))
    ids, place = random.integers(2, size=(90, 2), dtype=np.int32), random.integers(2, size=90)
    source = Source.of({"ids": ids, "mask": np.eye(2, dtype=np.int32)[place]})
    loader = Loader(
        Split.whole(source, task, ids[np.arange(90), place], "x"), modality, Devices.first(), 1
    )
    start = Variables({"table": np.zeros((2, 2), np.float32)}, {})
    steps = Preprocessing(inputs=modality, shape=(2,), mean=(0,), std=(1,))
    model = Model(
        "own:masked", {}, steps, task, PureModule(lambda _: start, apply, start), "logits"
    )

    recipe = Recipe.of(model, TrainConfig(), kdjax.load_config("digits").loss.without_teacher())
    state = recipe.init(start, 0)
    for chunk in Feed(loader, 90, 30, 0, None, recipe, 3).chunks(0, 1, print):
        for n in range(3):
            batch = jax.tree.map(lambda x, n=n: x[n], chunk.batches)
            state, _ = recipe.step(state, batch._replace(settings=Settings(0.1)))
    assert (predict_logits(model, state.variables, loader).argmax(-1) == loader.split.labels).all()
