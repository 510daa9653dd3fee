"""The ONNX operators for each JAX primitive. A rule takes the graph, the equation and operands."""

import functools
import itertools
import string
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

_SAME = {
    "abs": "Abs", "add_any": "Add", "and": "And", "copy": "Identity", "cos": "Cos",
    "div": "Div", "eq": "Equal", "erf": "Erf", "exp": "Exp", "ge": "GreaterOrEqual",
    "gt": "Greater", "le": "LessOrEqual", "log": "Log", "logistic": "Sigmoid", "lt": "Less",
    "mul": "Mul", "neg": "Neg", "not": "Not", "or": "Or", "pow": "Pow",
    "sign": "Sign", "sin": "Sin", "sqrt": "Sqrt", "stop_gradient": "Identity", "sub": "Sub",
    "tanh": "Tanh",
}  # fmt: skip


def _shape(equation: Any) -> tuple[Any, ...]:
    return equation.outvars[0].aval.shape


def _number(equation: Any, value: float) -> np.ndarray:
    return np.array(value, equation.outvars[0].aval.dtype)


def _ends(pairs: Any) -> list[int]:
    """ONNX lists all leading paddings, then all trailing ones."""
    return [int(pair[side]) for side in (0, 1) for pair in pairs]


def _same(kind: str, graph: Any, equation: Any, *operands: Any) -> str:
    return graph.op(kind, *operands)


def _add(graph: Any, equation: Any, left: Any, right: Any) -> str:
    """A dense layer's bias must be a plain vector, to be fused and quantised."""
    is_bias = not isinstance(right, str) and right.ndim in (2, 3) and right.size == right.shape[-1]
    return graph.op(
        "Add", left, right.ravel() if is_bias and equation.invars[0].aval.shape else right
    )


def _reshape(graph: Any, equation: Any, x: Any, *_: Any) -> str:
    return graph.op("Reshape", x, graph.shape(_shape(equation)))


def _reduce(kind: str, graph: Any, equation: Any, x: Any) -> str:
    return graph.op(kind, x, list(equation.params["axes"]), keepdims=0, noop_with_empty_axes=1)


def _broadcast(graph: Any, equation: Any, x: Any) -> str:
    shape, kept = _shape(equation), equation.params["broadcast_dimensions"]
    if added := [axis for axis in range(len(shape)) if axis not in kept]:
        x = graph.op("Unsqueeze", x, added)
    return graph.op("Expand", x, graph.shape(shape))


def _dot(graph: Any, equation: Any, left: Any, right: Any) -> str:
    (summed, summed_too), (shared, shared_too) = equation.params["dimension_numbers"]
    rank, other_rank = (atom.aval.ndim for atom in equation.invars)
    if (tuple(summed), tuple(shared), other_rank) == ((rank - 1,), (), 2):
        return graph.op("MatMul", left, graph.op("Transpose", right) if summed_too[0] else right)
    if (
        (tuple(shared), tuple(shared_too)) == (tuple(range(rank - 2)),) * 2
        and rank == other_rank
        and len(summed) == 1
    ):
        turned = [*shared, rank - 1, rank - 2]
        left = left if summed[0] == rank - 1 else graph.op("Transpose", left, perm=turned)
        return graph.op(
            "MatMul",
            left,
            right if summed_too[0] == rank - 2 else graph.op("Transpose", right, perm=turned),
        )
    ours, theirs = string.ascii_lowercase[:rank], list(string.ascii_lowercase[rank:][:other_rank])
    for axis, other_axis in zip((*summed, *shared), (*summed_too, *shared_too), strict=True):
        theirs[other_axis] = ours[axis]
    free = [letter for letter in (*ours, *theirs) if (letter in ours) != (letter in theirs)]
    result = "".join([ours[axis] for axis in shared] + free)
    return graph.op("Einsum", left, right, equation=f"{ours},{''.join(theirs)}->{result}")


