"""The function that XLA calls, which shares a plan's tasks with XLA's own threads.

The caller takes tasks too, and waits only for those that others have begun. So it never waits for
a thread to become free, and calls may overlap as they like.
"""

from typing import Any

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from kdjax.backends.cpu.kernels import attention, depthwise, direct, divergence, norm, winograd
from kdjax.backends.cpu.kernels.tile import Buffers
from kdjax.backends.cpu.kernels.vectors import (
    floats_at,
    inlined,
    instruction,
    routine,
    words,
    words_at,
)
from kdjax.backends.cpu.plan import OPERANDS, Kernel, Plan

WORD = ir.IntType(64)
# Positions, in 64-bit words, in the structs of xla/ffi/api/c_api.h.
FRAME_EXTENSION, FRAME_API, FRAME_CONTEXT, FRAME_ARGUMENTS, FRAME_RESULTS = 1, 2, 3, 9, 14
BUFFER_DATA, EXTENSION_METADATA, API_SCHEDULE = 3, 3, 17
METADATA_VERSION, METADATA_TRAITS, METADATA_STATE = 3, 4, 5
OLDEST_API = 3 << 32  # major 0 and minor 3, as two 32-bit halves
# Likewise in a job. It starts as the arguments of ThreadPool_Schedule, and ends in the buffers.
SIZE, EXTENSION, CONTEXT, FUNCTION, DATA, TASKS, TAKEN, DONE, WORKERS, USERS, BUFFERS = range(11)

ARGUMENTS, RESULTS = 1 + len(OPERANDS), 3  # the plan comes first

_allocate: Any = types.ExternalFunction("calloc", types.int64(types.int64, types.int64))
_free: Any = types.ExternalFunction("free", types.void(types.int64))
_give_way = types.ExternalFunction("sched_yield", types.int32())


@instruction(types.int64(words, types.int64, types.int64))
def _add(builder: Any, job: Any, position: Any, amount: Any) -> Any:
    """Atomically, giving the value from before."""
    return builder.atomic_rmw("add", builder.gep(job, [position]), amount, "seq_cst")


@instruction(types.int64(types.int64, types.int64))
def _call(builder: Any, address: Any, argument: Any) -> Any:
    return builder.call(
        builder.inttoptr(address, ir.FunctionType(WORD, [WORD]).as_pointer()), [argument]
    )


@instruction(types.int64(types.int64))
def _own_address(builder: Any, _: Any) -> Any:
    handler = cgutils.get_or_insert_function(
        builder.module, ir.FunctionType(WORD, [WORD]), "kdjax_handler"
    )
    return builder.ptrtoint(handler, WORD)


@instruction(numba.typeof(Plan())(types.int64))
def _plan_at(builder: Any, address: Any) -> Any:
    return builder.load(
        builder.inttoptr(address, ir.ArrayType(WORD, len(Plan._fields)).as_pointer()), align=4
    )


