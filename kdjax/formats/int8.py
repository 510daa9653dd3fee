"""Brings an ONNX graph's weights and activations to 8 bits, with ranges taken from real inputs.

Without VNNI, x86 sums pairs of uint8 × int8 products in a saturating int16. Weights within ±64
cannot saturate it, so every matrix product uses that range, whichever machine exports the graph.
"""

import collections
import copy
import logging
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kdjax.errors import needs_extra
from kdjax.formats.onnx_runtime import open_session

with needs_extra("onnx", "exporting to ONNX"):
    import onnx
    from onnxruntime import quantization

BATCH = 16
WEIGHTED = ("Conv", "Gemm", "MatMul", "Gather")
MAX_WEIGHT = 127
MAX_REDUCED_WEIGHT = 64  # what ONNX Runtime's `reduce_range` gives
Feeding = Callable[[np.ndarray], dict[str, np.ndarray]]


def outputs_of(session: Any, inputs: np.ndarray, prepare: Feeding) -> np.ndarray:
    order = np.arange(len(inputs))
    if inputs.dtype == object:  # texts of about one length need little padding
        order = np.argsort([sum(map(len, row)) for row in inputs])
    found = [session.run(None, feed)[0] for feed in _feeds(inputs[order], prepare)]
    return np.concatenate(found)[np.argsort(order)]


def quantized(model: Any, examples: np.ndarray, prepare: Feeding, tolerance: float = 0.01) -> Any:
    """The fastest of a few forms whose outputs stay near the model's, or else the nearest.

    Args:
        model: from `to_onnx`.
        examples: half of them set the ranges, and the others judge each form.
        prepare: from some of them to the graph's inputs.
        tolerance: the squared error that is allowed, as a share of the outputs' variance.
    """
    calibrating, judging = examples[::2], examples[min(1, len(examples) - 1) :: 2]
    expected, tried = outputs_of(open_session(model), judging, prepare), []
    for form in _forms(model, list(_feeds(calibrating, prepare))):
        error = np.square(outputs_of(open_session(form), judging, prepare) - expected).mean()
        if error <= tolerance * expected.var(0).mean():
            return form
        tried.append((error, form))
    return min(tried, key=lambda one: one[0])[1]


def _forms(model: Any, feeds: list[Any]) -> Iterator[Any]:
    counts = collections.Counter(node.op_type for node in model.graph.node)
    if counts["Conv"] > counts["MatMul"]:
        corrected = _correct_biases(model, feeds)
        for averaged in True, False:
            yield _quantize_static(corrected, feeds, averaged)
    elif counts["Conv"] or "input_ids" in feeds[0]:
        yield _weights_only(_quantize_dynamic(model))
    yield _weights_only(model)


def _quantize_dynamic(model: Any) -> Any:
    """Integer matrix products, whose inputs are quantised at each call."""
    return _through_files(
        quantization.quantize_dynamic,
        model,
        op_types_to_quantize=["MatMul", "Gather"],  # ConvInteger is slower than Conv
        per_channel=True,
        reduce_range=True,
    )


def _quantize_static(model: Any, feeds: list[Any], averaged: bool) -> Any:
    """Integer arithmetic after the first convolution.

    With `averaged`, an activation's range is the mean of the batches', which clips rare extremes.
    """

    class Reader(quantization.CalibrationDataReader):
        remaining_feeds = iter(feeds)

        def get_next(self) -> Any:
            return next(self.remaining_feeds, None)

    # The first convolution has too few input channels to gain from integers, and loses the most.
    nodes = list(model.graph.node)
    first_index = next(index for index, node in enumerate(nodes) if node.op_type == "Conv")
    overrides = {
        node.input[1]: [{"axis": 0, "reduce_range": False}]
        for node, weight in _find_convolutions(model)[1:]
        if _is_depthwise(node, weight)
    }
    return _through_files(
        quantization.quantize_static,
        model,
        calibration_data_reader=Reader(),
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
        nodes_to_exclude=[node.name for node in nodes[: first_index + 1]],
        extra_options={"CalibMovingAverage": averaged, "TensorQuantOverrides": overrides},
    )


