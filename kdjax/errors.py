"""Errors that a user can act on."""

import contextlib
import difflib
import itertools
import os
import re
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path

BUCKET = "gs://"
# C0 and C1 controls, and the characters that reorder text.
_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_PACKAGES = {  # by extra
    "onnx": "onnx onnxruntime",
    "text": "'tokenizers<1' 'transformers>=5'",
    "gcs": "gcsfs",
}


class KdjaxError(ValueError):
    """A problem with the user's input or machine. The message names the cause and the remedy."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        super().__init__(escape_controls(message))


class Interrupted(KdjaxError):
    """A signal stopped training after its state was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__("stopped and saved; run the same command to continue")
        self.exit_code = 128 + signal_number


def escape_controls(text: str, keep: str = "\n") -> str:
    """Spells out each character that a terminal would act on, as Python does, except `keep`."""

    def escape(match: re.Match[str]) -> str:
        return match[0] if match[0] in keep else repr(match[0])[1:-1]

    return _CONTROLS.sub(escape, text)


def suggest(word: object, choices: Iterable[str]) -> str:
    """The nearest of `choices` as a question, or all of them when none is near."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(str(word)[:100], choices, n=1):
        return f"did you mean {nearest[0]}?"
    return f"choose from {', '.join(choices)}" if choices else "there are none to choose from"


def abridge(items: Iterable[object], most: int = 4) -> str:
    """The first few items, and how many more there are."""
    words = [escape_controls(str(item), keep="") for item in items]
    more = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + more


def first_line(error: BaseException) -> str:
    """What a library's error says, in whole sentences that fit inside one of ours."""
    line = (str(error).strip().splitlines() or [""])[0]
    sentences = itertools.accumulate(re.split(r"(?<=[.!?])(?= [A-Z])", line))
    fitting = [start for start in sentences if 0 < len(start) <= 300]
    return fitting[-1].rstrip(".: ") if fitting else type(error).__name__


def quoted(value: object) -> str:
    """A user's value as Python writes it, with the middle of a long one left out."""
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 80
    return brief.repr(value)


def local_path(location: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which `Path` would take for a local folder named `gs:`."""
    if re.match(r"[a-zA-Z][\w+.-]+:/", str(location)):
        raise KdjaxError(f"{location} is not a local path; mount it, and name the mounted folder")
    try:
        return Path(location).expanduser()
    except RuntimeError as error:
        raise KdjaxError(
            f"cannot find the home folder in {location}; write the whole path"
        ) from error


@contextlib.contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turns a failed import inside the block into the command that installs what is missing."""
    try:
        yield
    except ImportError as error:
        raise KdjaxError(
            f"{purpose} needs the `{extra}` extra ({first_line(error)}); "
            f"run: python -m pip install {_PACKAGES.get(extra, extra)}"
        ) from error
