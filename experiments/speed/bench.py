"""Runs either side in a process of its own, and holds what was measured."""

import dataclasses
import functools
import json
import operator
import os
import re
import statistics
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from experiments import common

STYLES = ("eager", "compiled")


class Side(NamedTuple):
    seconds: float
    peak_gb: float
    compiling: float | None = None
    facts: dict | None = None


class Row(NamedTuple):
    work: str
    target: str
    ours: Side
    rivals: dict[str, Side] | None = None
    """By style; the fastest counts."""
    result: str | None = None
    """In place of a ratio."""
    flops: float | None = None


def median(sides):
    middle = statistics.median_low(side.seconds for side in sides)
    return next(side for side in sides if side.seconds == middle)


def in_turns(contenders, rounds, earlier=None):
    """Each one's median. They take turns, so that a busy spell slows all alike.

    With no rounds they all run once at the same time, which only fills their caches.
    """
    if not rounds:
        with ThreadPoolExecutor(len(contenders)) as pool:
            return dict(zip(contenders, pool.map(operator.call, contenders.values()), strict=True))
    found = [[run() for run in contenders.values()] for _ in range(rounds)]
    found += [[earlier[name] for name in contenders]] if earlier else []
    return dict(zip(contenders, map(median, zip(*found, strict=True)), strict=True))


@dataclasses.dataclass(frozen=True)
class Bench:
    data: Path
    workdir: Path
    rounds: int
    on_gpu: bool
    torch_python: str = sys.executable
    models: Path | None = None
    """A folder of stand-ins for the Hub's."""
    cache: Path | None = None

    def model(self, name, prefix=""):
        return str(self.models / name) if self.models else prefix + name

    def command(self, name, *arguments, cache=None, probed=False, **environment):
        """A kdjax command from start to exit, with empty caches unless it is given a folder."""
        module = ["experiments.speed.probe", name] if probed else [f"kdjax.{name}"]
        with tempfile.TemporaryDirectory() as scratch:
            environment |= {"KDJAX_CACHE": cache or self.cache or scratch, "JAX_LOG_COMPILES": 1}
            process = common.timed("-m", *module, *arguments, allocator={}, **environment)
        times = re.findall(r"Finished XLA compilation of .* in ([\d.]+) sec", process.errors)
        facts = json.loads(process.output.splitlines()[-1]) if probed else {}
        facts["compilations"] = len(times) - process.errors.count("compilation cache hit")
        peak = facts.get("device_gb", process.peak_gb)
        return Side(process.seconds, peak, sum(map(float, times)), facts)

    def train(self, config, changes, *more, command="train", **options):
        """A run in a fresh folder. Its facts hold the student's `rows` and `accuracy`."""
        with tempfile.TemporaryDirectory() as run:
            overrides = common.assignments({"workdir": run, "baseline": False} | changes)
            side = self.command(command, "--config", config, *overrides, *more, **options)
            summary = json.loads(Path(run, "summary.json").read_text())
            rows = [
                json.loads(row) for file in Path(run).glob("metrics.jsonl") for row in file.open()
            ]
            side.facts.update(rows=rows, accuracy=summary["student"].get("test_accuracy"))
        return side

    def rival(self, module, python=None, **arguments):
        """A PyTorch script, which prints its own facts and may say what time to count."""
        process = common.timed(
            "-m",
            f"experiments.speed.{module}",
            json.dumps(arguments, default=str),
            python=python or self.torch_python,
        )
        facts = json.loads(process.output.splitlines()[-1])
        seconds = facts.get("seconds", process.seconds + facts.get("extra_seconds", 0))
        peak = facts.get("device_gb") or process.peak_gb
        return Side(seconds, peak, facts.get("compiling"), facts)

    def on_each_core(self, module, runs, **arguments):
        """Shares a rival's `runs` runs among processes of one thread each."""
        count = min(runs, os.cpu_count())
        run = functools.partial(self.rival, module, threads=1, runs=runs / count, **arguments)
        with ThreadPoolExecutor(count) as pool:
            sides = list(pool.map(lambda _: run(), range(count)))
        slowest = max(sides, key=lambda side: side.seconds)
        return slowest._replace(peak_gb=sum(side.peak_gb for side in sides))

    def cifar(self):
        """The changes that point the `cifar10` config at the sample and the shared teacher."""
        weights = self.workdir / "resnet56.safetensors"
        if not weights.exists():
            import safetensors.numpy

            from kdjax.formats.saved_tensors import read_tensors

            tensors = read_tensors(self.data / "cifar10-resnet56.th", lambda name: name[0] in "bcl")
            safetensors.numpy.save_file({k: v.copy() for k, v in tensors.items()}, weights)
        return {"data.source": self.data / "cifar10-sample.npz", "teacher.weights": weights}


def step_seconds(side, batch):
    """Of the median epoch, leaving out the first, which compiles, and the last, which evaluates."""
    rates = [row["examples_per_second"] for row in side.facts["rows"][1:-1]]
    return side._replace(seconds=batch / statistics.median(rates))
