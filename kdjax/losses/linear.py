"""The objective from hidden states, for vocabularies whose logits are too large to hold."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from kdjax import backends
from kdjax.losses.blocks import mean_in_blocks
from kdjax.losses.divergences import kl_div_loss
from kdjax.losses.fused import Loss, Terms, as_numbers, distillation_loss, known, weigh
from kdjax.losses.hard import checked_labels
from kdjax.losses.logits import check_temperature
from kdjax.losses.rows import AxisName, row_mask, row_mean
from kdjax.losses.top_k import TopLogits, gathered


class HiddenLogits(NamedTuple):
    """Logits that have yet to be computed, as states @ head.T."""

    states: Any
    """(..., width)"""
    head: Any
    """(classes, width)"""

    def dense(self) -> jax.Array:
        return _project(self.states, self.head, 1)


def language_model_loss(
    student: HiddenLogits,
    teacher: HiddenLogits | TopLogits | None,
    labels: ArrayLike,
    *,
    temperature: ArrayLike = 1.0,
    hard_weight: ArrayLike = 0.5,
    soft_weight: ArrayLike = 0.5,
    soft_loss: Loss = kl_div_loss,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    block_rows: int | None = None,
) -> tuple[jax.Array, Terms]:
    """`distillation_loss` by token, holding only a block of the logits at a time.

    Args:
        student: its last hidden states and its head.
        teacher: likewise, of any width; or its `top_logits`; or None for no soft term.
        labels: the token that follows each state, so they are shifted already.
        soft_loss: a mean over rows that is called as `kl_div_loss` is.
        where: which tokens count.
        axis_name: under `pmap` or `shard_map`, the axis whose devices share the batch.
        block_rows: the most tokens in a block; by default what suits the device.

    Returns:
        The total, which can be differentiated, and its terms, which are constants for logs.

    >>> from kdjax import top_logits
    >>> student = HiddenLogits(jnp.ones((1, 1)), jnp.log(jnp.array([[0.6], [0.2], [0.2]])))
    >>> teacher = top_logits(jnp.log(jnp.array([[0.4, 0.3, 0.3]])), k=1)
    >>> round(float(language_model_loss(student, teacher, jnp.array([0]))[1]["soft_loss"]), 3)
    0.081
    """
    numbers, rows = (temperature, hard_weight, soft_weight), (where, axis_name, block_rows)
    return _in_blocks(_Block(soft_loss, 1), student, teacher, labels, numbers, *rows)


def linear_distillation_loss(
    student_hidden: ArrayLike,
    student_kernel: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_kernel: ArrayLike,
    labels: ArrayLike,
    *,
    temperature: ArrayLike = 4.0,
    hard_weight: ArrayLike = 0.5,
    soft_weight: ArrayLike = 0.5,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
    block_rows: int | None = None,
) -> tuple[jax.Array, Terms]:
    """`language_model_loss` with KL, for kernels of shape (width, classes), as Flax has them.

    >>> hidden, kernel = jnp.ones((1, 1)), jnp.log(jnp.array([[3.0, 1.0]]))
    >>> arguments = hidden, 0 * kernel, hidden, kernel, jnp.array([0])
    >>> round(float(linear_distillation_loss(*arguments, temperature=1.0)[0]), 5)
    0.41198
    """
    student = HiddenLogits(student_hidden, student_kernel)
    teacher = HiddenLogits(teacher_hidden, teacher_kernel)
    numbers, rows = (temperature, hard_weight, soft_weight), (where, axis_name, block_rows)
    return _in_blocks(_Block(kl_div_loss, 0), student, teacher, labels, numbers, *rows)


def map_logits(
    function: Callable[..., Any], sides: Sequence[HiddenLogits], *more: Any, devices: int = 1
) -> Any:
    """`function(*logits, *more)` for (rows, tokens) of states, on a few tokens of each row at once.

    The rows stay where they are, on however many `devices` share them.
    """
    rows, tokens, _ = sides[0].states.shape

    def at_one_place(given: Any) -> Any:
        pairs = zip(given[0], sides, strict=True)
        return function(*(_project(states, side.head, 1) for states, side in pairs), *given[1])

    given = jax.tree.map(lambda x: x.swapaxes(0, 1), ([side.states for side in sides], more))
    size = block_size(rows * tokens // devices, len(sides[0].head)) * devices // rows
    found = jax.lax.map(at_one_place, given, batch_size=max(size, 1))
    return jax.tree.map(lambda x: x.swapaxes(0, 1), found)


def block_size(rows: int, classes: int) -> int:
    """Of even blocks. Each reads the whole head, so none is very small."""
    most = max(backends.current().block_logits // classes, 1024 if rows >= 4096 else 512)
    return max(-(-rows // max(-(-rows // most), 1)), 1)


def _project(states: jax.Array, head: jax.Array, width_axis: int) -> jax.Array:
    axes = ((states.ndim - 1,), (width_axis,)), ((), ())
    states, head = (x.astype(jnp.result_type(states, head)) for x in (states, head))
    wide = jax.lax.dot_general(states, head, axes, preferred_element_type=jnp.float32)
    if states.dtype == jnp.float32:
        return wide
    # So that the products of the gradient are in half precision too.
    return known(wide, jax.lax.dot_general(states, head, axes).astype(jnp.float32))


@dataclasses.dataclass(frozen=True)
class _Block:
    """The loss of one block, in the form that `mean_in_blocks` takes."""

    soft_loss: Loss
    width_axis: int
    """Of the heads."""

    def __call__(
        self, shared: Any, hidden: jax.Array, constants: Any, mask: jax.Array, /
    ) -> tuple[jax.Array, Terms]:
        (head, numbers), ((teacher, labels), their_head) = shared, constants
        hidden = jnp.where(row_mask(mask, hidden.shape), hidden, 0)  # or NaN would reach the head
        student = _project(hidden, head, self.width_axis)
        if isinstance(teacher, TopLogits):
            few = gathered(student, jnp.where(mask[:, None], teacher.ids, 0))
            labels, poison = checked_labels(labels, student.shape, mask)
            chosen = jnp.take_along_axis(student, labels[:, None], -1, mode="clip")[:, 0]
            hard = row_mean(jax.nn.logsumexp(few, -1) - chosen + poison, mask, None)
            return weigh(hard, self.soft_loss(few, teacher.values, numbers[0], where=mask), numbers)
        total, terms = distillation_loss(
            student,
            None if teacher is None else _project(teacher, their_head, self.width_axis),
            labels,
            **dict(zip(("temperature", "hard_weight", "soft_weight"), numbers, strict=True)),
            where=mask,
            soft_loss=self.soft_loss,
        )
        return total, {name: terms[name] for name in ("hard_loss", "soft_loss")}


def _in_blocks(
    block: _Block,
    student: HiddenLogits,
    teacher: Any,
    labels: ArrayLike,
    numbers: Sequence[ArrayLike],
    where: ArrayLike | None,
    axis_name: AxisName,
    block_rows: int | None,
) -> tuple[jax.Array, Terms]:
    (hidden, head), teacher = jax.tree.map(jnp.asarray, (student, teacher))
    leading, classes, their_head = hidden.shape[:-1], head.shape[1 - block.width_axis], None
    chex.assert_axis_dimension(head, block.width_axis, hidden.shape[-1])
    if isinstance(teacher, HiddenLogits):
        teacher, their_head = teacher
        chex.assert_axis_dimension(their_head, 1 - block.width_axis, classes)
    chex.assert_shape(jax.tree.leaves(teacher), (*leading, None))
    check_temperature(numbers[0])
    labels, _ = checked_labels(labels, (*leading, classes), where)
    shared, constants = (head, as_numbers(*numbers)), ((teacher, labels), their_head)
    size = block_rows or block_size(labels.size, classes)
    return mean_in_blocks(block, shared, hidden, constants, where, axis_name, size)
