"""A function's trace as a flat list of steps, which can be split and rewritten."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from kdjax.backends.cpu.substitution import substitute_for

_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
# What norms do to their weights. JAX would compile each of these for each shape.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
MOST_REPEATED = 2**14  # values. A larger broadcast is cheaper to do again than to keep


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """One primitive. Values are known by number, from 1."""

    equation: Any
    inputs: list[int]
    outputs: list[int]

    def apply(self, known: dict[int, Any]) -> list[Any]:
        primitive = self.equation.primitive
        results = primitive.bind(*(known[name] for name in self.inputs), **self.equation.params)
        return results if primitive.multiple_results else [results]


class Trace:
    """Calls are written out, unless a kernel covers them. Needless steps are left out."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        self._names = itertools.count(1)
        self.structure: Any = jax.tree.structure(shapes)
        self.constants: dict[int, Any] = {}
        self.steps: list[Step] = []
        self.arguments = [next(self._names) for _ in closed.in_avals]
        self.results = self._write_out(closed, self.arguments)

        needed, steps, self.steps = set(self.results), self.steps, []
        for step in reversed(steps):
            if needed.intersection(step.outputs):
                needed.update(step.inputs)
                self.steps.append(step)
        self.steps.reverse()

    def split(self, given: Iterable[int]) -> tuple[list[Step], list[Step]]:
        """The steps that need only the `given` values, and the rest."""
        known, early, late = {*given, *self.constants}, [], []
        for step in self.steps:
            size = sum(math.prod(result.aval.shape) for result in step.equation.outvars)
            repeats = (
                step.equation.primitive.name in ("broadcast_in_dim", "iota")
                and size > MOST_REPEATED
            )
            if known.issuperset(step.inputs) and not repeats:
                known.update(step.outputs)
                early.append(step)
            else:
                late.append(step)
        return early, late

    @staticmethod
    def on_host(steps: Iterable[Step], known: dict[int, Any]) -> dict[int, Any]:
        """`known`, with the results of these steps."""
        for step in steps:
            kind, result = step.equation.primitive.name, step.equation.outvars[0].aval
            operands = [known[name] for name in step.inputs]
            is_reshaped = kind in ("broadcast_in_dim", "reshape") and not step.equation.params.get(
                "dimensions"
            )
            if kind in _IN_NUMPY and result.dtype == np.float32:
                results = [np.asarray(_IN_NUMPY[kind](*operands), np.float32)]
            elif (
                is_reshaped
                and isinstance(operands[0], np.ndarray)
                and operands[0].size == result.size
            ):
                results = [operands[0].reshape(result.shape)]
            else:
                results = [_to_host(value) for value in step.apply(known)]
            known.update(zip(step.outputs, results, strict=True))
        return known

    def _write_out(self, closed: Any, arguments: list[int]) -> list[int]:
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = map(self._constant, getattr(closed, "consts", ()))
        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Any) -> int:
            if isinstance(atom, core.Literal):
                kind: Any = atom.aval
                return self._constant(np.asarray(atom.val, kind.dtype))
            return names[atom]

        for equation in jaxpr.eqns:
            inputs = [read(atom) for atom in equation.invars]
            if equation.primitive.name in _CALLS and not substitute_for(equation):
                outputs = self._write_out(
                    equation.params.get("jaxpr") or equation.params["call_jaxpr"], inputs
                )
            else:
                outputs = [next(self._names) for _ in equation.outvars]
                self.steps.append(Step(equation, inputs, outputs))
            names.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any) -> int:
        self.constants[name := next(self._names)] = _to_host(value)
        return name


def _to_host(value: Any) -> Any:
    """Random keys have no form in NumPy."""
    return value if jax.dtypes.issubdtype(value.dtype, jax.dtypes.extended) else np.asarray(value)