@routine
def _work(job: Any) -> None:
    """A helper that comes after the last task touches no buffer, as they may be gone by then."""
    worker = _add(job, WORKERS, 1)
    task = _add(job, TAKEN, 1)
    while task < job[TASKS]:
        plan = _plan_at(job[BUFFERS])
        buffers = Buffers(
            floats_at(job[BUFFERS + 1]),
            floats_at(job[BUFFERS + 2]),
            floats_at(job[BUFFERS + 3]),
            floats_at(job[BUFFERS + 4]),
            floats_at(job[BUFFERS + 5]),
            floats_at(job[BUFFERS + 6]),
            floats_at(job[BUFFERS + 7]),
            floats_at(job[BUFFERS + 8]) + worker * plan.scratch,
        )
        while 0 < plan.groups <= task and _add(job, DONE, 0) < min(task, plan.groups + 1):
            _give_way()
        if plan.kernel == Kernel.DIRECT:
            direct.forward(plan, buffers, task)
        elif plan.kernel == Kernel.DIRECT_GRADIENT:
            direct.gradient(plan, buffers, task)
        elif plan.kernel == Kernel.WINOGRAD:
            winograd.forward(plan, buffers, task)
        elif plan.kernel == Kernel.WINOGRAD_GRADIENT:
            winograd.gradient(plan, buffers, task)
        elif plan.kernel == Kernel.DEPTHWISE:
            depthwise.forward(plan, buffers, task)
        elif plan.kernel == Kernel.DEPTHWISE_GRADIENT:
            depthwise.gradient(plan, buffers, task)
        elif plan.kernel == Kernel.NORM:
            norm.forward(plan, buffers, task)
        elif plan.kernel == Kernel.NORM_GRADIENT:
            norm.gradient(plan, buffers, task)
        elif plan.kernel == Kernel.MAX_POOL:
            depthwise.max_pool(plan, buffers, task)
        elif plan.kernel == Kernel.MAX_POOL_GRADIENT:
            depthwise.max_pool_gradient(plan, buffers, task)
        elif plan.kernel == Kernel.DIVERGENCE:
            divergence.rows(plan, buffers, task)
        else:
            attention.attend(plan, buffers, task)
        _add(job, DONE, 1)
        task = _add(job, TAKEN, 1)


@inlined
def _start(frame: Any) -> int:
    """Makes a job of a call's buffers, and asks for helpers."""
    address = _allocate(BUFFERS + ARGUMENTS + RESULTS, 8)
    job = words_at(address)
    arguments = words_at(frame[FRAME_ARGUMENTS])
    results = words_at(frame[FRAME_RESULTS])
    for index in range(ARGUMENTS + RESULTS):
        buffer = arguments[index] if index < ARGUMENTS else results[index - ARGUMENTS]
        job[BUFFERS + index] = words_at(buffer)[BUFFER_DATA]
    plan = _plan_at(job[BUFFERS])
    job[SIZE] = 8 * TASKS
    job[CONTEXT] = frame[FRAME_CONTEXT]
    job[FUNCTION] = _own_address(0)
    job[DATA] = address
    job[TASKS], job[USERS] = plan.tasks, plan.workers
    for _ in range(1, plan.workers):
        if _call(words_at(frame[FRAME_API])[API_SCHEDULE], address):  # there is no pool
            _add(job, USERS, -1)
    return address


@routine
def _handle(address: int) -> None:
    """Takes a call frame from XLA or, on a helper's thread, a job. They differ in their size."""
    is_caller = words_at(address)[SIZE] != 8 * TASKS
    if is_caller:
        frame = words_at(address)
        if frame[FRAME_EXTENSION]:  # XLA asks what this handler is, and does not call it
            metadata = words_at(words_at(frame[FRAME_EXTENSION])[EXTENSION_METADATA])
            metadata[METADATA_VERSION] = OLDEST_API
            metadata[METADATA_TRAITS] = 0
            metadata[METADATA_STATE] = 0
            return
        address = _start(frame)
    job = words_at(address)
    _work(job)
    while is_caller and _add(job, DONE, 0) < job[TASKS]:
        _give_way()
    if _add(job, USERS, -1) == 1:
        _free(address)


def module() -> Any:
    """All the kernels as one LLVM module, whose entry is `kdjax_handler`."""
    binding.add_symbol("kdjax_handler", 1)  # for Numba's own copy, which is never run
    _handle.compile((types.int64,))
    (compiled,) = _handle.overloads.values()
    found = binding.parse_assembly(compiled.library.get_llvm_str())
    name = compiled.fndesc.mangled_name
    # Numba's own entry for C would need Numba and Python to be there, for its exceptions.
    entry = f"""
        declare i32 @"{name}"(i64*, i64*, i64)
        define i64 @kdjax_handler(i64 %frame) {{
            %unused = alloca i64
            call i32 @"{name}"(i64* %unused, i64* %unused, i64 %frame)
            ret i64 0
        }}"""
    found.link_in(binding.parse_assembly(entry))
    return found
