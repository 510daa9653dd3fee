"""Calls the kernels on buffers of our own, where a stray access ends the process."""

import contextlib
import ctypes
import functools
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from kdjax.backends import threads
from kdjax.backends.cpu import machine_code


def fenced(array, at_end):
    """A copy against a page that cannot be read or written."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for fence in memory, memory[-mmap.PAGESIZE :]:
        address, length = ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(address, length, 0) == 0
    start = mmap.PAGESIZE + at_end * (size - array.nbytes)
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def call(results, aliases, *operands):
    """As XLA would, through a call frame."""
    address = machine_code._register().get_function_address("kdjax_handler")
    unset = [np.full(result.shape, np.nan, np.float32) for result in results]
    for operand, result in (aliases or {}).items():
        unset[result] = operands[operand]
    for at_end in False, True:
        arrays = [fenced(np.asarray(array), at_end) for array in (*operands, *unset)]
        buffers = np.array([[0, 0, 0, array.ctypes.data] for array in arrays])
        pointers, frame = np.array([row.ctypes.data for row in buffers]), np.zeros(24, np.int64)
        frame[[9, 14]] = pointers.ctypes.data, pointers[len(operands) :].ctypes.data
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)(frame.ctypes.data)
    return [jnp.array(array.copy()) for array in arrays[len(operands) :]]


def ffi_call(_, shapes, input_output_aliases, **__):
    return functools.partial(call, shapes, input_output_aliases)


@contextlib.contextmanager
def between_fences():
    with pytest.MonkeyPatch.context() as patch, jax.disable_jit():
        patch.setattr(jax.ffi, "ffi_call", ffi_call)
        patch.setattr(threads, "THREADS", 1)
        yield
