"""What must hold for each loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.losses.cases import LOSSES, ON_LOGITS, inputs

every_loss = pytest.mark.parametrize("name", LOSSES)


def evaluate(name, student, teacher, where=None):
    function = jax.value_and_grad(lambda s, t, w: LOSSES[name](s, t, where=w), argnums=(0, 1))
    return jax.jit(function)(student, teacher, where)


@every_loss
def test_no_gradient_reaches_the_teacher(name):
    _, (student, teacher) = evaluate(name, *inputs(name))
    assert student.any()
    assert not teacher.any()


@every_loss
def test_ignored_rows_do_not_leak(name):
    student, teacher = inputs(name)
    keep = np.array([1, 0, 1, 1, 0, 1], bool)
    expected, (expected_gradient, _) = evaluate(name, student[keep], teacher[keep])
    student[~keep] = teacher[~keep] = np.nan
    value, (gradient, _) = evaluate(name, student, teacher, keep)
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    np.testing.assert_allclose(gradient[keep], expected_gradient, rtol=1e-4, atol=1e-6)
    assert not gradient[~keep].any()

    value, (gradient, _) = evaluate(name, student, teacher, np.zeros(6, bool))
    assert value == 0
    assert not gradient.any()


@every_loss
def test_awkward_inputs_give_ordinary_numbers(name):
    student, teacher = inputs(name)
    twice = [0, 0, 1, 1, 2, 2]
    cases = [(0 * student, teacher), (student, 0 * teacher), (0 * student, 0 * teacher)]
    cases += [
        (student[twice], teacher[twice]),
        (student[[0] * 6], teacher),
        (student[:1], teacher[:1]),
    ]
    for case in cases:
        value, (gradient, _) = evaluate(name, *case)
        assert np.isfinite(value)
        assert np.abs(gradient).max() < 1e3
    value, (gradient, _) = evaluate(name, 1e4 * np.sign(student), 1e4 * np.sign(teacher))
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()


@every_loss
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_float32_arithmetic_on_the_same_values(name, dtype):
    narrow = (100 * inputs(name)).astype(dtype)  # their squares overflow float16
    value, (gradient, _) = evaluate(name, *narrow)
    assert value.dtype == jnp.float32
    np.testing.assert_allclose(value, evaluate(name, *narrow.astype(np.float32))[0], rtol=1e-6)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("name", ON_LOGITS)
def test_any_leading_axes_are_rows(name):
    student, teacher = inputs(name, rows=12)
    keep = np.arange(12) % 5 > 0
    nested = evaluate(
        name, student.reshape(2, 3, 2, 7), teacher.reshape(2, 3, 2, 7), keep.reshape(2, 3, 2)
    )
    np.testing.assert_allclose(nested[0], evaluate(name, student, teacher, keep)[0], rtol=1e-5)


@every_loss
def test_shapes_are_never_broadcast(name):
    student, teacher = inputs(name)
    with pytest.raises(AssertionError):
        LOSSES[name](student, teacher[:1])
    with pytest.raises(AssertionError):
        LOSSES[name](student, teacher, where=np.ones(1, bool))
