"""Compiles the kernels once for a machine, keeps their code in the cache, and gives it to XLA."""

import contextlib
import functools
import logging
import os
import re
import subprocess
import sys
import threading
from importlib import metadata
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kdjax import cache, storage
from kdjax.backends.cpu.plan import Kernel, host_machine, registers
from kdjax.errors import KdjaxError

log = logging.getLogger(__name__)

# The versions whose structs lie as kernels/handler.py has them.
KNOWN_APIS = {("0", minor) for minor in "3456"}
_loading = threading.Lock()


def takes(*arrays: Any) -> bool:
    """Whether these can reach a kernel, which XLA cannot split among devices."""
    is_known = all(isinstance(size, int) and size > 0 for array in arrays for size in array.shape)
    is_float = all(array.dtype in (np.float32, jnp.bfloat16, np.float16) for array in arrays)
    return is_known and is_float and jax.device_count() == 1 and is_usable()


@functools.cache
def is_usable() -> bool:
    """Whether this JAX calls foreign functions in a way that the handler knows."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    text = header.read_text(encoding="utf-8") if header.exists() else ""
    version = tuple(re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text))
    return version in KNOWN_APIS and os.name == "posix"


def target(kernel: int) -> str:
    """Its name in XLA. All have one handler, but profiles tell them apart."""
    with _loading:
        _register()
    return _name(kernel)


def _name(kernel: int) -> str:
    return f"kdjax_{Kernel(kernel).name.lower()}"


@functools.cache
def _register() -> Any:
    """Returns the engine, which owns the code and so must never be freed."""
    from llvmlite import binding

    machine, host = host_machine()
    code = _code(host)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    handler = jax.ffi.pycapsule(engine.get_function_address("kdjax_handler"))
    for kernel in Kernel:
        jax.ffi.register_ffi_target(_name(kernel), handler, platform="cpu")
    return engine


def _code(host: tuple[str, str]) -> bytes:
    here = Path(__file__).parent
    files = here.parent / "hashing.py", here / "plan.py", *sorted(here.glob("kernels/*.py"))
    sources = [file.read_bytes() for file in files]
    key = storage.fingerprint(sources, host, registers(), metadata.version("llvmlite"))
    with contextlib.suppress(KdjaxError):  # with no cache, each process compiles for itself
        if (kept := cache.read(key)) is not None and (code := _unsealed(kept.tobytes())):
            return code

    log.info("Compiling the kernels for this CPU, which is needed only once.")
    # In a process of its own, so that this one does not keep Numba's memory.
    command = [sys.executable, "-P", "-m", "kdjax.backends.cpu.kernels", *map(str, registers())]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    code = subprocess.run(command, stdout=subprocess.PIPE, env=environment, check=True).stdout
    sealed = np.frombuffer(storage.fingerprint(code).encode() + code, np.uint8)
    with contextlib.suppress(KdjaxError):
        cache.write(key, sealed.shape, np.uint8, [sealed])
    return code


def _unsealed(kept: bytes) -> bytes | None:
    """Damaged code must never run."""
    seal, code = kept[:32], kept[32:]
    return code if seal == storage.fingerprint(code).encode() else None