def _correct_biases(model: Any, feeds: list[Any]) -> Any:
    """Returns a copy whose biases cancel the mean error that rounding the weights will add.

    This is the bias correction of Nagel et al. (2019), with input means from `feeds`.
    """
    corrected = copy.deepcopy(model)
    initializers = {tensor.name: tensor for tensor in corrected.graph.initializer}
    use_counts = collections.Counter(name for node in model.graph.node for name in node.input)
    convolutions = [
        (node, weight)
        for node, weight in _find_convolutions(model)[1:]
        if len(node.input) == 3 and node.input[2] in initializers and use_counts[node.input[2]] == 1
    ]
    means = _compute_channel_means(model, {node.input[0] for node, _ in convolutions}, feeds)
    for node, weight in convolutions:
        max_weight = MAX_WEIGHT if _is_depthwise(node, weight) else MAX_REDUCED_WEIGHT
        scale = _compute_scale(weight, 0, max_weight)
        group_count = _get_group_count(node)
        errors = np.rint(weight / scale) * scale - weight
        errors = errors.reshape(group_count, len(weight) // group_count, weight.shape[1], -1)
        shift = np.einsum("goik,gi->go", errors, means[node.input[0]].reshape(group_count, -1))
        bias = initializers[node.input[2]]
        values = onnx.numpy_helper.to_array(bias) - shift.ravel()
        bias.CopyFrom(onnx.numpy_helper.from_array(values, bias.name))
    return corrected


def _compute_channel_means(model: Any, names: set[str], feeds: list[Any]) -> dict[str, np.ndarray]:
    """Returns the mean of each channel of the named tensors, which are channels first."""
    if not names:
        return {}
    observed = copy.deepcopy(model)
    del observed.graph.output[:]
    for name in names:
        mean_name = f"{name}_mean"
        observed.graph.node.append(onnx.helper.make_node("GlobalAveragePool", [name], [mean_name]))
        observed.graph.output.append(onnx.ValueInfoProto(name=mean_name))
    session = open_session(observed)
    batches = zip(*(session.run(None, feed) for feed in feeds), strict=True)
    return {name: np.concatenate(x).mean(0) for name, x in zip(names, batches, strict=True)}


def _find_convolutions(model: Any) -> list[tuple[Any, np.ndarray]]:
    """Returns each Conv node that has a constant weight, with that weight."""
    initializers = {tensor.name: tensor for tensor in model.graph.initializer}
    return [
        (node, onnx.numpy_helper.to_array(initializers[node.input[1]]))
        for node in model.graph.node
        if node.op_type == "Conv" and node.input[1] in initializers
    ]


def _get_group_count(node: Any) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == "group"), 1)


def _is_depthwise(node: Any, weight: np.ndarray) -> bool:
    """Its kernels widen each product before they sum, so its weights can use all 8 bits."""
    return len(weight) == _get_group_count(node) > 1 and weight.shape[1] == 1


def _compute_scale(weight: np.ndarray, axis: int, max_weight: int) -> np.ndarray:
    """Returns the step of symmetric quantisation for each index along `axis`."""
    other_axes = tuple(other for other in range(weight.ndim) if other != axis)
    return np.maximum(np.abs(weight).max(other_axes, keepdims=True) / max_weight, np.float32(1e-30))


def _through_files(quantize: Callable[..., None], model: Any, **options: Any) -> Any:
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "float.onnx"), Path(scratch, "int8.onnx")
        onnx.save(model, source)
        logging.disable(logging.WARNING)  # it advises a clean-up that is done already
        try:
            quantize(source, target, **options)
        finally:
            logging.disable(logging.NOTSET)
        found = onnx.load(target)
    del found.graph.value_info[:]
    return found


def _weights_only(model: Any) -> Any:
    """As small, but computed in floats, for networks whose activations 8 bits cannot hold."""
    found = onnx.ModelProto()
    found.CopyFrom(model)
    constants, restoring = {one.name: one for one in found.graph.initializer}, []
    for node in found.graph.node:
        name = node.input[node.op_type != "Gather"] if node.op_type in WEIGHTED else ""
        if name not in constants or len(constants[name].dims) < 2:
            continue
        if constants[name].data_type != onnx.TensorProto.FLOAT:  # indices, or quantised already
            continue
        weight = onnx.numpy_helper.to_array(tensor := constants.pop(name))
        is_turned = any(one.name == "transB" and one.i for one in node.attribute)
        axis = 0 if node.op_type in ("Conv", "Gather") or is_turned else weight.ndim - 1
        step = _compute_scale(weight, axis, MAX_WEIGHT)
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(np.rint(weight / step).astype(np.int8), f"{name}_int8")
        )
        found.graph.initializer.append(onnx.numpy_helper.from_array(step, f"{name}_step"))
        # Not DequantizeLinear, which a runtime would compute again at every call.
        restoring += [
            onnx.helper.make_node(
                "Cast", [f"{name}_int8"], [f"{name}_whole"], to=onnx.TensorProto.FLOAT
            ),
            onnx.helper.make_node("Mul", [f"{name}_whole", f"{name}_step"], [name]),
        ]
    for node in restoring[::-1]:
        found.graph.node.insert(0, node)
    return found


def _feeds(inputs: np.ndarray, prepare: Feeding) -> Iterator[dict[str, np.ndarray]]:
    return (prepare(inputs[start : start + BATCH]) for start in range(0, len(inputs), BATCH))
