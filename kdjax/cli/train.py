"""Train or load a teacher, distil a student, and compare it with one that had no teacher."""

import argparse
from collections.abc import Sequence

import kdjax
from kdjax.cli import command


def _train(arguments: argparse.Namespace) -> None:
    config = kdjax.load_config(arguments.config, arguments.overrides)
    command.join_hosts(arguments)
    if arguments.dry_run:
        from kdjax.runs.single import show_plan

        show_plan(config, arguments.devices)
    else:
        kdjax.distill(config)


def main(argv: Sequence[str] | None = None) -> int:
    return command.run(command.config_parser("train", __doc__), _train, argv)
