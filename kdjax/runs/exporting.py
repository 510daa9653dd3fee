"""Writes a model folder's model for another runtime."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from rich import filesize

from kdjax.data.dataset import Split
from kdjax.data.sources import open_split
from kdjax.errors import KdjaxError, local_path
from kdjax.formats.huggingface import write_folder
from kdjax.formats.model_folder import load
from kdjax.formats.pytorch import write_state_dict
from kdjax.reporting.tables import print_cells
from kdjax.runs.evaluation import data_named, read_evaluation_data
from kdjax.runs.results import latency_ms

CALIBRATING_EXAMPLES = 512
MAX_SCORED_EXAMPLES = 5000
SCORED_AT_ONCE = 512


def export(
    model_folder: str, form: str, output: str, trust: str | None, int8_data: str | None = None
) -> str:
    """Writes the file, and says what inputs it takes. With `int8_data`, it is quantised on that."""
    path = local_path(output)
    if path.exists():
        raise KdjaxError(f"{path} exists already; remove it, or choose another --output")
    predictor = load(model_folder, trust=trust)
    inputs = predictor.model.preprocessing.inputs
    if form == "torch":
        write_state_dict(predictor.variables, path)
        return f"Wrote {path}. A state dict holds no preprocessing; that is in model.json."
    if form == "huggingface":
        write_folder(predictor, path)
        return f"Wrote {path}, which transformers' pipeline loads."
    if inputs.is_sequence:
        raise KdjaxError("a language model has no ONNX form here; use --format huggingface")
    from kdjax.formats.onnx import feed, signature, to_onnx, write_onnx  # needs an extra

    exported = to_onnx(predictor)
    if int8_data is not None:
        from kdjax.formats.int8 import quantized

        config = data_named(int8_data)
        test, _, is_test = read_evaluation_data(model_folder, predictor, config)
        train = open_split(config, inputs, predictor.model.task, "train")
        order = np.argsort(train.identities)  # so that no batch is all of one kind
        examples = train.read(order[:CALIBRATING_EXAMPLES])
        prepare = functools.partial(feed, predictor.model.preprocessing)
        graphs = {"float32": exported, "int8": quantized(exported, examples, prepare)}
        _compare(graphs, test, is_test, prepare)
        exported = graphs["int8"]
    write_onnx(exported, path)
    given = signature(predictor.model.preprocessing).items()
    listed = ", ".join(f"`{name}` as {x.dtype}{list(x.shape)}" for name, x in given)
    return f"Wrote {path}. It takes {listed}."


def _compare(
    graphs: dict[str, Any], test: Split, is_test: bool, prepare: Callable[[np.ndarray], Any]
) -> None:
    from kdjax.formats.int8 import outputs_of
    from kdjax.formats.onnx_runtime import open_session

    key, metric = next(iter(test.task.metrics.items()))
    heading = f"test {metric.name}" if is_test else metric.name
    if len(test) > MAX_SCORED_EXAMPLES:
        heading += f", on {MAX_SCORED_EXAMPLES:,} of {len(test):,}"
        indices = np.random.default_rng(0).choice(len(test), MAX_SCORED_EXAMPLES, replace=False)
        test = test.subset(np.sort(indices))
    parts = np.array_split(np.arange(len(test)), len(test) // SCORED_AT_ONCE + 1)
    cells = [["", heading, "size", "latency"]]
    for name, graph in graphs.items():
        session = open_session(graph)
        outputs = np.concatenate([outputs_of(session, test.read(part), prepare) for part in parts])
        score = test.task.scores("test", outputs, test.labels)[f"test_{key}"]
        latency = latency_ms(functools.partial(session.run, None, prepare(test.sample(1))))
        cells.append(
            [name, metric.show(score), filesize.decimal(graph.ByteSize()), f"{latency:.3g} ms"]
        )
    print_cells(cells)
