"""Puts our kernels in place of XLA's operations in a function's trace, so any module gets them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from kdjax.backends.cpu import attention, convolution, pooling
from kdjax.backends.cpu.calls import Window

_KERNELS: list[tuple[Any, Any]] = [
    (convolution.window_of, convolution.convolve),
    (pooling.window_of, pooling.max_pool),
]


def with_kernels(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`."""
    closed, shapes = jax.make_jaxpr(lambda: function(*arguments), return_shape=True)()
    return jax.tree.unflatten(jax.tree.structure(shapes), core.jaxpr_as_fun(_rewritten(closed))())


def substitute_for(equation: Any) -> Callable[..., jax.Array] | None:
    """What computes the same from the same operands, if a kernel covers the equation."""
    for window_of, kernel in _KERNELS:
        if window := window_of(equation):
            return functools.partial(_in_float32, kernel, window, equation.outvars[0].aval.dtype)
    return attention.attend if attention.covers(equation) else None


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _in_float32(kernel: Any, window: Window, dtype: Any, *operands: jax.Array) -> jax.Array:
    """Half precision is stored narrow and computed wide, as a CPU's own would be."""
    return kernel(*(operand.astype(jnp.float32) for operand in operands), window).astype(dtype)


def _rewritten(value: Any) -> Any:
    """A trace, or a parameter that may hold one. It is the same object if nothing changed."""
    if isinstance(value, core.Jaxpr):
        equations = [_equation(equation) for equation in value.eqns]
        is_same = all(new is old for new, old in zip(equations, value.eqns, strict=True))
        return value if is_same else value.replace(eqns=equations)
    if isinstance(value, core.ClosedJaxpr):
        inner = _rewritten(value.jaxpr)
        return value if inner is value.jaxpr else value.replace(jaxpr=inner)
    return value


def _equation(equation: Any) -> Any:
    if substitute := substitute_for(equation):
        given = (jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars)
        (call,) = jax.make_jaxpr(substitute)(*given).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)
    params = {name: _rewritten(value) for name, value in equation.params.items()}
    is_same = all(params[name] is value for name, value in equation.params.items())
    return equation if is_same else equation.replace(params=params)
