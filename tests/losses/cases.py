"""Every loss as a function of (student, teacher, **rows), and inputs for it."""

import functools

import jax.numpy as jnp
import numpy as np

import kdjax
from kdjax.tasks.classification import Classification
from kdjax.training import methods


def _labels(teacher):
    return jnp.nan_to_num(teacher).argmin(-1)


def _standardised(student, teacher, **rows):
    return kdjax.kl_div_loss(*map(kdjax.standardize_logits, (student, teacher)), 2.0, **rows)


def _linear(student, teacher, **rows):
    kernel = np.eye(7, dtype=student.dtype)
    return kdjax.linear_distillation_loss(
        student, kernel, teacher, kernel, _labels(teacher), block_rows=4, **rows
    )[0]


ON_LOGITS = {
    name: functools.partial(loss, temperature=2.0)
    for name, loss in Classification.soft_losses.items()
} | {
    "dkd": lambda s, t, **rows: kdjax.dkd_loss(s, t, _labels(t), 2.0, **rows),
    "hard": lambda s, t, **rows: kdjax.cross_entropy_loss(s, _labels(t), **rows),
    "fused": lambda s, t, **rows: kdjax.distillation_loss(s, t, _labels(t), **rows)[0],
    "standardised": _standardised,
    "linear": _linear,
}
LOSSES = ON_LOGITS | {name: method.loss for name, method in methods.FEATURE.items()}


def inputs(name, rows=6, seed=0):
    shape = (
        (rows, 7)
        if name in ON_LOGITS
        else (rows, 5, 3, 2, 4)
        if name == "minilm"
        else (rows, 5, 5, 3)
    )
    return 2 * np.random.default_rng(seed).standard_normal((2, *shape), np.float32)
