"""Values and gradients in float32, against PyTorch in float64 on the same inputs."""

import functools

import jax
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import kdjax
from tests.parity import formulas

SEEDS = range(6)


def assert_agree(ours, theirs, student):
    value, gradient = jax.jit(jax.value_and_grad(ours))(student)
    leaf = wide(student).requires_grad_()
    expected = theirs(leaf)
    (expected_gradient,) = torch.autograd.grad(expected, leaf)
    assert value.dtype == np.float32
    np.testing.assert_allclose(value, expected.item(), rtol=1e-5)
    assert (
        np.abs(gradient - expected_gradient.numpy()).max() <= 1e-5 * expected_gradient.abs().max()
    )


def wide(array):
    return torch.tensor(array, dtype=torch.float64)


def logits(seed):
    random = np.random.default_rng(seed)
    rows, classes = int(random.integers(3, 40)), int(random.choice([3, 10, 100, 1000]))
    student, teacher = 4 * random.standard_normal((2, rows, classes), np.float32)
    return student, teacher, random.integers(classes, size=rows), float(random.uniform(0.8, 10))


SOFT = {
    "kl": (kdjax.kl_div_loss, formulas.kl),
    "reverse_kl": (kdjax.reverse_kl_loss, formulas.reverse_kl),
    "jsd": (kdjax.jsd_loss, formulas.jsd),
    "skewed jsd": (
        functools.partial(kdjax.jsd_loss, beta=0.2),
        functools.partial(formulas.jsd, beta=0.2),
    ),
    "dist": (kdjax.dist_loss, formulas.dist),
}
FEATURE = {
    "mse": (kdjax.mse_feature_loss, formulas.mse),
    "fitnet": (functools.partial(kdjax.mse_feature_loss, normalize=False), F.mse_loss),
    "review": (kdjax.review_loss, formulas.review),
    "attention": (kdjax.attention_loss, formulas.attention),
    "nst": (kdjax.nst_loss, formulas.nst),
    "similarity": (kdjax.similarity_loss, formulas.similarity),
    "pkt": (kdjax.pkt_loss, formulas.pkt),
    "rkd": (kdjax.rkd_loss, formulas.rkd),
}


@pytest.mark.parametrize("seed", SEEDS)
def test_hard(seed):
    student, teacher, labels, _ = logits(seed)
    for given in (labels, np.asarray(jax.nn.softmax(teacher))):
        target = torch.tensor(given) if given is labels else wide(given)
        assert_agree(
            functools.partial(kdjax.cross_entropy_loss, labels=given),
            functools.partial(F.cross_entropy, target=target),
            student,
        )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", SOFT)
def test_soft(name, seed):
    (ours, theirs), (student, teacher, _, T) = SOFT[name], logits(seed)
    assert_agree(lambda s: ours(s, teacher, T), lambda s: theirs(s, wide(teacher), T), student)


@pytest.mark.parametrize("seed", SEEDS)
def test_dkd(seed):
    student, teacher, labels, T = logits(seed)
    assert_agree(
        lambda s: kdjax.dkd_loss(s, teacher, labels, T, target_weight=0.5, non_target_weight=6),
        lambda s: formulas.dkd(s, wide(teacher), torch.tensor(labels), T, 0.5, 6),
        student,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_standardisation(seed):
    student, teacher, *_ = logits(seed)
    assert_agree(
        lambda s: kdjax.kl_div_loss(*map(kdjax.standardize_logits, (s, teacher)), 2.0),
        lambda s: formulas.kl(*map(formulas.standardize, (s, wide(teacher))), 2.0),
        student,
    )


@pytest.mark.parametrize("seed", SEEDS[:3])
@pytest.mark.parametrize("name", FEATURE)
def test_feature(name, seed):
    (ours, theirs), random = FEATURE[name], np.random.default_rng(seed)
    rows, side, width = random.integers(3, 10), (2, 7, 8)[seed], random.integers(2, 9)
    other = width if name in ("mse", "fitnet", "review") else width + 3
    offsets = random.standard_normal((2, rows, 1, 1, 1), np.float32)
    student = offsets[0] + random.standard_normal((rows, side, side, width), np.float32)
    teacher = offsets[1] + random.standard_normal((rows, side, side, other), np.float32)
    assert_agree(
        lambda s: ours(s, teacher),
        lambda s: theirs(s.movedim(-1, 1), wide(teacher).movedim(-1, 1)),
        student,
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_fused(seed):
    student, teacher, labels, T = logits(seed)
    hard, soft, feature = np.random.default_rng(seed).random(3).tolist()

    def ours(s):
        return kdjax.distillation_loss(
            s,
            teacher,
            labels,
            temperature=T,
            hard_weight=hard,
            soft_weight=soft,
            feature_weight=feature,
            student_features=[s, s[:, :2] + 20],
            teacher_features=[teacher, teacher[:, :2]],
        )[0]

    def theirs(s):
        t = wide(teacher)
        features = (formulas.mse(s, t) + formulas.mse(s[:, :2] + 20, t[:, :2])) / 2
        return (
            hard * F.cross_entropy(s, torch.tensor(labels))
            + soft * formulas.kl(s, t, T)
            + feature * features
        )

    assert_agree(ours, theirs, student)
