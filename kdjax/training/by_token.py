"""A language model's hard and soft terms, on one device or on many."""

import functools
from typing import Any

import jax
from jax.sharding import PartitionSpec

from kdjax.losses.fused import Loss, Terms
from kdjax.losses.linear import HiddenLogits, language_model_loss
from kdjax.losses.rows import AxisName, across
from kdjax.models.layers import Context
from kdjax.tasks.language import IGNORED, TARGETS
from kdjax.training.batch import Batch


def counted_tokens(batch: Batch) -> jax.Array:
    return batch.mask[:, None] & (batch.inputs[:, TARGETS] != IGNORED)


def by_token(
    student: HiddenLogits, teacher: Any, soft_loss: Loss, batch: Batch, context: Context
) -> tuple[jax.Array, Terms]:
    """Their weighted sum, both terms, and as `score` the summed cross-entropy."""
    names = "temperature", "hard_weight", "soft_weight"

    def loss(rows: Any, shared: Any, axis_name: AxisName) -> tuple[jax.Array, Terms]:
        (states, theirs, targets, where), (head, their_head, numbers) = rows, shared
        total, terms = language_model_loss(
            HiddenLogits(states, head),
            theirs._replace(head=their_head) if isinstance(theirs, HiddenLogits) else theirs,
            targets,
            **numbers,
            soft_loss=soft_loss,
            where=where,
            axis_name=axis_name,
        )
        return total, terms | {"score": terms["hard_loss"] * across(where.sum(), axis_name)}

    rows = student.states, teacher, batch.inputs[:, TARGETS], counted_tokens(batch)
    shared = student.head, batch.teacher_head, {x: getattr(batch.settings, x) for x in names}
    if context.devices is None or context.devices.count == 1:
        return loss(rows, shared, context.axis_name)
    # Each device takes its own rows in blocks, and the head's gradient is exchanged only once.
    return jax.shard_map(
        functools.partial(loss, axis_name="batch"),
        mesh=context.devices.mesh,
        in_specs=(PartitionSpec("batch"), PartitionSpec()),
        out_specs=PartitionSpec(),
    )(rows, shared)
