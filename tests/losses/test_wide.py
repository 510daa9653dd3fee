"""The forms for wide logits give what the plain formulas do, without holding as much."""

import chex
import jax
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec as P
from torch.nn import functional as F

import kdjax
from kdjax.backends.mesh import Devices
from tests.parity import formulas

RANDOM = np.random.default_rng(0)
CLASSES = 50_257
LABELS, MASK = RANDOM.integers(CLASSES, size=(3, 31)), RANDOM.random((3, 31)) < 0.8
HIDDEN, THEIRS = (RANDOM.standard_normal((3, 31, width), np.float32) for width in (6, 9))
KERNEL, THEIR_KERNEL = (RANDOM.standard_normal((width, CLASSES), np.float32) for width in (6, 9))


def from_logits(hidden, kernel, temperature, **rows):
    logits = hidden @ kernel, THEIRS @ THEIR_KERNEL
    return kdjax.distillation_loss(
        *logits, LABELS, temperature=temperature, hard_weight=0.3, where=MASK, **rows
    )


def from_hidden(hidden, kernel, temperature, **rows):
    return kdjax.linear_distillation_loss(
        hidden,
        kernel,
        THEIRS,
        THEIR_KERNEL,
        LABELS,
        temperature=temperature,
        hard_weight=0.3,
        where=MASK,
        block_rows=20,
        **rows,
    )


@pytest.mark.parametrize("loss", [from_logits, from_hidden])
def test_value_and_gradients_match_pytorch(loss):
    leaves = [
        torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (HIDDEN, KERNEL, 2.0)
    ]
    logits, teacher = (
        (leaves[0] @ leaves[1])[MASK],
        torch.tensor(THEIRS @ THEIR_KERNEL)[MASK].double(),
    )
    soft = formulas.kl(logits, teacher, leaves[2])
    expected = 0.3 * F.cross_entropy(logits, torch.tensor(LABELS[MASK])) + 0.5 * soft
    (total, terms), gradients = jax.jit(jax.value_and_grad(loss, (0, 1, 2), has_aux=True))(
        HIDDEN, KERNEL, 2.0
    )
    np.testing.assert_allclose(
        [total, terms["soft_loss"]], [expected.item(), soft.item()], rtol=1e-5
    )
    for ours, theirs in zip(gradients, torch.autograd.grad(expected, leaves), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * theirs.abs().max().item())


@pytest.mark.parametrize("loss", [from_logits, from_hidden])
def test_under_shard_map(loss):
    def gradient(hidden, kernel, axis_name=None):
        return jax.grad(lambda kernel: loss(hidden, kernel, 2.0, axis_name=axis_name)[0])(kernel)

    mapped = jax.shard_map(
        lambda *a: gradient(*a, "batch"),
        mesh=Devices.first(1).mesh,
        in_specs=(P("batch"), P()),
        out_specs=P(),
    )
    chex.assert_trees_all_close(
        jax.jit(mapped)(HIDDEN, KERNEL), jax.jit(gradient)(HIDDEN, KERNEL), atol=1e-6
    )


def test_the_terms_of_wide_logits_have_gradients_too():
    found = jax.jit(jax.grad(lambda hidden: from_logits(hidden, KERNEL, 2.0)[1]["hard_loss"]))(
        HIDDEN
    )
    expected = jax.jit(
        jax.grad(lambda hidden: kdjax.cross_entropy_loss(hidden @ KERNEL, LABELS, where=MASK))
    )(HIDDEN)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_no_temporary_is_as_large_as_the_logits():
    def temporaries(loss, *shapes):
        floats = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
        step = jax.jit(jax.value_and_grad(loss, (0, 1), has_aux=True))
        return (
            step.lower(*floats, np.zeros(2**14, np.int32))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    logits = 4 * 2**14 * 32_000
    assert (
        temporaries(kdjax.linear_distillation_loss, *[(2**14, 64), (64, 32_000)] * 2) < logits / 3
    )
    if jax.default_backend() == "cpu":
        assert temporaries(kdjax.distillation_loss, *[(2**14, 32_000)] * 2) < logits / 3
