"""What the experiments share: arguments, whole-process timing and Markdown tables."""

import argparse
import csv
import importlib.metadata
import itertools
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kdjax import storage
from kdjax.config import text

# The kdjax commands set this for themselves; every PyTorch process is given it too.
ALLOCATOR = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "2147483647",
    "MALLOC_ARENA_MAX": "1",
}


def parser(description, name, **paths):
    """`paths` are required options and their help."""
    arguments = argparse.ArgumentParser(description=description)
    arguments.add_argument("--workdir", type=Path, default=Path("runs") / name)
    for option, meaning in paths.items():
        arguments.add_argument(f"--{option}", required=True, help=meaning)
    return arguments


class Process(NamedTuple):
    seconds: float
    peak_gb: float
    output: str
    errors: str


def timed(*arguments, code=0, python=sys.executable, allocator=ALLOCATOR, **environment):
    """Runs Python with these arguments, from start to exit. It must exit with `code`, if given."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        child = subprocess.Popen(
            [python, *map(str, arguments)],
            stdout=output,
            stderr=errors,
            env=os.environ | allocator | {name: str(value) for name, value in environment.items()},
        )
        _, status, usage = os.wait4(child.pid, 0)
        seconds, child.returncode = time.perf_counter() - started, os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if code not in (None, child.returncode):
            raise RuntimeError(f"{arguments} failed:\n{errors.read()[-4000:]}")
        return Process(seconds, usage.ru_maxrss / 2**20, output.read(), errors.read())


def assignments(changes):
    return [
        f"{key}={text.inline(str(value) if isinstance(value, Path) else value)}"
        for key, value in changes.items()
    ]


def train(config, workdir, changes):
    """Runs the train command, which skips what is finished, and returns its summary."""
    overrides = assignments({"workdir": workdir} | changes)
    subprocess.run(
        [sys.executable, "-m", "kdjax.train", "--config", config, *overrides], check=True
    )
    return storage.read_json(workdir / "summary.json")


def compare_roles(config, jobs, root, seeds):
    """Prints each job's test accuracies. `jobs` are changes to the config, by name."""
    roles, table = ("teacher", "head_only", "baseline", "student"), []
    for name, changes in jobs.items():
        runs = [train(config, root / f"{name}-{n}", changes | {"seed": n}) for n in range(seeds)]
        scores = [[run[role]["test_accuracy"] for run in runs if role in run] for role in roles]
        closed = np.mean([run["student"].get("share_of_lead", np.nan) for run in runs])
        table.append([name, *(spread(one) if one else "" for one in scores), f"{closed:.0%}"])
    print_table(["job", *roles, "gap closed"], table)


def sweep(config, workdir, changes, grid, seeds):
    """Runs the sweep command, and returns the rows of its ranking."""
    changes = {"workdir": workdir, "sweep.grid": grid, "sweep.seeds": seeds} | changes
    subprocess.run(
        [sys.executable, "-m", "kdjax.sweep", "--config", config, *assignments(changes)], check=True
    )
    with (workdir / "ranking.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def spread(scores):
    deviation = f" ± {100 * np.std(scores, ddof=1):.2f}" if len(scores) > 1 else ""
    return f"{100 * np.mean(scores):.2f}{deviation}"


def print_table(headings, rows):
    print()
    for row in itertools.chain([headings, ["---"] * len(headings)], rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def print_versions(torch_python=sys.executable):
    torch = timed("-c", "import torch; print(torch.__version__)", python=torch_python).output
    versions = f"JAX {importlib.metadata.version('jax')}, PyTorch {torch.strip()}"
    print(f"\nPython {platform.python_version()}, {versions}, {os.cpu_count()} cores")
