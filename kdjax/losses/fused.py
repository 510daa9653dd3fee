"""The whole objective."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax import backends
from kdjax.backends.backend import RowTerms
from kdjax.losses.divergences import kl_div_loss
from kdjax.losses.features import mse_feature_loss
from kdjax.losses.hard import checked_labels, cross_entropy_loss
from kdjax.losses.rows import AxisName, count_rows, row_mask, row_mean

Features = ArrayLike | Sequence[Any] | Mapping[str, Any] | None
Loss = Callable[..., jax.Array]
Terms = dict[str, jax.Array]
TERMS = ("hard_loss", "soft_loss", "feature_loss")


def distillation_loss(
    student_logits: ArrayLike,
    teacher_logits: ArrayLike | None,
    labels: ArrayLike,
    *,
    temperature: ArrayLike = 4.0,
    hard_weight: ArrayLike = 0.5,
    soft_weight: ArrayLike = 0.5,
    feature_weight: ArrayLike = 0.0,
    student_features: Features = None,
    teacher_features: Features = None,
    where: ArrayLike | None = None,
    labelled: ArrayLike | None = None,
    axis_name: AxisName = None,
    hard_loss: Loss = cross_entropy_loss,
    soft_loss: Loss = kl_div_loss,
    feature_loss: Loss | None = None,
) -> tuple[jax.Array, Terms]:
    """hard_weight·hard + soft_weight·soft + feature_weight·feature, and the terms unweighted.

    Args:
        student_logits: shape (..., classes).
        teacher_logits: the same shape, or None for no soft term. No gradient reaches it.
        labels: as `hard_loss` takes them.
        temperature: of the soft term. It and the three weights may be traced.
        student_features: one array, or a list or dict of them, projected to the teacher's shapes.
        teacher_features: likewise.
        where: which rows count, of shape (...) or its leading axes. Others may hold anything.
        labelled: which of those rows have labels; the hard term is a mean over these alone.
        axis_name: under `pmap` or `shard_map`, the axis whose devices share the batch.
        hard_loss: called as `cross_entropy_loss` is.
        soft_loss: called as `kl_div_loss` is.
        feature_loss: of both sides' features, `where` and `axis_name`; by default the mean of
            `mse_feature_loss` over the pairs.

    Returns:
        The total, and a dict of `hard_loss`, `soft_loss` and `feature_loss`.

    >>> student, teacher = jnp.zeros((1, 2)), jnp.log(jnp.array([[3.0, 1.0]]))
    >>> total, terms = distillation_loss(student, teacher, jnp.array([0]), temperature=1.0)
    >>> round(float(total), 5), round(float(terms["soft_loss"]), 5)
    (0.41198, 0.13081)
    """
    rows = {"where": where, "axis_name": axis_name}
    feature = jnp.float32(0)
    if _paired(student_features, teacher_features):
        feature = (feature_loss or _mean_mse)(student_features, teacher_features, **rows)
    elif not isinstance(feature_weight, jax.core.Tracer) and feature_weight != 0:
        raise ValueError("feature_weight is set; pass student_features and teacher_features")

    numbers = as_numbers(temperature, hard_weight, soft_weight)
    student, labels = jnp.asarray(student_logits), jnp.asarray(labels)
    if labelled is not None:
        labelled = row_mask(where, student.shape[:-1]) & row_mask(labelled, student.shape[:-1])

    def plain(student: jax.Array) -> tuple[jax.Array, Terms]:
        hard = hard_loss(
            student, labels, **rows | ({} if labelled is None else {"where": labelled})
        )
        soft = jnp.float32(0)
        if teacher_logits is not None:
            soft = soft_loss(student, teacher_logits, numbers[0], **rows)
        return weigh(hard, soft, numbers)

    total, terms = plain(student)
    is_usual = (hard_loss, soft_loss, axis_name) == (cross_entropy_loss, kl_div_loss, None)
    kernel = backends.current().row_terms(student)
    if kernel and is_usual and labels.shape == student.shape[:-1]:
        masks = [
            row_mask(x, labels.shape) for x in (where if labelled is None else labelled, where)
        ]
        total, values = _by_kernel(kernel, student, teacher_logits, labels, masks, numbers, plain)
        terms = jax.tree.map(known, values, terms)
    return total + feature_weight * feature, terms | {"feature_loss": feature}


def as_numbers(*numbers: ArrayLike) -> tuple[jax.Array, ...]:
    # Concrete values stay so under jit, where a bad one can then be refused.
    with jax.ensure_compile_time_eval():
        return tuple(jnp.asarray(number, jnp.float32) for number in numbers)


def _by_kernel(
    kernel: Callable[..., RowTerms],
    student: jax.Array,
    teacher: ArrayLike | None,
    labels: jax.Array,
    masks: Sequence[jax.Array],
    numbers: Sequence[jax.Array],
    plain: Callable[[jax.Array], tuple[jax.Array, Terms]],
) -> tuple[jax.Array, Terms]:
    """What `plain` gives. Any derivative but the first by the student's logits is still its own."""
    fixed, (temperature, *weights) = jax.lax.stop_gradient((student, numbers))
    counted = masks[1]
    masks = [masks[0], counted & (teacher is not None)]
    slopes = [w * mask / count_rows(mask, None) for w, mask in zip(weights, masks, strict=True)]
    theirs = fixed if teacher is None else jax.lax.stop_gradient(jnp.asarray(teacher))
    hard, soft, gradient = kernel(fixed, theirs, labels, counted, slopes, temperature)
    hard += checked_labels(labels, student.shape, masks[0])[1]
    total, terms = weigh(row_mean(hard, masks[0], None), row_mean(soft, masks[1], None), numbers)
    gradient = known(gradient, jax.grad(plain, has_aux=True)(student)[0].astype(jnp.float32))
    return _sloped(known(total, plain(fixed)[0]), gradient, student), terms


def weigh(
    hard: jax.Array, soft: jax.Array, numbers: Sequence[jax.Array]
) -> tuple[jax.Array, Terms]:
    _, hard_weight, soft_weight = numbers
    return hard_weight * hard + soft_weight * soft, {"hard_loss": hard, "soft_loss": soft}


def _mean_mse(student: Features, teacher: Features, **rows: Any) -> jax.Array:
    return jnp.stack([mse_feature_loss(*pair, **rows) for pair in _paired(student, teacher)]).mean()


@jax.custom_jvp
def known(value: jax.Array, formula: jax.Array) -> jax.Array:
    """`value` with the derivative of `formula`, which jit computes only if that is asked for."""
    return value


known.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


@jax.custom_jvp
def _sloped(value: jax.Array, gradient: jax.Array, x: jax.Array) -> jax.Array:
    """`value`, with this gradient by `x` added to any derivatives that it has."""
    return value


@_sloped.defjvp
def _sloped_jvp(primals: Any, tangents: Any) -> Any:
    return _sloped(*primals), tangents[0] + jnp.sum(primals[1] * tangents[2].astype(jnp.float32))


def _paired(student: Features, teacher: Features) -> list[tuple[Any, Any]]:
    student, teacher = (list(x) if isinstance(x, Sequence) else x for x in (student, teacher))
    if len({jax.tree.structure(student), jax.tree.structure(teacher)}) > 1:
        raise ValueError("student_features and teacher_features must pair up, one for one")
    return list(zip(jax.tree.leaves(student), jax.tree.leaves(teacher), strict=True))
