"""Parses dates and timestamps in table cells as Unix seconds."""

import contextlib
import datetime
import functools
import re
from collections.abc import Iterable

ISO_PATTERN = "%Y-%m-%d"
DATE_PATTERNS = (
    ISO_PATTERN, "%Y-%m", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y",
    "%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y",
    "%d-%b-%Y", "%d-%b-%y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y",
)  # fmt: skip
MIN_DATE_FRACTION = 0.8  # of a column's distinct cells; the others are reported as errors
_MAX_LENGTH = 64
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_TIMESTAMP = re.compile(
    r"(?P<date>[\w ,./-]*?\d)"
    r"(?:(?:T|,? +)(?P<hour>\d\d?)(?P<rest>:\d\d[\d:.]*) ?(?P<period>[AP]M)? ?"
    r"(?P<zone>Z|[+-]\d\d(?::?\d\d)?)?(?: ?UTC)?)?",
    re.ASCII | re.IGNORECASE,
)


def parse_date(cell: str, pattern: str) -> float | None:
    """Returns the Unix seconds of a date with an optional time, or None if `cell` is no date.

    The date may follow `pattern` or ISO 8601. A time with no zone is taken as UTC.
    """
    match = _TIMESTAMP.fullmatch(cell) if len(cell) <= _MAX_LENGTH else None
    if match is None:
        return None
    date = _parse_day(match["date"], pattern) or _parse_day(match["date"], ISO_PATTERN)
    if date is None:
        return None
    hour = int(match["hour"] or 0)
    if match["period"]:
        hour = hour % 12 + (12 if match["period"].upper() == "PM" else 0)
    zone = (match["zone"] or "Z").upper()
    try:
        time = datetime.time.fromisoformat(f"{hour:02}{match['rest'] or ':00'}{zone}")
    except ValueError:
        return None
    return (datetime.datetime.combine(date, time) - _EPOCH).total_seconds()


def format_date(seconds: float, pattern: str, has_time: bool) -> str:
    """The inverse of `parse_date`, to the nearest second."""
    timestamp = _EPOCH + datetime.timedelta(seconds=round(seconds))
    return timestamp.strftime(f"{pattern} %H:%M:%S" if has_time else pattern)


def find_date_patterns(cells: Iterable[str]) -> list[str]:
    """Returns the patterns that parse the most `cells`, or none if too few cells are dates."""
    distinct_cells = set(cells)
    matches = [_TIMESTAMP.fullmatch(cell) for cell in distinct_cells if len(cell) <= _MAX_LENGTH]
    days = [match["date"] for match in matches if match]
    min_count = max(MIN_DATE_FRACTION * len(distinct_cells), 1)
    if len(days) < min_count:
        return []
    counts = {
        pattern: sum(bool(_parse_day(day, pattern) or _parse_day(day, ISO_PATTERN)) for day in days)
        for pattern in DATE_PATTERNS
    }
    best_count = max(min_count, *counts.values())
    return [pattern for pattern, count in counts.items() if count == best_count]


@functools.lru_cache(maxsize=2**16)
def _parse_day(text: str, pattern: str) -> datetime.date | None:
    with contextlib.suppress(ValueError):
        return datetime.datetime.strptime(text, pattern).date()
    return None
