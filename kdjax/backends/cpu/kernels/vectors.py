"""A vector type and pointers for Numba, which has neither. LLVM maps them to any CPU."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from kdjax.backends.cpu.plan import LINE, registers
from kdjax.backends.hashing import MIXERS, SPREADER

LANES, ROWS = registers()
VECTOR = ir.VectorType(ir.FloatType(), LANES)
INTEGERS = ir.VectorType(ir.IntType(32), LANES)
Floats = Any
"""A pointer to float32. `pointer + count` moves it."""

# With no runtime and no exceptions, the machine code needs nothing of Numba or Python.
OPTIONS: Any = {
    "_nrt": False,
    "error_model": "numpy",
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
routine = numba.njit(**OPTIONS)
inlined = numba.njit(forceinline=True, **OPTIONS)


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, VECTOR)


vector, floats, words = _VectorType(), types.CPointer(types.float32), types.CPointer(types.int64)


def instruction(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes a Numba function of one that takes an LLVM builder and the arguments."""

    def decorate(build: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
            given = cgutils.unpack_tuple(builder, arguments[0])
            cast = zip(given, _.args[0], signature.args, strict=True)
            result = build(builder, *(context.cast(builder, *one) for one in cast))
            return context.get_dummy_value() if signature.return_type == types.void else result

        def typed(_: Any, *arguments: Any) -> Any:
            return signature.return_type(types.StarArgTuple.from_types(arguments)), generate

        return intrinsic(typed)

    return decorate


def read_vector(builder: Any, pointer: Any) -> Any:
    return builder.load(builder.bitcast(pointer, VECTOR.as_pointer()), align=4)


def write_vector(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, VECTOR.as_pointer()), align=4)


def repeat_scalar(builder: Any, value: Any) -> Any:
    first = builder.insert_element(VECTOR(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))


def prefetch_line(builder: Any, pointer: Any) -> None:
    hints = [ir.IntType(32)(hint) for hint in (0, 2, 1)]  # to be read, from level 2, as data
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, *(hint.type for hint in hints)])
    fetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(fetch, [pointer, *hints])


_prefetch = instruction(types.void(floats))(prefetch_line)
load = instruction(vector(floats))(read_vector)
store = instruction(types.void(floats, vector))(write_vector)
splat = instruction(vector(types.float32))(repeat_scalar)


@instruction(vector(vector, vector, vector))
def clamp(builder: Any, value: Any, low: Any, high: Any) -> Any:
    """A NaN stays one."""
    value = builder.select(builder.fcmp_ordered("<", value, low), low, value)
    return builder.select(builder.fcmp_ordered(">", value, high), high, value)


@instruction(vector(vector, vector))
def larger(builder: Any, first: Any, second: Any) -> Any:
    """A NaN wins."""
    keeps = builder.or_(
        builder.fcmp_ordered(">", first, second), builder.fcmp_unordered("uno", first, first)
    )
    return builder.select(keeps, first, second)


@instruction(vector(vector, vector, vector))
def if_below(builder: Any, left: Any, right: Any, value: Any) -> Any:
    """`value` where left < right, and zero elsewhere."""
    return builder.select(builder.fcmp_ordered("<", left, right), value, VECTOR(None))


@instruction(vector(vector))
def square_root(builder: Any, value: Any) -> Any:
    kind = ir.FunctionType(VECTOR, [VECTOR])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{LANES}f32"), [value]
    )


@instruction(vector(vector))
def _power_of_two(builder: Any, shifted: Any) -> Any:
    """Of the whole number that adding `_ROUNDER` has left in the lowest bits."""
    exponent = builder.add(builder.bitcast(shifted, INTEGERS), INTEGERS([127] * LANES))
    return builder.bitcast(builder.shl(exponent, INTEGERS([23] * LANES)), VECTOR)


@instruction(vector(vector, types.uint32, vector, vector))
def if_kept(builder: Any, seeds: Any, number: Any, threshold: Any, value: Any) -> Any:
    """`value` where dropout's hash reaches the threshold. Both that and the seeds are raw bits."""
    numbers = builder.bitcast(
        repeat_scalar(builder, builder.bitcast(number, ir.FloatType())), INTEGERS
    )
    state = builder.mul(numbers, INTEGERS([SPREADER] * LANES))
    state = builder.xor(builder.bitcast(seeds, INTEGERS), state)
    for factor, shift in MIXERS:
        state = builder.mul(state, INTEGERS([factor] * LANES))
        state = builder.xor(state, builder.lshr(state, INTEGERS([shift] * LANES)))
    is_kept = builder.icmp_unsigned(">=", state, builder.bitcast(threshold, INTEGERS))
    return builder.select(is_kept, value, VECTOR(None))


@instruction(floats(types.int64))
def floats_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.FloatType().as_pointer())


@instruction(words(types.int64))
def words_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())


@instruction(types.int64(floats))
def address_of(builder: Any, pointer: Any) -> Any:
    return builder.ptrtoint(pointer, ir.IntType(64))


@instruction(floats(floats, types.int64))
def _moved(builder: Any, pointer: Any, count: Any) -> Any:
    return builder.gep(pointer, [count])


@overload(operator.add, jit_options=OPTIONS | {"forceinline": True}, strict=False)
def _move(pointer: Any, count: Any) -> Any:
    return (lambda pointer, count: _moved(pointer, count)) if pointer == floats else None


def _arithmetic(symbol: Any, name: str) -> None:
    """Between two vectors, or a number and a vector. A product and a sum may be fused."""
    apply = instruction(vector(vector, vector))(
        lambda builder, a, b: getattr(builder, name)(a, b, flags=["contract"])
    )

    @overload(symbol, jit_options=OPTIONS | {"forceinline": True}, strict=False)
    def _(a: Any, b: Any) -> Any:
        if b != vector:
            return None
        return (lambda a, b: apply(a, b)) if a == vector else (lambda a, b: apply(splat(a), b))


_arithmetic(operator.add, "fadd")
_arithmetic(operator.sub, "fsub")
_arithmetic(operator.mul, "fmul")
_arithmetic(operator.truediv, "fdiv")


_ROUNDER = 1.5 * 2**23  # floats of this size are whole numbers
_LOG_2 = 0.693359375, math.log(2) - 0.693359375  # the first has few bits, so multiples are exact


@inlined
def exponential(x: Any) -> Any:
    """For x ≤ 0, to within a few roundings. Below −80, or for NaN, it is zero."""
    shifted = _ROUNDER + 1 / math.log(2) * x
    whole = -_ROUNDER + shifted
    rest, series = x - _LOG_2[0] * whole - _LOG_2[1] * whole, splat(1 / 720)
    for factorial in 120, 24, 6, 2, 1, 1:
        series = 1 / factorial + series * rest
    return if_below(splat(-80.0), x, series * _power_of_two(shifted))


@inlined
def fetch(source: Floats, count: int) -> None:
    """Asks for these floats without waiting for them. They may lie outside any buffer."""
    for index in range(0, count, LINE):
        _prefetch(source + index)


@inlined
def add_to(total: Floats, value: Any) -> None:
    store(total, load(total) + value)


@inlined
def clear(target: Floats, count: int) -> None:
    for index in range(count):
        target[index] = 0


@inlined
def copy(target: Floats, source: Floats, count: int) -> None:
    whole = count - count % LANES
    for index in range(0, whole, LANES):
        store(target + index, load(source + index))
    for index in range(whole, count):
        target[index] = source[index]
