"""Score a model folder on every test example of a data source."""

import argparse
import json
from collections.abc import Sequence

from kdjax.cli import command


def _evaluate(arguments: argparse.Namespace) -> None:
    from kdjax.runs.evaluation import evaluate

    command.log_to_stderr()
    print(
        json.dumps(evaluate(arguments.model, arguments.data, arguments.trust, arguments.encoding))
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.model_parser("evaluate", __doc__)
    parser.add_argument(
        "--data",
        required=True,
        metavar="SOURCE",
        help="demo, hf:ORG/NAME, tfds:NAME, FILE.npz, a table or a folder",
    )
    parser.add_argument("--encoding", default="utf-8", help="of a table's file")
    return command.run(parser, _evaluate, argv)
