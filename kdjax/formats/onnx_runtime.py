"""ONNX Runtime on the CPU."""

import tempfile
from pathlib import Path
from typing import Any

from kdjax.errors import needs_extra

with needs_extra("onnx", "ONNX"):
    import onnx
    import onnxruntime


def open_session(model: Any, options: Any = None) -> Any:
    options = options or onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )


def simplified(model: Any) -> Any:
    """With constants and norms folded, and transposes cancelled. It keeps to standard operators."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    opsets = list(model.opset_import)
    with tempfile.TemporaryDirectory() as scratch:
        options.optimized_model_filepath = str(Path(scratch, "model.onnx"))
        for _ in range(2):  # the norms meet their convolutions once the transposes are gone
            open_session(model, options)
            model = onnx.load(options.optimized_model_filepath)
    del model.opset_import[:], model.graph.value_info[:]
    model.opset_import.extend(opsets)
    return model
