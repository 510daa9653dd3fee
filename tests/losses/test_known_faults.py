"""Faults that other implementations have shipped, each with its right value."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kdjax

STUDENT, TEACHER = np.zeros((1, 2), np.float32), np.log(np.float32([[3, 1]]))
soft = jax.jit(jax.value_and_grad(kdjax.kl_div_loss))


def near(value):
    return pytest.approx(value, abs=2e-6, rel=1e-6)


def test_sum_over_classes_in_the_right_direction():
    value, gradient = soft(STUDENT, TEACHER, 1.0)
    assert value == near(0.130812)
    assert gradient[0].tolist() == near([-0.25, 0.25])


def test_temperature_squared():
    assert soft(STUDENT, 2 * TEACHER, 2.0)[0] == near(0.523248)


def test_sequences_are_divided_by_all_their_rows():
    assert soft(np.tile(STUDENT, (2, 3, 1)), np.tile(TEACHER, (2, 3, 1)), 1.0)[0] == near(0.130812)


def test_no_log_of_a_softmax():
    assert soft(np.float32([[0, -200]]), STUDENT, 1.0)[0] == near(99.306853)


@pytest.mark.parametrize("excluded", [-np.inf, np.finfo(np.float32).min])
def test_excluded_classes(excluded):
    student, teacher = (np.append(x, np.float32([[excluded]]), 1) for x in (STUDENT, TEACHER))
    value, gradient = soft(student, teacher, 1.0)
    assert value == near(0.130812)
    assert gradient[0].tolist() == near([-0.25, 0.25, 0])
    for loss in (kdjax.reverse_kl_loss, kdjax.jsd_loss):
        assert loss(student, teacher, 0.5) == near(float(loss(STUDENT, TEACHER, 0.5)))
    assert kdjax.dkd_loss(student, teacher, np.array([0]), 1.0) == near(0.130812)
    assert kdjax.cross_entropy_loss(student, np.array([0])) == near(np.log(2))
    assert kdjax.standardize_logits(teacher)[0].tolist() == near([0.5**0.5, -(0.5**0.5), excluded])


def test_a_masked_row_of_nan():
    student, teacher = (np.append(x, [[np.nan] * 2], 0) for x in (STUDENT, TEACHER))
    assert kdjax.kl_div_loss(student, teacher, 1.0, where=np.array([True, False])) == near(0.130812)


@pytest.mark.parametrize("label", [4, -1])
def test_a_label_outside_the_classes(label):
    logits, labels = np.zeros((2, 4)), np.array([0, label])
    with pytest.raises(ValueError, match=f"row 1 has label {label}"):
        kdjax.cross_entropy_loss(logits, labels)
    assert np.isnan(jax.jit(kdjax.cross_entropy_loss)(logits, labels))  # never a plausible number
    assert kdjax.cross_entropy_loss(logits, labels, where=labels == 0) == near(np.log(4))


def test_normalising_a_zero_vector():
    value, gradient = jax.value_and_grad(kdjax.mse_feature_loss)(STUDENT, np.float32([[3, 4]]))
    assert value == near(0.5)
    assert gradient[0].tolist() == near([-0.6, -0.8])


def test_unequal_maps_are_refused_with_both_shapes():
    with pytest.raises(AssertionError, match=r"\(2, 8, 8, 32\).*\(2, 1, 1, 32\)"):
        kdjax.mse_feature_loss(jnp.ones((2, 8, 8, 32)), jnp.ones((2, 1, 1, 32)))


def test_temperature_and_weights_may_be_traced():
    def total(temperature, weight):
        labels = np.array([0])
        numbers = {"temperature": temperature, "hard_weight": weight, "soft_weight": 1 - weight}
        return kdjax.distillation_loss(STUDENT, 2 * TEACHER, labels, **numbers)[0]

    assert jax.jit(jax.grad(total, argnums=1))(2.0, 0.3) == near(np.log(2) - 0.523248)


@pytest.mark.parametrize(
    "numbers", [{"temperature": 0}, {"feature_weight": 0.2}, {"student_features": STUDENT}]
)
def test_meaningless_arguments_are_refused(numbers):
    with pytest.raises(ValueError, match=r"temperature|teacher_features"):
        kdjax.distillation_loss(STUDENT, TEACHER, np.array([0]), **numbers)


@pytest.mark.parametrize("name", ["kl_div_loss", "reverse_kl_loss", "jsd_loss", "dist_loss"])
def test_one_logit_for_two_classes_is_an_error_with_its_remedy(name):
    with pytest.raises(ValueError, match=r"pass jnp\.concatenate"):
        getattr(kdjax, name)(jnp.zeros((4, 1)), jnp.ones((4, 1)))
