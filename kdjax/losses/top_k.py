"""A distribution kept as its likeliest classes, and one more that stands for all the rest."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax.losses.logits import EXCLUDED, shifted


class TopLogits(NamedTuple):
    """What `top_logits` keeps of a teacher's logits."""

    values: Any
    """(..., k + 1): the logits of the k classes, and then the log-sum-exp of the rest."""
    ids: Any
    """(..., k): which classes those are."""


def top_logits(logits: ArrayLike, k: int) -> TopLogits:
    """The k largest of each row of logits, and the rest as one class.

    >>> kept = top_logits(jnp.log(jnp.array([[0.3, 0.4, 0.3]])), 1)
    >>> kept.ids.tolist(), [round(p, 3) for p in jax.nn.softmax(kept.values)[0].tolist()]
    ([[1]], [0.4, 0.6])
    """
    ids = jax.lax.top_k(jnp.asarray(logits, jnp.float32), k)[1]
    return TopLogits(gathered(shifted(logits, None), ids), ids)


def gathered(logits: jax.Array, ids: jax.Array) -> jax.Array:
    """The logits of the classes `ids`, and one for the rest. Any soft loss can compare two such."""
    chex.assert_shape(ids, (*logits.shape[:-1], None))
    rest = jnp.put_along_axis(logits, ids, EXCLUDED, -1, inplace=False)
    kept = jnp.take_along_axis(logits, ids, -1)
    return jnp.concatenate([kept, jax.nn.logsumexp(rest, -1, keepdims=True)], -1)
