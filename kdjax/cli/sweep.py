"""Try many settings on one teacher, and choose among them on validation data."""

import argparse
from collections.abc import Sequence

from kdjax.cli import command
from kdjax.config import grid, loading


def _sweep(arguments: argparse.Namespace) -> None:
    config = loading.load_config(arguments.config, arguments.overrides)
    given = grid.parse_grid(arguments.grid)
    changes: dict[str, object] = {}
    if "seed" in given:
        changes["sweep.seeds"] = given.pop("seed")
    names_folder = any(
        loading.split_assignment(item)[0] == "workdir" for item in arguments.overrides
    )
    if not (names_folder or config.sweep.grid):  # the config's workdir is that of a single run
        changes["workdir"] = f"{config.workdir}-sweep"
    config = loading.override(config, {**changes, "sweep.grid": given or config.sweep.grid}.items())
    grid.expand(config)  # finds a bad value without waiting for JAX
    command.join_hosts(arguments)

    from kdjax.runs.sweep import show_plan, sweep

    if arguments.dry_run:
        show_plan(config, arguments.devices)
    else:
        sweep(config)


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.config_parser("sweep", __doc__)
    parser.add_argument(
        "--grid",
        action="append",
        default=[],
        metavar="key=v1,v2",
        help="a key and its values, `seed` included; without any, a grid is chosen for you",
    )
    return command.run(parser, _sweep, argv)
