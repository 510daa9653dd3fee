"""What every call of a kernel shares: its work cut into tasks, and channels in whole vectors."""

from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np

from kdjax.backends import threads
from kdjax.backends.cpu import machine_code
from kdjax.backends.cpu.plan import LINE, OPERANDS, Kernel, Plan, registers

TASKS = 16  # to aim for. It must not follow the cores, as a gradient is summed task by task
TASK_FLOPS = 2_000_000  # a smaller task is not worth a thread's waking
PASS_FLOPS = 16  # take as long as a value takes to fetch


class Window(NamedTuple):
    """Where a convolution's windows lie."""

    size: tuple[int, int]
    stride: int
    before: tuple[int, int]
    """The padding above and to the left. It may be negative."""
    out: tuple[int, int]
    """The output's height and width."""
    depthwise: bool = False
    spacing: int = 1
    """As in a `Plan`."""


def plan_for(kernel: Kernel, x: jax.Array, window: Window, outputs: int) -> Plan:
    """Its sizes alone."""
    chex.assert_rank(x, 4)
    sizes: tuple[int, ...] = (*x.shape, *window.out, outputs, *window.size, window.stride)
    if min(sizes) < 1:
        raise ValueError(f"{window} has an empty axis on {x.shape}")
    sizes += window.before
    return Plan(kernel, 0, 0, 0, *sizes)._replace(block=1, spacing=window.spacing)


def share(plan: Plan, count: int, flops_each: int, most: int = 4 * TASKS) -> Plan:
    """Cuts `count` things into tasks of whole blocks."""
    tasks = max(1, min(most, count * flops_each // TASK_FLOPS))
    span = parts(parts(count, tasks), plan.block) * plan.block
    return plan._replace(span=span, tasks=parts(count, span))


def call(
    plan: Plan,
    shape: tuple[int, ...],
    totals: tuple[int, ...] = (1,),
    *,
    over: str | None = None,
    **operands: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The result and the totals, of these shapes. The result may be written `over` an operand."""
    chex.assert_type(list(operands.values()), jnp.float32)
    # In whole lines, so that no two workers share one.
    scratch = parts(plan.scratch + 1, LINE) * LINE
    plan = plan._replace(workers=min(plan.groups or plan.tasks, threads.THREADS), scratch=scratch)
    shapes = shape, totals, (plan.workers, scratch)
    results = [jax.ShapeDtypeStruct(one, jnp.float32) for one in shapes]
    aliases = {1 + OPERANDS.index(over): 0} if over else None
    run = jax.ffi.ffi_call(
        machine_code.target(plan.kernel),
        results,
        vmap_method="sequential",
        input_output_aliases=aliases,
    )
    given = (operands.get(name, operands["x"]) for name in OPERANDS)
    found = run(np.array(plan, np.int64).view(np.int32), *given)
    return found[0], found[1]


def in_vectors(array: Any, axis: int = -1) -> Any:
    """With zeros after its channels, up to a whole number of vectors."""
    padding = [(0, 0)] * array.ndim
    padding[axis] = (0, missing := -array.shape[axis] % registers().lanes)
    return array.__array_namespace__().pad(array, padding) if missing else array


def parts(total: int, size: int) -> int:
    return -(-total // size)