def _convolution(graph: Any, equation: Any, x: Any, kernel: Any) -> str:
    params = equation.params
    if set(params["lhs_dilation"]) != {1}:
        raise NotImplementedError("a transposed convolution")
    x_axes, kernel_axes, y_axes = params["dimension_numbers"]
    y = graph.op(
        "Conv",
        graph.op("Transpose", x, perm=x_axes),
        graph.op("Transpose", kernel, perm=kernel_axes),
        strides=params["window_strides"],
        pads=_ends(params["padding"]),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    return graph.op("Transpose", y, perm=np.argsort(y_axes).tolist())


def _pool(kind: str, graph: Any, equation: Any, x: Any) -> str:
    params = equation.params
    window, rank = params["window_dimensions"], len(_shape(equation))
    if {window[0], window[-1], *params["base_dilation"], *params["window_dilation"]} != {1}:
        raise NotImplementedError("pooling that is dilated or not channels last")
    y = graph.op(
        kind,
        graph.op("Transpose", x, perm=[0, rank - 1, *range(1, rank - 1)]),
        kernel_shape=window[1:-1],
        strides=params["window_strides"][1:-1],
        pads=_ends(params["padding"][1:-1]),
        **({"count_include_pad": 1} if kind == "AveragePool" else {}),
    )
    y = graph.op("Transpose", y, perm=[0, *range(2, rank), 1])
    return y if kind == "MaxPool" else graph.op("Mul", y, _number(equation, np.prod(window)))


def _pad(graph: Any, equation: Any, x: Any, value: Any) -> str:
    padding = equation.params["padding_config"]
    if any(interior for *_, interior in padding):
        raise NotImplementedError("interior padding")
    return graph.op("Pad", x, _ends(padding), value)


def _slice(graph: Any, equation: Any, x: Any) -> str:
    params, rank = equation.params, len(_shape(equation))
    starts, stops = (graph.shape(params[name]) for name in ("start_indices", "limit_indices"))
    return graph.op("Slice", x, starts, stops, list(range(rank)), params["strides"] or [1] * rank)


def _limit(kind: str, graph: Any, equation: Any, *operands: Any) -> str:
    """A limit that is one number makes an activation, which a runtime can fuse."""
    x, limit = sorted(operands, key=lambda operand: not isinstance(operand, str))
    if isinstance(limit, str) or limit.shape or limit.dtype != np.float32:
        return graph.op(kind, *operands)
    if kind == "Min":
        return graph.op("Clip", x, np.finfo(np.float32).min, limit)
    return graph.op("Clip", x, limit) if limit else graph.op("Relu", x)


def _gather(graph: Any, equation: Any, x: Any, indices: Any) -> str:
    params, shape = equation.params, equation.invars[0].aval.shape
    numbers, sizes = params["dimension_numbers"], params["slice_sizes"]
    axis, *more = numbers.start_index_map
    whole_rows = tuple(sizes) == (*shape[:axis], 1, *shape[axis + 1 :])
    rest = (
        *range(axis),
        *range(len(_shape(equation)) - len(shape) + axis + 1, len(_shape(equation))),
    )
    if (
        whole_rows
        and not more
        and (numbers.collapsed_slice_dims, numbers.offset_dims) == ((axis,), rest)
    ):
        return graph.op("Gather", x, graph.op("Squeeze", indices, [-1]), axis=axis)
    if isinstance(indices, str) or sizes[0] != shape[0] or _shape(equation)[0] != shape[0]:
        raise NotImplementedError("indexing that depends on the input, on several axes at once")
    # Fixed indices pick the same places in every example.
    places = np.arange(np.prod(shape[1:]), dtype=np.int32).reshape(1, *shape[1:])
    picked = jax.lax.gather(places, indices, numbers, (1, *sizes[1:]), mode="clip")
    return graph.op("Gather", graph.op("Flatten", x), np.asarray(picked[0]), axis=1)


def _dynamic_slice(graph: Any, equation: Any, x: Any, *starts: Any) -> str:
    corner = [graph.op("Unsqueeze", graph.cast(start, np.int64), [0]) for start in starts]
    first = graph.op("Concat", *corner, axis=0)
    return graph.op("Slice", x, first, graph.op("Add", first, graph.shape(_shape(equation))))


def _iota(graph: Any, equation: Any) -> str:
    shape, axis = _shape(equation), equation.params["dimension"]
    counted = graph.op("Range", 0, graph.op("Squeeze", graph.shape([shape[axis]])), 1)
    along = graph.op("Reshape", counted, [-1 if n == axis else 1 for n in range(len(shape))])
    return graph.op("Expand", graph.cast(along, equation.params["dtype"]), graph.shape(shape))


def _split(graph: Any, equation: Any, x: Any) -> list[str]:
    ends = [0, *np.cumsum(equation.params["sizes"]).tolist()]
    axis = [int(equation.params["axis"])]
    return [graph.op("Slice", x, [start], [end], axis) for start, end in itertools.pairwise(ends)]


def _reverse(graph: Any, equation: Any, x: Any) -> str:
    axes = list(equation.params["dimensions"])
    return graph.op("Slice", x, [-1] * len(axes), [-(2**62)] * len(axes), axes, [-1] * len(axes))


def _stack(graph: Any, equation: Any, *parts: Any) -> str:
    axis = equation.params["axis"]
    return graph.op("Concat", *(graph.op("Unsqueeze", part, [axis]) for part in parts), axis=axis)


def _average_maps(graph: Any, equation: Any, x: Any) -> str:
    pooled = graph.op("GlobalAveragePool", graph.op("Transpose", x, perm=[0, 3, 1, 2]))
    return graph.op("Transpose", pooled, perm=[0, 2, 3, 1])


def _layer_norm(graph: Any, equation: Any, *operands: Any) -> str:
    inner = equation.params["jaxpr"].eqns
    (epsilon,) = (
        one.invars[0].val
        for one in inner
        if one.primitive.name == "add" and not one.invars[0].aval.shape
    )
    return graph.op("LayerNormalization", *operands, epsilon=float(epsilon))


def _gelu(graph: Any, equation: Any, x: Any) -> str:
    """In the very form that ONNX Runtime fuses."""
    erf = graph.op("Erf", graph.op("Div", x, _number(equation, 2**0.5)))
    return graph.op(
        "Mul",
        graph.op("Mul", x, graph.op("Add", erf, _number(equation, 1))),
        _number(equation, 0.5),
    )


# Functions under `jit`, of JAX's and of `layers.functions`, that are one operator or a known few.
BY_NAME: dict[str, Callable[..., Any]] = {
    "average_maps": _average_maps,
    "exact_gelu": _gelu,
    "hard_sigmoid": lambda g, e, x: g.op("HardSigmoid", x, alpha=1 / 6),
    "hard_silu": functools.partial(_same, "HardSwish"),
    "normalize_rows": _layer_norm,
    "relu6": lambda g, e, x: g.op("Clip", x, _number(e, 0), _number(e, 6)),
    "softmax_rows": functools.partial(_same, "Softmax"),
}
RULES: dict[str, Callable[..., Any]] = {
    **{name: functools.partial(_same, kind) for name, kind in _SAME.items()},
    "add": _add,
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda g, e, *parts: g.op("Concat", *parts, axis=e.params["dimension"]),
    "conv_general_dilated": _convolution,
    "convert_element_type": lambda g, e, x: g.cast(x, e.params["new_dtype"]),
    "dot_general": _dot,
    "erfc": lambda g, e, x: g.op("Sub", _number(e, 1), g.op("Erf", x)),
    "expm1": lambda g, e, x: g.op("Sub", g.op("Exp", x), _number(e, 1)),
    "dim_as_value": lambda g, e: g.cast(
        g.op("Squeeze", g.shape([e.params["dim"]])), e.outvars[0].aval.dtype
    ),
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "max": functools.partial(_limit, "Max"),
    "min": functools.partial(_limit, "Min"),
    "rev": _reverse,
    "split": _split,
    "stack": _stack,
    "integer_pow": lambda g, e, x: g.op("Pow", x, _number(e, e.params["y"])),
    "iota": _iota,
    "log1p": lambda g, e, x: g.op("Log", g.op("Add", x, _number(e, 1))),
    "ne": lambda g, e, a, b: g.op("Not", g.op("Equal", a, b)),
    "pad": _pad,
    "reduce_max": functools.partial(_reduce, "ReduceMax"),
    "reduce_min": functools.partial(_reduce, "ReduceMin"),
    "reduce_sum": functools.partial(_reduce, "ReduceSum"),
    "reduce_window_max": functools.partial(_pool, "MaxPool"),
    "reduce_window_sum": functools.partial(_pool, "AveragePool"),
    "reshape": _reshape,
    "rsqrt": lambda g, e, x: g.op("Reciprocal", g.op("Sqrt", x)),
    "select_n": lambda g, e, condition, no, yes: g.op("Where", condition, yes, no),
    "slice": _slice,
    "square": lambda g, e, x: g.op("Mul", x, x),
    "squeeze": _reshape,
    "transpose": lambda g, e, x: g.op("Transpose", x, perm=e.params["permutation"]),
}
