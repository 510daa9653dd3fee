"""What a kernel is told: the sizes of its arrays, and how its work is cut into tasks."""

import enum
import functools
from typing import Any, NamedTuple


class Kernel(enum.IntEnum):
    DIRECT = 0
    DIRECT_GRADIENT = 1
    WINOGRAD = 2
    WINOGRAD_GRADIENT = 3
    DEPTHWISE = 4
    DEPTHWISE_GRADIENT = 5
    NORM = 6
    NORM_GRADIENT = 7
    MAX_POOL = 8
    MAX_POOL_GRADIENT = 9
    ATTENTION = 10
    ATTENTION_GRADIENT = 11
    DIVERGENCE = 12


class Plan(NamedTuple):
    """All are 64-bit integers."""

    kernel: int = 0
    tasks: int = 0
    workers: int = 0
    scratch: int = 0
    """The floats that each worker has to itself."""
    batch: int = 0
    height: int = 0
    width: int = 0
    inputs: int = 0
    out_height: int = 0
    out_width: int = 0
    outputs: int = 0
    window_height: int = 0
    window_width: int = 0
    stride: int = 0
    top: int = 0
    left: int = 0
    """The padding above and to the left. Any below and to the right follows from the sizes."""
    panel: int = 0
    """The output channels of one register tile: one vector, or two."""
    block: int = 0
    """The pixels, or Winograd tiles, that are in the scratch at once."""
    span: int = 0
    """Those in one task."""
    input_slab: int = 0
    output_slab: int = 0
    """The channels of one task."""
    has_shortcut: int = 0
    spacing: int = 1
    """For a stride's gradient: how far apart a depthwise kernel's inputs lie, among zeros, or
    the direct kernel's outputs, among those of other calls."""
    first_pixel: int = 0
    """Of those outputs."""
    groups: int = 0
    """If any, this many tasks end before the next begins, and that one before the rest."""
    is_causal: int = 0
    """Whether a token attends only to itself and those before it."""


class Registers(NamedTuple):
    lanes: int
    """The floats in a vector."""
    rows: int
    """Of the register tile. With two vectors in each, it leaves a few registers for operands."""


def host_machine() -> tuple[Any, tuple[str, str]]:
    """LLVM's description of this CPU, and its name and features."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    host = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(*host, opt=3, jit=True), host


@functools.cache
def registers() -> Registers:
    from llvmlite import binding

    features = binding.get_host_cpu_features()
    if features.get("avx512f"):
        return Registers(16, 8)
    if features.get("avx"):
        return Registers(8, 6)
    return Registers(4, 6 if features.get("sse2") else 8)  # Arm has twice x86's registers


OPERANDS = "x", "other", "ending", "shortcut", "real"  # as `Buffers` explains them
AHEAD = 2048  # floats between those that a pass over memory uses and those that it asks for
ROW_FACTS, ROW_SUMS = 4, 5  # what the divergence kernel takes and gives for each row
LINE = 16  # floats in a line of the cache
# Winograd's F(4×4, 3×3) interpolates at 0, ±NEAR, ±FAR and ∞. These round better than 1 and 2.
NEAR, FAR = 0.625, 1.5
