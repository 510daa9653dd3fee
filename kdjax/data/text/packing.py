"""Puts a batch's texts end to end in a few rows, so that little work is spent on padding."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

SHORTEST_ROW = 64
NO_TEXT = -1


class Packed(NamedTuple):
    """A batch of tokenised texts. All but `starts` have shape (rows, length)."""

    ids: Any
    types: Any
    """0 in the first text of a pair, and 1 in the second."""
    positions: Any
    """Counted from the start of each example."""
    owners: Any
    """Which example of the batch each token is from, or `NO_TEXT`."""
    starts: Any
    """(examples,): where each begins, counting along the rows. None if each has its own row."""
    slots: Any = None
    """In place of `ids`, for a model that holds only some rows of its embedding."""


def pack(texts: Sequence[np.ndarray], rows: int = 0, length: int = 0, multiple: int = 1) -> Packed:
    """Each text, longest first, goes in the first row that has room.

    Args:
        texts: each of shape (2, tokens), with its ids and their types.
        rows: the fewest to give. Beyond that the count is rounded up, so that few shapes occur.
        length: of a row; by default `row_length`.
        multiple: what the number of rows must be divisible by.
    """
    sizes = np.array([text.shape[1] for text in texts])
    length = length or row_length(int(sizes.max()))
    starts, used = first_fit(sizes, length)
    rows = max(rows, multiple * _rounded(-(-used // multiple)))

    owners = np.arange(len(texts)).repeat(sizes)
    positions = np.arange(len(owners)) - (sizes.cumsum() - sizes)[owners]
    fields = np.zeros((4, rows * length), np.int32)
    fields[3] = NO_TEXT
    fields[:, starts[owners] + positions] = *np.concatenate(texts, 1), positions, owners
    return Packed._make([*fields.reshape(4, rows, length), starts, None])


def first_fit(sizes: np.ndarray, length: int) -> tuple[np.ndarray, int]:
    """Where each text starts, counting along rows of this length, and how many rows that takes."""
    starts, smallest, first_open = np.zeros(len(sizes), np.int32), int(sizes.min()), 0
    room: list[int] = []
    for index, size in sorted(enumerate(sizes.tolist()), key=lambda one: -one[1]):
        row = next((n for n in range(first_open, len(room)) if room[n] >= size), len(room))
        if row == len(room):
            room.append(length)
        starts[index] = (row + 1) * length - room[row]
        room[row] -= size
        while first_open < len(room) and room[first_open] < smallest:
            first_open += 1
    return starts, len(room)


def row_length(longest: int) -> int:
    return max(SHORTEST_ROW, 1 << (longest - 1).bit_length())


def pack_batches(batches: Sequence[Sequence[np.ndarray]], multiple: int, parts: int = 1) -> Packed:
    """Several batches in one shape, along a new first axis.

    Args:
        batches: the tokenised texts of each.
        multiple: what each part's number of rows must be divisible by.
        parts: part n of a batch is its every `parts`-th example from n, and likewise its rows.
    """
    groups = [batch[part::parts] for batch in batches for part in range(parts)]
    length = row_length(max(text.shape[1] for group in groups for text in group))
    packed = [pack(group, 0, length, multiple) for group in groups]
    rows = max(len(one.ids) for one in packed)
    packed = [
        one if len(one.ids) == rows else pack(group, rows, length, multiple)
        for one, group in zip(packed, groups, strict=True)
    ]

    def interleaved(field: Sequence[np.ndarray]) -> np.ndarray:
        stacked = np.reshape(field, (len(batches), parts, *field[0].shape)).swapaxes(1, 2)
        return stacked.reshape(len(batches), -1, *field[0].shape[1:])

    return Packed(*map(interleaved, list(zip(*packed, strict=True))[:5]))


def in_blocks(
    run: Callable[[Packed], Any],
    texts: Sequence[np.ndarray],
    tokens: int,
    multiple: int = 1,
    each: Callable[..., Iterable[Any]] = map,
) -> Any:
    """Inference on any number of texts, in full blocks of few shapes.

    Args:
        run: from a block to arrays with a row for each of its `starts`.
        texts: tokenised.
        tokens: about how many a block holds.
        multiple: what the numbers of rows and of `starts` must be divisible by.
        each: what maps a function over the list of blocks.

    Returns:
        Those arrays on the host, with a row for each text.
    """

    def of_block(given: tuple[np.ndarray, Packed]) -> tuple[np.ndarray, Any]:
        indices, block = given
        return indices, jax.tree.map(lambda x: x[: len(indices)], jax.device_get(run(block)))

    blocks = list(_blocks(texts, tokens, multiple))
    chosen, results = zip(*each(of_block, blocks), strict=True)
    order = np.argsort(np.concatenate(chosen))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[order], *results)


def _blocks(
    texts: Sequence[np.ndarray], tokens: int, multiple: int
) -> Iterator[tuple[np.ndarray, Packed]]:
    """Short texts share rows. A long one has its own, beside others of about its length."""
    sizes = np.array([text.shape[1] for text in texts])
    lengths = -(-sizes // SHORTEST_ROW) * SHORTEST_ROW
    for length in np.unique(lengths).tolist():
        group = np.flatnonzero(lengths == length)
        rows = -(-tokens // (length * multiple)) * multiple
        if length == SHORTEST_ROW:  # a row is left for what will not fit exactly
            block_of = (sizes[group].cumsum() - 1) // (max(rows - 1, 1) * length)
        else:
            block_of = np.arange(len(group)) // rows
        parts = np.split(group, np.flatnonzero(np.diff(block_of)) + 1)
        for indices in parts:
            block = pack(
                [texts[n] for n in indices.tolist()], rows * (len(parts) > 1), length, multiple
            )
            count = (
                len(block.ids)
                if length > SHORTEST_ROW
                else multiple << (-(-len(indices) // multiple) - 1).bit_length()
            )
            yield indices, block._replace(starts=np.resize(block.starts, count))


def _rounded(rows: int) -> int:
    """Up to one of 1 to 6, 8, 10, 12, 14 and 16, and then of eight sizes to each doubling."""
    step = 1 if rows <= 6 else max(2, 1 << max(rows.bit_length() - 4, 0))
    return -(-rows // step) * step
