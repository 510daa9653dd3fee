"""JAX's operations through the kernels, one at a time."""

import jax

from kdjax.backends.cpu.substitution import substitute_for


def through_kernel(operation, *arrays):
    shapes = (jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays)
    return (substitute_for(jax.make_jaxpr(operation)(*shapes).eqns[-1]) or operation)(*arrays)


def convolve(x, weights, *settings, **named):
    def operation(x, weights):
        return jax.lax.conv_general_dilated(x, weights, *settings, **named)

    return through_kernel(operation, x, weights)
