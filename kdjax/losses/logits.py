"""What the losses on logits share."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from kdjax.losses.rows import masked

# Stands in for −inf: its probability is exactly 0, yet 0 times its logarithm is not NaN.
EXCLUDED = -1e30


def shifted(logits: ArrayLike, where: ArrayLike | None) -> jax.Array:
    """Float32 logits whose largest in each row is 0, safe on ignored rows and excluded classes."""
    logits = jnp.asarray(logits, jnp.float32)
    if logits.shape[-1:] == (1,):  # its softmax is always 1, and so any loss would be 0
        raise ValueError(
            f"logits of shape {logits.shape} have one class; for a binary model's single logit z, "
            "pass jnp.concatenate([jnp.zeros_like(z), z], axis=-1)"
        )
    logits = masked(logits - jax.lax.stop_gradient(logits).max(-1, keepdims=True), where)
    return jnp.where(logits < EXCLUDED, EXCLUDED, logits)


def check_temperature(temperature: ArrayLike) -> None:
    chex.assert_equal(jnp.shape(temperature), ())
    if not isinstance(temperature, jax.core.Tracer) and not np.asarray(temperature) > 0:
        raise ValueError(f"the temperature must be greater than 0, but is {temperature}")


def scaled(
    student: ArrayLike, teacher: ArrayLike, temperature: ArrayLike, where: ArrayLike | None
) -> tuple[jax.Array, jax.Array]:
    """Both sides' `shifted` logits over the temperature. The teacher's are constant."""
    chex.assert_equal_shape([jnp.asarray(student), jnp.asarray(teacher)])
    check_temperature(temperature)
    scale = 1 / jnp.asarray(temperature, jnp.float32)
    return shifted(student, where) * scale, shifted(jax.lax.stop_gradient(teacher), where) * scale


def softened(
    student: ArrayLike, teacher: ArrayLike, temperature: ArrayLike, where: ArrayLike | None
) -> tuple[jax.Array, jax.Array]:
    """log q and log p: both sides' log-probabilities at the temperature."""
    log_q, log_p = map(jax.nn.log_softmax, scaled(student, teacher, temperature, where))
    return log_q, log_p


def squared(temperature: ArrayLike) -> jax.Array:
    """T², which keeps a soft loss's gradient at one scale whatever the temperature."""
    return jnp.square(jnp.asarray(temperature, jnp.float32))


def kl(p: jax.Array, q: jax.Array) -> jax.Array:
    """KL(softmax p ‖ softmax q) of each row, from `shifted` logits or log-probabilities.

    In this form the gradient needs no exponential or sum that the value has not taken already.
    """
    weights = jnp.exp(p)
    total = weights.sum(-1)
    return jnp.sum(weights * (p - q), axis=-1) / total + jnp.log(jnp.exp(q).sum(-1) / total)


def standardize_logits(logits: ArrayLike) -> jax.Array:
    """(z − mean) / (std + 1e-7) over the classes, with the std over K − 1.

    Put in front of a soft loss, it lets the student match the teacher's ranking without matching
    its scale (Sun et al., 2024). Classes excluded with −inf stay so and do not count.

    >>> standardize_logits(jnp.array([10.0, 20.0, 30.0])).round(3).tolist()
    [-1.0, 0.0, 1.0]
    """
    logits = jnp.asarray(logits, jnp.float32)
    included = logits > EXCLUDED  # NaN passes through too, for a later mask to drop
    count = included.sum(-1, keepdims=True, dtype=jnp.float32)
    mean = masked(logits, included).sum(-1, keepdims=True) / jnp.maximum(count, 1)
    centred = masked(logits - mean, included)
    variance = jnp.square(centred).sum(-1, keepdims=True) / jnp.maximum(count - 1, 1)
    std = jnp.sqrt(jnp.where(variance > 0, variance, 1))  # a constant row has no gradient of 1e7
    return jnp.where(included, centred / (std + 1e-7), logits)
