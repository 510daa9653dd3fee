"""What the commands share: their arguments, their errors and their process."""

import argparse
import atexit
import gc
import io
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence

from kdjax.backends import allocator
from kdjax.errors import KdjaxError, escape_controls


def run(
    parser: argparse.ArgumentParser,
    action: Callable[[argparse.Namespace], object],
    argv: Sequence[str] | None,
) -> int:
    """Parses and acts. A user's error becomes one line and an exit code."""
    arguments = parser.parse_intermixed_args(argv)
    allocator.keep_freed_memory()
    gc.set_threshold(100_000)  # importing and tracing make many objects and little garbage
    atexit.register(gc.freeze)  # nor is any worth collecting on the way out
    for name in ("asyncio", "absl", "gcsfs"):  # they repeat each error that we explain
        logging.getLogger(name).disabled = True
    # Or importing a library may give the root a handler, which repeats each line.
    logging.getLogger().addHandler(logging.NullHandler())
    warnings.filterwarnings("ignore", "Image size", module="PIL")  # we have a limit of our own
    # A class or file can have a name that the locale cannot spell.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        action(arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (KdjaxError, OSError) as error:
        remedy = "; check the path, and that its disk has room" * isinstance(error, OSError)
        message = escape_controls(" ".join(str(error).splitlines()))
        print(f"error: {message}{remedy}", file=sys.stderr)
        return getattr(error, "exit_code", 1)
    except KeyboardInterrupt:
        return 130
    return 0


def config_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"kdjax {name}", description=description)
    parser.add_argument(
        "--config", required=True, help="a YAML file, or a bundled name such as quickstart"
    )
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="such as loss.temperature=2"
    )
    parser.add_argument("--dry-run", action="store_true", help="check it, show the plan, and stop")
    parser.add_argument("--devices", type=int, metavar="N", help="how many --dry-run plans for")
    hosts = parser.add_argument_group("several hosts (run the same command on each)")
    hosts.add_argument("--distributed", action="store_true", help="enough on Slurm and TPU pods")
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="the address of host 0")
    hosts.add_argument("--processes", type=int, metavar="N", help="how many hosts there are")
    hosts.add_argument("--process-id", type=int, metavar="I", help="this host's number, from 0")
    return parser


def join_hosts(arguments: argparse.Namespace) -> None:
    if arguments.devices is not None and (arguments.devices < 1 or not arguments.dry_run):
        raise KdjaxError("--devices is a count for --dry-run; a run uses all that JAX sees")
    cluster = arguments.coordinator, arguments.processes, arguments.process_id
    if arguments.distributed or any(value is not None for value in cluster):
        from kdjax.backends.hosts import join_cluster

        join_cluster(*cluster)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_controls(super().format(record))


def log_to_stderr() -> None:
    """For a command whose standard output is its result."""
    logger = logging.getLogger("kdjax")
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter())
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)


def model_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"kdjax {name}", description=description)
    parser.add_argument("model", metavar="MODEL_FOLDER", help="such as runs/quickstart/student")
    parser.add_argument(
        "--trust",
        metavar="MODULE:FACTORY",
        help="allow importing the code of a model that is not built in",
    )
    return parser
