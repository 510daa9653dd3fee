"""Export to ONNX, by translating the traced model, so that users' own modules export too."""

import functools
import itertools
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend import core

from kdjax import storage
from kdjax.data.preprocessing import Preprocessing
from kdjax.data.text.packing import NO_TEXT, Packed
from kdjax.errors import KdjaxError, first_line, needs_extra
from kdjax.formats.onnx_rules import BY_NAME, RULES
from kdjax.formats.onnx_runtime import open_session, simplified
from kdjax.models.predictor import Predictor

with needs_extra("onnx", "exporting to ONNX"):
    import onnx
    from onnx import helper, numpy_helper

OPSET = 18
_SOME_TEXTS = np.array(["One text is a good deal longer than the others.", "", "Two words"], object)
Value = str | np.ndarray
"""The name of a tensor in the graph, or a constant."""


class Graph:
    """The nodes so far. Sizes that can vary are computed from the shape of the input `first`."""

    def __init__(self, first: str) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._numbers = itertools.count()
        self._sizes = {
            name: self.op("Shape", first, start=n, end=n + 1)
            for n, name in enumerate(("batch", "tokens"))
        }

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        names = [self._name(value) for value in inputs]
        output = f"{kind.lower()}_{next(self._numbers)}"
        self.nodes.append(helper.make_node(kind, names, [output], output, **attributes))
        return output

    def cast(self, value: Value, dtype: Any) -> str:
        return self.op("Cast", value, to=_element_type(dtype))

    def shape(self, sizes: Any) -> Value:
        if all(isinstance(size, int) for size in sizes):
            return np.array(sizes, np.int64)
        return self.op("Concat", *map(self._size, sizes), axis=0)

    def _size(self, size: Any) -> Any:
        factors = str(size).split("*")
        if not all(one.isdecimal() or one in self._sizes for one in factors):
            raise NotImplementedError(f"an axis of size {size}")
        values = (self._sizes.get(one) or [int(one)] for one in factors)
        return functools.reduce(functools.partial(self.op, "Mul"), values)

    def _name(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        name = f"constant_{next(self._numbers)}"
        array = np.asarray(value, None if hasattr(value, "dtype") else np.int64)
        self.constants.append(numpy_helper.from_array(array, name))
        return name

    def translate(self, closed: Any, *arguments: Value) -> list[Value]:
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = [np.asarray(constant) for constant in getattr(closed, "consts", ())]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

        def read(atom: Any) -> Value:
            literal = isinstance(atom, core.Literal)
            return np.asarray(atom.val, atom.aval.dtype) if literal else known[atom]

        for equation in _needed(jaxpr):
            results = self._equation(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _equation(self, equation: Any, operands: list[Value]) -> list[Value]:
        primitive, params = equation.primitive, equation.params
        is_moving = bool(operands) and isinstance(operands[0], str)
        if primitive.name == "jit" and is_moving and (named := BY_NAME.get(params["name"])):
            return [named(self, equation, *operands)]
        if primitive.name in ("jit", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint"):
            return self.translate(params.get("jaxpr") or params["call_jaxpr"], *operands)
        fixed = all(isinstance(n, int) for out in equation.outvars for n in out.aval.shape)
        if (
            fixed
            and not any(isinstance(operand, str) for operand in operands)
            and primitive.name != "dim_as_value"
        ):
            results = primitive.bind(*operands, **params)  # depends on the weights alone
            return [np.asarray(x) for x in (results if primitive.multiple_results else [results])]
        if primitive.name not in RULES:
            raise NotImplementedError(primitive.name)
        found = RULES[primitive.name](self, equation, *operands)
        return found if primitive.multiple_results else [found]


def _needed(jaxpr: Any) -> list[Any]:
    """The equations that the outputs depend on, which leaves out dropout's unused keys."""
    wanted, equations = set(map(id, jaxpr.outvars)), []
    for equation in reversed(jaxpr.eqns):
        if wanted.intersection(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            equations.append(equation)
    return equations[::-1]


def _element_type(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def signature(steps: Preprocessing) -> dict[str, jax.ShapeDtypeStruct]:
    """A graph's inputs. Those for texts are what transformers' tokenizers give."""
    batch, tokens = jax.export.symbolic_shape("batch, tokens")
    if steps.tokenizer is None:
        dtype = steps.inputs.dtype if steps.inputs.offsets is None else np.float64
        return {"inputs": jax.ShapeDtypeStruct((batch, *steps.inputs.shape), dtype)}
    names = ("input_ids", "attention_mask", "token_type_ids")[: 1 + steps.inputs.shape[0]]
    if steps.tokenizer.omits_token_types:
        names = names[:2]
    return dict.fromkeys(names, jax.ShapeDtypeStruct((batch, tokens), np.int64))


def feed(steps: Preprocessing, examples: np.ndarray) -> dict[str, np.ndarray]:
    """Those inputs for some examples."""
    if steps.tokenizer is None:
        inputs: np.ndarray = examples.astype(steps.inputs.dtype)
        offsets = steps.inputs.offsets
        return {"inputs": inputs if offsets is None else inputs + offsets}
    texts = steps.tokenizer(examples)
    padded = np.zeros((3, len(texts), max(text.shape[1] for text in texts)), np.int64)
    for row, (ids, types) in enumerate(texts):
        padded[:, row, : len(ids)] = ids, np.ones_like(ids), types
    return dict(zip(signature(steps), padded, strict=False))


def _from_padded(ids: jax.Array, mask: jax.Array, types: jax.Array | None = None) -> Packed:
    positions = jax.lax.broadcasted_iota(np.int32, ids.shape, 1)
    return Packed(ids, 0 * ids if types is None else types, positions, mask + NO_TEXT, None)


def to_onnx(predictor: Predictor) -> Any:
    """A checked graph from the inputs of `signature`, of any batch size, to `logits`."""
    model, spec = predictor.model, predictor.model.preprocessing.inputs
    given = signature(model.preprocessing)
    graph = Graph(next(iter(given)))

    def run(*arrays: jax.Array) -> jax.Array:
        return model.portable(
            predictor.variables, _from_padded(*arrays) if model.is_packed else arrays[0]
        )[0]

    try:
        arguments = [graph.cast(name, np.int32) if model.is_packed else name for name in given]
        narrow = [x.update(dtype=jax.dtypes.canonicalize_dtype(x.dtype)) for x in given.values()]
        if spec.offsets is not None:  # in float64, so that Unix times keep their resolution
            arguments = [graph.cast(graph.op("Sub", "inputs", spec.offsets), np.float32)]
            narrow = [given["inputs"].update(dtype=np.float32)]
        (logits,) = graph.translate(jax.make_jaxpr(run)(*narrow), *arguments)
    except (NotImplementedError, TypeError) as error:
        raise KdjaxError(
            f"{model.name} cannot be exported to ONNX, as it uses {first_line(error)}; "
            "export it with --format torch, or run it with kdjax.load"
        ) from error
    graph.nodes.append(helper.make_node("Identity", [logits], ["logits"]))
    inputs = [_end(name, x.dtype, x.shape) for name, x in given.items()]
    outputs = [_end("logits", np.float32, ("batch", len(model.task.names)))]
    exported = helper.make_model_gen_version(
        helper.make_graph(graph.nodes, model.name, inputs, outputs, graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="kdjax",
    )
    stated = {
        "class_names": predictor.class_names,
        "pixel_range": getattr(spec, "file_range", None),
        "columns": spec.model_dump().get("columns"),
    }
    helper.set_model_props(exported, {name: json.dumps(x) for name, x in stated.items() if x})
    _verify(exported := simplified(exported), predictor)
    return exported


def _end(name: str, dtype: Any, shape: tuple[Any, ...]) -> Any:
    sizes = [size if isinstance(size, int) else str(size) for size in shape]
    return helper.make_tensor_value_info(name, _element_type(dtype), sizes)


def write_onnx(exported: Any, path: Path) -> None:
    with storage.atomic(path) as scratch:
        onnx.save(exported, scratch, format="protobuf")


def _verify(exported: Any, predictor: Predictor) -> None:
    steps = predictor.model.preprocessing
    inputs = np.resize(_SOME_TEXTS, (3, *steps.inputs.shape)) if steps.tokenizer else steps.probe()
    (logits,) = open_session(exported).run(None, feed(steps, inputs))
    with jax.default_matmul_precision("highest"):
        expected = np.asarray(predictor.logits(inputs))
    if not np.abs(logits - expected).max() <= 1e-3 * max(1, np.abs(expected).max()):
        raise KdjaxError("the ONNX graph disagrees with the model, so it was not written")
