"""Write a model as ONNX, as a PyTorch state dict, or as a folder for transformers."""

import argparse
from collections.abc import Sequence

from kdjax.cli import command
from kdjax.errors import KdjaxError


def _export(arguments: argparse.Namespace) -> None:
    if arguments.int8 != (arguments.data is not None) or (
        arguments.int8 and arguments.format != "onnx"
    ):
        raise KdjaxError("--int8 and --data go together, and with --format onnx")
    from kdjax.runs.exporting import export

    command.log_to_stderr()
    print(
        export(arguments.model, arguments.format, arguments.output, arguments.trust, arguments.data)
    )


def main(argv: Sequence[str] | None = None) -> int:
    parser = command.model_parser("export", __doc__)
    parser.add_argument(
        "--format", required=True, type=str.lower, choices=["onnx", "torch", "huggingface"]
    )
    parser.add_argument("--output", required=True, metavar="FILE", help="it must not exist yet")
    parser.add_argument("--int8", action="store_true", help="quantise it, and show what that costs")
    parser.add_argument("--data", metavar="SOURCE", help="for --int8 to calibrate and test on")
    return command.run(parser, _export, argv)
