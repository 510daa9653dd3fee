"""Accuracy, size and latency of saved students as float32 and int8 graphs in ONNX Runtime.

python -m experiments.int8 --student runs/text/student sst2 --student runs/few/student cifar10.npz
"""

import argparse
import functools
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import kdjax
from experiments import common
from kdjax.config.schema import DataConfig
from kdjax.data.sources import open_split
from kdjax.formats.int8 import outputs_of
from kdjax.formats.onnx import feed
from kdjax.formats.onnx_runtime import open_session
from kdjax.runs.exporting import export

BATCH_SIZES = (1, 32)
ROUND_COUNT = 15
EXAMPLES_PER_ROUND = 64


def open_single_threaded(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return open_session(onnx.load(path), options)


def measure_latencies(sessions, feeds):
    """Returns each session's median CPU milliseconds for a call, over interleaved rounds."""
    seconds = {name: [] for name in sessions}
    for _ in range(ROUND_COUNT):
        for name, session in sessions.items():
            start_time = time.thread_time()
            for inputs in feeds:
                session.run(None, inputs)
            seconds[name].append((time.thread_time() - start_time) / len(feeds))
    return {name: 1000 * np.median(values) for name, values in seconds.items()}


def compare_graphs(student_directory, source, output_directory):
    """Returns a table row for the float32 graph and one for the int8 graph."""
    paths = {name: output_directory / f"{name}.onnx" for name in ("float32", "int8")}
    export(student_directory, "onnx", paths["float32"], None)
    export(student_directory, "onnx", paths["int8"], None, source)
    sessions = {name: open_single_threaded(path) for name, path in paths.items()}

    model = kdjax.load(student_directory).model
    test = open_split(DataConfig(source=source), model.preprocessing.inputs, model.task)
    make_feed = functools.partial(feed, model.preprocessing)
    examples = test.sample(EXAMPLES_PER_ROUND)
    latencies = []
    for size in BATCH_SIZES:
        starts = range(0, len(examples), size)
        feeds = [make_feed(examples[start : start + size]) for start in starts]
        latencies.append(measure_latencies(sessions, feeds))

    rows = []
    for name, session in sessions.items():
        logits = outputs_of(session, test.sample(len(test)), make_feed)
        accuracy = np.mean(logits.argmax(1) == test.labels)
        megabytes = paths[name].stat().st_size / 1e6
        timings = [f"{latency[name]:.3g} ms" for latency in latencies]
        rows.append([model.name, name, f"{accuracy:.2%}", f"{megabytes:.1f} MB", *timings])
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--student",
        nargs=2,
        action="append",
        required=True,
        metavar=("DIRECTORY", "DATA"),
        help="a classifier's model directory, and the data to calibrate and test it on",
    )
    rows = []
    for student_directory, source in parser.parse_args().student:
        with tempfile.TemporaryDirectory() as output_directory:
            rows += compare_graphs(student_directory, source, Path(output_directory))
    latency_headings = [f"batch {size}" for size in BATCH_SIZES]
    common.print_table(["student", "graph", "accuracy", "size", *latency_headings], rows)
    print(f"\nONNX Runtime {onnxruntime.__version__}, CPU time with one thread")


if __name__ == "__main__":
    main()
