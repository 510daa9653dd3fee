"""Knowledge distillation for JAX."""

import argparse
import importlib
import sys

COMMANDS = ("train", "sweep", "compare", "evaluate", "predict", "export")


def main() -> int:
    parser = argparse.ArgumentParser(
        "kdjax", description=__doc__, epilog="Each command has --help."
    )
    parser.add_argument("command", choices=COMMANDS)
    name = parser.parse_args(sys.argv[1:2]).command
    return importlib.import_module(f"kdjax.cli.{name}").main(sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
