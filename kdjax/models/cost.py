"""What a function costs, read from its trace, so that users' models need no settings."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend import core

from kdjax import backends


class Cost(NamedTuple):
    """Of a forward pass on one example."""

    flops: int
    widest: int
    """The most values in one activation."""
    convolves: bool
    activation_count: int
    """The values that all of its matrix products and convolutions write."""

    @classmethod
    def of(cls, jaxpr: Any) -> "Cost":
        """The trace's last argument is the example."""
        flops, widest, convolves = 0, math.prod(jaxpr.in_avals[-1].shape), False
        activation_count = 0
        for equation in _equations(jaxpr):
            if equation.primitive.name not in ("dot_general", "conv_general_dilated"):
                continue
            left, right = (operand.aval.shape for operand in equation.invars)
            outputs = math.prod(equation.outvars[0].aval.shape)
            numbers = equation.params["dimension_numbers"]
            if equation.primitive.name == "dot_general":
                depth = math.prod(left[axis] for axis in numbers[0][0])
            else:
                depth, convolves = math.prod(right) // right[numbers.rhs_spec[0]], True
            flops += 2 * outputs * depth
            widest = max(widest, outputs)
            activation_count += outputs
        return cls(flops, widest, convolves, activation_count)

    def batch_size(self, devices: int) -> int:
        """For inference."""
        values = backends.current().inference_values
        return devices * min(max(values // self.widest, 8), 4096)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)
