"""Times kdjax beside PyTorch on whatever device is present. docs/speed.md has the method."""

import functools
import json
import sys
from pathlib import Path

from experiments import common
from experiments.speed import cifar, commands, forward, language, mnist, steps, text
from experiments.speed.bench import Bench

GROUPS = {
    "mnist": mnist.single,
    "mnist-sweep": mnist.sweep,
    "mlp": functools.partial(steps.compare, steps.MLPS),
    "cnn": functools.partial(steps.compare, steps.CNNS),
    "untuned": functools.partial(steps.compare, steps.OTHERS),
    "mobile": functools.partial(steps.compare, steps.MOBILE),
    "forward": forward.rows,
    "text": text.steps,
    "text-pass": text.passes,
    "text-job": text.job,
    "language": language.step_and_job,
    "accuracy": cifar.time_to_accuracy,
    "cnn-sweep": cifar.sweep,
    "data": commands.feeding,
    "deployed": commands.deployed,
    "startup": commands.startup,
}
BY_NAME_ONLY = ["mobile", "forward", "text-job"]  # they need timm or accelerate
HEADINGS = [
    "work",
    "kdjax",
    "PyTorch",
    "result",
    "target",
    "peak GB",
    "compiling, s",
    "matrix rate",
]


def duration(seconds):
    if seconds < 1:
        return f"{1000 * seconds:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 999 else f"{seconds:,.0f} s"


def cells(row, machine_flops):
    sides, theirs, result = [row.ours], "", row.result
    compiling = [side.compiling for side in (row.ours, *(row.rivals or {}).values())]
    if row.rivals:
        style, best = min(row.rivals.items(), key=lambda item: item[1].seconds)
        sides, theirs = [row.ours, best], f"{duration(best.seconds)}, {style}"
        result = result or f"{best.seconds / row.ours.seconds:.2f}×"
    rates = [f"{row.flops / side.seconds / machine_flops:.0%}" for side in sides if row.flops]
    return [
        row.work,
        duration(row.ours.seconds),
        theirs,
        result,
        row.target,
        " / ".join(f"{side.peak_gb:.2f}" for side in sides),
        " / ".join(f"{seconds:.1f}" for seconds in compiling if seconds is not None),
        " / ".join(rates),
    ]


def print_rows(rows, bench):
    machine = _machine()
    common.print_table(HEADINGS, (cells(row, machine["flops"]) for row in rows))
    common.print_versions(bench.torch_python)
    print(f"{machine['device']}, {machine['flops'] / 1e9:,.0f} GFLOP/s in a large matrix product")


@functools.cache
def _machine():
    return json.loads(common.timed("-m", "experiments.speed.probe").output)


def main():
    parser = common.parser(__doc__, "speed", data="the folder of real data that the tests use")
    parser.add_argument("--only", nargs="+", choices=GROUPS, help="some groups of rows")
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    parser.add_argument(
        "--torch-python", default=sys.executable, help="one that has `dev`, timm or accelerate"
    )
    given = parser.parse_args()
    given.workdir.mkdir(parents=True, exist_ok=True)

    on_gpu = _machine()["device"] != "cpu"
    bench = Bench(
        Path(given.data), given.workdir.absolute(), given.rounds, on_gpu, given.torch_python
    )
    names = given.only or [name for name in GROUPS if name not in BY_NAME_ONLY]
    print_rows((row for name in names for row in GROUPS[name](bench)), bench)


if __name__ == "__main__":
    main()
