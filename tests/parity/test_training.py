import chex
import jax
import numpy as np
import optax
import pytest
import torch
from torch.nn import functional as F

import kdjax
from experiments import torch_models
from kdjax.config.loss import LossConfig
from kdjax.config.training import TrainConfig
from kdjax.data.arrays import read_demo
from kdjax.formats import pytorch
from kdjax.models.adapters import Regressor, Review
from kdjax.models.layers import Context, Init
from kdjax.models.pure_module import from_nnx
from kdjax.training import Batch, Recipe, Settings, Targets
from kdjax.training.optimizer import Optimizer
from kdjax.training.schedule import Timetable
from tests import helpers
from tests.parity import formulas


def twin(classifier, tmp_path, **options):
    pytorch.write_state_dict(classifier.variables, tmp_path / "twin.pt")
    module = torch_models.build(classifier.model.name, **classifier.model.options | options)
    module.load_state_dict(torch.load(tmp_path / "twin.pt"))
    return module


def normalised(pixels):
    return (torch.tensor(pixels).movedim(-1, 1) / 255 - 0.5) / 0.25


@pytest.mark.parametrize(
    ("name", "theirs", "options", "clip"),
    [
        ("sgd", torch.optim.SGD, {"momentum": 0.9}, None),
        ("sgd", torch.optim.SGD, {"momentum": 0.8, "nesterov": True}, 0.5),
        ("adam", torch.optim.Adam, {}, None),
        ("adamw", torch.optim.AdamW, {}, 0.5),
        ("adamw", torch.optim.AdamW, {"betas": (0.9, 0.8)}, None),
    ],
)
def test_optimizers(name, theirs, options, clip):
    random = np.random.default_rng(0)
    ours = random.standard_normal(50, np.float32)
    leaf = torch.tensor(ours, requires_grad=True)
    reference = theirs([leaf], lr=0.02, weight_decay=0.1, **options)
    settings = Settings(0.02, weight_decay=0.1, momentum=options.get("momentum", 0.9))
    optimizer = Optimizer(
        name, options.get("nesterov", False), clip, options.get("betas", (0, 0.999))[1]
    )(settings)
    state = optimizer.init(ours)
    for gradient in random.standard_normal((30, 50), np.float32):
        updates, state = optimizer.update(gradient, state, ours)
        ours = optax.apply_updates(ours, updates)
        leaf.grad = torch.tensor(gradient)
        torch.nn.utils.clip_grad_norm_(leaf, clip or np.inf)
        reference.step()
    np.testing.assert_allclose(ours, leaf.detach(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", [(12, 40), (3, 3, 4, 20), (50,)])
def test_muon_on_a_matrix_and_a_kernel_and_adamw_on_a_bias(shape):
    random = np.random.default_rng(0)
    start = ours = random.standard_normal(shape, np.float32)
    leaf = torch.tensor(start.reshape(-1, shape[-1]), requires_grad=True)
    reference = torch.optim.Muon([leaf], 0.02, 0.1, 0.95, adjust_lr_fn="match_rms_adamw")
    if len(shape) == 1:
        reference = torch.optim.AdamW([leaf], 0.02, weight_decay=0.1)
    optimizer = Optimizer("muon")(Settings(0.02, weight_decay=0.1, momentum=0.95))
    state = optimizer.init(ours)
    for gradient in random.standard_normal((30, *shape), np.float32):
        updates, state = optimizer.update(gradient, state, ours)
        ours = optax.apply_updates(ours, updates)
        leaf.grad = torch.tensor(gradient).reshape(leaf.shape)
        reference.step()
    # PyTorch orthogonalises in bfloat16, and Optax corrects the momentum's bias.
    error = np.linalg.norm(ours - leaf.detach().numpy().reshape(shape))
    assert error < (0.05 if len(shape) > 1 else 1e-4) * np.linalg.norm(ours - start)


@pytest.mark.parametrize(
    ("train", "scheduler"),
    [
        ({"schedule": "cosine"}, lambda o: torch.optim.lr_scheduler.CosineAnnealingLR(o, 40)),
        (
            {"schedule": "step", "milestones": [1, 3]},
            lambda o: torch.optim.lr_scheduler.MultiStepLR(o, [10, 30]),
        ),
        ({"schedule": "linear"}, lambda o: torch.optim.lr_scheduler.LinearLR(o, 1, 0, 40)),
        ({"warmup_epochs": 1}, lambda o: torch.optim.lr_scheduler.LinearLR(o, 0.1, total_iters=9)),
    ],
)
def test_learning_rates(train, scheduler):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    scheduler, expected = scheduler(optimizer), []
    for _ in range(40):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    timetable = Timetable(TrainConfig(epochs=4, learning_rate=0.5, **train), LossConfig(), 10)
    np.testing.assert_allclose(timetable(np.arange(40), True).learning_rate, expected, rtol=1e-5)


def test_200_steps_of_the_reference_recipe(tmp_path):
    config, demo, shape = kdjax.load_config("mnist"), read_demo(), (28, 28, 1)
    teacher = helpers.predictor("mlp", shape, hidden=[1200, 1200])
    teacher.variables.params["fc3.weight"] *= 50  # as sure of itself as a trained one
    student = helpers.predictor("mlp", shape, seed=1, hidden=[20, 20])
    their_teacher, their_student = twin(teacher, tmp_path), twin(student, tmp_path)
    optimizer = torch.optim.Adam(their_student.parameters(), 1e-4)
    recipe = Recipe.of(student.model, config.train, config.loss)
    state, step = recipe.init(student.variables, 0), jax.jit(recipe.step)
    settings = Timetable(config.train, config.loss, 5000)(np.array(0), True)

    for rows in np.random.default_rng(0).permutation(4000)[:2400].reshape(200, 12):
        x, y = demo["x_train"][rows, ..., None], demo["y_train"][rows].astype(np.int32)
        state, ours = step(
            state, Batch(x, y, np.ones(12, bool), Targets(teacher(x), {}), None, settings)
        )
        logits = their_student(normalised(x))
        hard = F.cross_entropy(logits, torch.tensor(y).long())
        soft = formulas.kl(logits, their_teacher(normalised(x)).detach(), 7)
        total = 0.3 * hard + 0.7 * soft
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        found = [ours[name] for name in ("hard_loss", "soft_loss", "loss")]
        np.testing.assert_allclose(found, [hard.item(), soft.item(), total.item()], rtol=1e-5)


def test_20_fused_steps_of_a_cnn_with_batch_norm_and_projections(tmp_path):
    shapes = {"same": (4, 4, 24), "smaller": (1, 1, 40)}
    pairs = [{"student": "layer2", "teacher": "same"}, {"student": "layer3", "teacher": "smaller"}]
    student = helpers.predictor("resnet8")
    recipe, state = helpers.recipe_and_state(
        student, shapes, {"features": pairs, "feature_weight": 0.2}
    )
    module = twin(student, tmp_path)
    projections = {
        k: torch.tensor(v, requires_grad=True) for k, v in state.params["adapters"].items()
    }
    optimizer = torch.optim.SGD(
        [*module.parameters(), *projections.values()], 0.002, 0.9, weight_decay=5e-4
    )
    step, numbers = (
        jax.jit(recipe.step),
        {"soft_weight": 0.3, "feature_weight": 20.0, "weight_decay": 5e-4},
    )

    for seed in range(20):
        batch = helpers.random_batch(16, features=shapes, seed=seed, learning_rate=0.002, **numbers)
        state, ours = step(state, batch)
        logits, found = torch_models.run(module, normalised(batch.inputs), ["layer2", "layer3"])
        feature = 0
        for i, pair in enumerate(pairs):
            target = torch.tensor(batch.teacher.features[pair["teacher"]]).movedim(-1, 1)
            weight, bias = (projections[f"of.0.linear.{i}.{name}"] for name in ("weight", "bias"))
            projected = F.conv2d(found[pair["student"]], weight[:, :, None, None], bias)
            feature += formulas.mse(F.adaptive_avg_pool2d(projected, target.shape[2:]), target) / 2
        hard = F.cross_entropy(logits, torch.tensor(batch.labels).long())
        total = (
            0.5 * hard
            + 0.3 * formulas.kl(logits, torch.tensor(batch.teacher.logits), 4)
            + 20 * feature
        )
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        np.testing.assert_allclose(
            [ours["loss"], ours["feature_loss"]], [total.item(), feature.item()], rtol=2e-4
        )

    trained = {name: tensor.numpy() for name, tensor in module.state_dict().items()}
    params, buffers = state.variables
    chex.assert_trees_all_close(
        params | buffers, pytorch.from_state_dict(trained, student.model), atol=1e-3
    )


def adapt(kind, shapes):
    random = np.random.default_rng(0)
    network = from_nnx(lambda seed: kind(shapes, Init(seed)), kind(shapes, Init(None)))
    variables = network.init(0)
    pairs = [
        tuple(random.standard_normal((6, *shape), np.float32) for shape in pair) for pair in shapes
    ]
    adapted, _ = jax.jit(network.apply, static_argnums=3)(
        variables, pairs, jax.random.key(0), Context()
    )
    students = [
        torch.tensor(s[:, None, None] if s.ndim == 2 else s).movedim(-1, 1) for s, _ in pairs
    ]
    return (
        [student for student, _ in adapted],
        students,
        {k: torch.tensor(v) for k, v in variables.params.items()},
    )


def test_fitnets_regressor():
    (ours,), (x,), w = adapt(Regressor, [((4, 4, 3), (4, 4, 5))])
    x = F.conv2d(x, w["linear.0.weight"][:, :, None, None], w["linear.0.bias"])
    np.testing.assert_allclose(
        ours, F.batch_norm(x, None, None, training=True).relu().movedim(1, -1), atol=1e-5
    )


def test_reviewkds_fusion():
    ours, xs, w = adapt(Review, [((7, 7, 3), (7, 7, 5)), ((4, 4, 6), (4, 4, 7)), ((6,), (7,))])

    def conv_norm(x, name):
        x = F.conv2d(x, w[f"{name}.0.weight"].permute(3, 2, 0, 1), padding="same")
        return F.batch_norm(x, None, None, training=True)

    deeper = None
    for level in (2, 1, 0):
        x = conv_norm(xs[level], f"reduce.{level}")
        if deeper is not None:
            deeper = F.interpolate(deeper, x.shape[2:], mode="nearest")
            gate = w[f"gate.{level}.weight"][:, :, None, None], w[f"gate.{level}.bias"]
            gates = F.conv2d(torch.cat([x, deeper], 1), *gate).sigmoid()
            x = x * gates[:, :1] + deeper * gates[:, 1:]
        deeper = x
        np.testing.assert_allclose(
            ours[level], conv_norm(x, f"expand.{level}").movedim(1, -1), atol=1e-4
        )
