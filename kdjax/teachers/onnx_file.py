"""An ONNX file as a teacher, run by ONNX Runtime."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from kdjax import storage
from kdjax.config.schema import TeacherConfig
from kdjax.data.dataset import Dataset
from kdjax.data.tables.records import Records
from kdjax.errors import KdjaxError, first_line, needs_extra
from kdjax.formats.onnx_runtime import open_session
from kdjax.models.layers import Outputs
from kdjax.teachers.host import HostTeacher

with needs_extra("onnx", "an ONNX teacher"):
    import onnx

_PRODUCTS = ("Gemm", "MatMul")
_AFTER_A_HEAD = ("Add", "Identity", "Softmax", "LogSoftmax", "Sigmoid")


class OnnxTeacher(HostTeacher):
    """Its scores are its first output. Its features are its others, and `pooled`."""

    def __init__(self, section: TeacherConfig, data: Dataset) -> None:
        path = Path(str(section.weights))
        try:
            model = onnx.load(path, format="protobuf")
            self._pooled = _expose_head_input(model.graph)
            self._session = open_session(model)
            (given,) = self._session.get_inputs()
        except Exception as error:  # each of the two libraries has its own kinds
            raise KdjaxError(
                f"cannot use {path} ({first_line(error)}); give an ONNX model with one input"
            ) from error
        sizes = [size if isinstance(size, int) else None for size in given.shape]
        element = onnx.TensorProto.DataType.Value(given.type[7:-1].upper())  # as in tensor(float)
        self._input, self._batch = given.name, sizes[0]
        self._type = onnx.helper.tensor_dtype_to_np_dtype(element)
        self._channels_first = len(sizes) == 4 and sizes[1] in (1, 3) and sizes[3] not in (1, 3)
        shape = (*sizes[2:], sizes[1]) if self._channels_first else tuple(sizes[1:])
        properties = {one.key: one.value for one in model.metadata_props}
        stated: dict[str, Any] = {"foreign": True} | ({"shape": shape} if all(shape) else {})
        if self._type == np.uint8 or model.producer_name == "kdjax":  # it normalises by itself
            stated |= {"mean": (0,), "std": (1 / data.modality.scale,)}
        names = json.loads(properties.get("class_names", "[]"))
        if sorted(names) == sorted(data.task.names) and not section.fits_head:
            section = section.model_copy(update={"classes": section.classes or tuple(names)})
        view = None
        if "columns" in properties and isinstance(data.modality, Records) and data.run_version >= 3:
            table = Records(shape=shape, columns=json.loads(properties["columns"]))
            table.check_suits(data.modality, data.sample, str(path))
            view = functools.partial(data.modality.convert_for_graph, table)
        self.takes_float64 = self._type == np.float64
        super().__init__(section.model_copy(update={"model": path.name}), data, stated, view)

        self._learn_outputs(self._scores(data.train.sample(2), None), data)
        weights = [onnx.numpy_helper.to_array(one) for one in model.graph.initializer]
        self.parameters = sum(array.size for array in weights)
        graph = np.frombuffer(model.SerializeToString(), np.uint8)
        self.fingerprint = storage.fingerprint(
            graph, self.preprocessing, self._is_headless, *self._order
        )

    def _call(self, inputs: np.ndarray, features: tuple[str, ...] | None) -> Outputs:
        inputs = np.moveaxis(inputs, -1, 1) if self._channels_first else inputs
        inputs = inputs.round().clip(0, 255) if self._type == np.uint8 else inputs
        size, names = self._batch or len(inputs), [one.name for one in self._session.get_outputs()]
        batches = (
            inputs.take(range(start, start + size), 0, mode="clip").astype(self._type)
            for start in range(0, len(inputs), size)
        )
        parts = [self._session.run(None, {self._input: batch}) for batch in batches]
        arrays = (
            np.concatenate(part, dtype=np.float32)[: len(inputs)]
            for part in zip(*parts, strict=True)
        )
        found = {
            name: np.moveaxis(x, 1, -1) if x.ndim == 4 and self._channels_first else x
            for name, x in zip(names, arrays, strict=True)
        }
        found["pooled"] = found[self._pooled]
        return Outputs(
            found[names[0]],
            {name: found[name] for name in (found if features is None else features)},
        )


def _expose_head_input(graph: Any) -> str:
    """Makes an output of what the last linear layer reads. With no such layer, it is an output."""
    outputs = [one.name for one in graph.output]
    makers = {name: node for node in graph.node for name in node.output}
    node = makers.get(outputs[0])
    while node is not None and node.op_type in _AFTER_A_HEAD:
        node = next((makers[name] for name in node.input if name in makers), None)
    if node is None or node.op_type not in _PRODUCTS:
        return next((name for name in outputs if name.startswith("pool")), outputs[0])
    if node.input[0] not in outputs:
        graph.output.append(onnx.ValueInfoProto(name=node.input[0]))
    return str(node.input[0])
