"""The limits on a data source, which are checked before the memory is allocated."""

from pathlib import Path

from kdjax.errors import KdjaxError

MAX_FILE_BYTES = 2**31
MAX_ROWS = 20_000_000
MAX_COLUMNS = 20_000
MAX_CELL_LENGTH = 2**24  # characters
MAX_EXPANSION = 200  # decoded bytes per file byte; real data compresses 3 to 20 times
EXPANSION_THRESHOLD = 2**28  # decoded bytes below which any ratio is accepted
CELL_BYTES = 8  # the least memory that a decoded value takes


def compute_size_limit(stored_bytes: int) -> int:
    """Returns how many bytes a file of that size may decode to."""
    return max(EXPANSION_THRESHOLD, MAX_EXPANSION * stored_bytes)


def check_file(path: Path) -> None:
    if not path.is_file():
        raise KdjaxError(f"{path} does not exist; name another file")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise KdjaxError(f"{path} is over the limit of 2 GB for a file; split it into shards")


def check_row_count(origin: str, row_count: int) -> None:
    if row_count > MAX_ROWS:
        raise KdjaxError(f"{origin} is over the limit of {MAX_ROWS:,} rows; use a sample of them")


def check_column_count(origin: str, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise KdjaxError(
            f"{origin} is over the limit of {MAX_COLUMNS:,} columns; remove the unused ones"
        )


def check_cell_length(location: str, length: int) -> None:
    if length > MAX_CELL_LENGTH:
        raise KdjaxError(
            f"{location} has a cell of {length:,} characters, over the limit of "
            f"{MAX_CELL_LENGTH:,}; shorten it"
        )


def check_decoded_size(origin: str, byte_count: int, size_limit: int) -> None:
    if byte_count > size_limit:
        raise KdjaxError(
            f"{origin} decodes to more than its limit of {size_limit >> 20:,} MB "
            f"({MAX_EXPANSION} times the file's size, or {EXPANSION_THRESHOLD >> 20} MB); save it "
            "without compression or sparse columns, or split it into shards"
        )
