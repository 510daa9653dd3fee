"""Run a model on images or a table's rows. Each gets a line of JSON with the model's answer."""

import argparse
import json
import logging
from collections.abc import Sequence

from kdjax.cli import command


class _RepeatFilter(logging.Filter):
    """Drops repeated messages, which each batch of a large table would log again."""

    def __init__(self) -> None:
        super().__init__()
        self._messages: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_new = message not in self._messages
        self._messages.add(message)
        return is_new


def _predict(arguments: argparse.Namespace) -> None:
    from kdjax.runs.deployed import predict

    command.log_to_stderr()
    for handler in logging.getLogger("kdjax").handlers:
        handler.addFilter(_RepeatFilter())
    for prediction in predict(
        arguments.model, arguments.inputs, arguments.trust, arguments.encoding
    ):
        print(json.dumps(prediction, ensure_ascii=False))


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.model_parser("predict", __doc__)
    parser.add_argument(
        "inputs", nargs="+", metavar="SOURCE", help="a file, a directory or hf:ORG/NAME"
    )
    parser.add_argument("--encoding", default="utf-8", help="of a table's file")
    return command.run(parser, _predict, argv)
