"""Set finished runs and sweeps side by side, in one table and one page."""

import argparse
from collections.abc import Sequence

from kdjax.cli import command


def _compare(arguments: argparse.Namespace) -> None:
    from kdjax.runs.side_by_side import compare

    compare(arguments.runs, arguments.output)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("kdjax compare", description=__doc__)
    parser.add_argument("runs", nargs="+", metavar="RUN", help="such as runs/quickstart")
    parser.add_argument("--output", metavar="FILE", help="the page; by default compare.html")
    return command.run(parser, _compare, argv)
