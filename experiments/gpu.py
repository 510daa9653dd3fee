"""Parity, and a CNN, a BERT and a language model's step beside PyTorch, on a GPU in 8 minutes.

It needs no data and no network. Beside kdjax it needs pytest, hypothesis, PyTorch and transformers.
"""

import argparse
import dataclasses
import functools
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from experiments import common
from experiments.speed import language, steps, text
from experiments.speed.__main__ import print_rows
from experiments.speed.bench import Bench

GROUPS = {
    "cnn": steps.on_gpu,
    "bert": functools.partial(text.steps, targets={(text.MINILM, 1, 200): ""}),
    "language": language.step,
    "precision": steps.mixed_precision,
}
PARITY = [
    "tests/parity/test_losses.py",
    "tests/parity/test_training.py",
    "tests/language/test_parity.py",
    "tests/text/test_parity.py",
    "tests/losses/test_wide.py",
]


def check(file):
    """pytest's last line. Tests that need the Hub or real data are skipped."""
    given = "-m", "pytest", "-q", "-o", "addopts=--import-mode=importlib", "--tb=short", file
    return common.timed(*given, code=None, HF_HUB_OFFLINE=1).output.splitlines()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=["parity", *GROUPS])
    wanted = parser.parse_args().only or ["parity", *GROUPS]
    groups = [group for name, group in GROUPS.items() if name in wanted]
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(32) as pool:
        checks = {file: pool.submit(check, file) for file in PARITY if "parity" in wanted}
        bench = Bench(
            folder := Path(scratch), folder, 0, on_gpu=True, models=folder, cache=folder / "c"
        )
        bench.rival("stand_ins", folder=folder)
        # Compiling is most of the time, so all is first run at once, only to fill the caches.
        warmed = {group: pool.submit(list, group(bench)) for group in groups}
        for file, lines in checks.items():
            found = lines.result()
            print(
                f"{file}:",
                *(found if "failed" in found[-1] or "error" in found[-1] else found[-1:]),
                sep="\n  ",
                flush=True,
            )
        errors = {group: run.exception() for group, run in warmed.items()}
        print(*filter(None, errors.values()), sep="\n", flush=True)
        bench = dataclasses.replace(bench, rounds=1)
        print_rows((row for group in groups if not errors[group] for row in group(bench)), bench)
    sys.exit(any(errors.values()))


if __name__ == "__main__":
    main()
