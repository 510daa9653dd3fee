"""Writes the kernels' machine code to standard output, for vectors and a tile of the given size."""

import os
import sys

from llvmlite import binding

from kdjax.backends.cpu import plan

if __name__ == "__main__":
    os.environ["NUMBA_OPT"] = "0"  # Numba would optimise each function again in all its callers
    plan.registers = lambda: plan.Registers(*map(int, sys.argv[1:]))  # type: ignore[assignment]
    from kdjax.backends.cpu.kernels import handler

    module, (machine, _) = handler.module(), plan.host_machine()
    for function in module.functions:
        if not function.is_declaration and function.name != "kdjax_handler":
            function.linkage = "internal"
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(3))
    passes.getModulePassManager().run(module, passes)
    sys.stdout.buffer.write(machine.emit_object(module))
