"""From documents to the rows that a language model trains on."""

import dataclasses
import datetime
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from kdjax import storage
from kdjax.config.schema import DataConfig
from kdjax.data.dataset import Contents, Dataset, Source, Split
from kdjax.data.readers.opening import open_records
from kdjax.data.text.documents import DocumentReader
from kdjax.data.text.packing import first_fit
from kdjax.data.text.segments import Document, Segment
from kdjax.data.text.sequences import Sequences
from kdjax.data.text.tokenizer import Tokenizer
from kdjax.errors import KdjaxError, abridge
from kdjax.tasks.language import IGNORED, TARGETS, LanguageModelling

if TYPE_CHECKING:
    import tokenizers

log = logging.getLogger(__name__)

DEFAULT_ROW_LENGTH = 512
PASSAGE_CHARACTERS_PER_TOKEN = 16  # of a row, so that a passage of plain text fills about four
PACKING_BATCH_SIZE = 512  # documents that are packed together, which keeps the time linear
MAX_DROPPED_FRACTION = 0.5  # of the training documents


def row_length(config: DataConfig, most: int) -> int:
    return config.sequence_length or min(DEFAULT_ROW_LENGTH, most)


def read_corpus(
    config: DataConfig,
    tokenizer: Tokenizer,
    given: object = None,
    date: datetime.date | None = None,
) -> Contents:
    """Reads whole documents as examples, so that none is partly held out.

    Args:
        config: the `data` section.
        tokenizer: the teacher's, with its chat template.
        given: the records, if they were passed from Python.
        date: what the chat template's `strftime_now` formats; by default today.

    Returns:
        The source's own splits.
    """
    length, task = row_length(config, tokenizer.limit), LanguageModelling(tokenizer.tokens)
    passage_length = PASSAGE_CHARACTERS_PER_TOKEN * length
    reader = DocumentReader(config, tokenizer, passage_length, date or datetime.date.today())
    records = open_records(config, given)
    splits = {}
    for name, split in reader.read_splits(records).items():
        documents = np.array(split.documents, object)
        identities = np.array([document.identity for document in documents], np.int64)
        source = Source(documents, identities, storage.fingerprint("documents", identities))
        labels = np.ones(len(documents), np.int32)
        splits[name] = Split.whole(source, task, labels, abridge(split.shard_names))
    modality = Sequences(shape=(3, length), vocabulary=len(task.names))
    return Contents(modality, task, splits, records.skipped + reader.describe_unused())


def in_rows(data: Dataset, tokenizer: Tokenizer) -> Dataset:
    """Replaces the documents of each split by packed rows of their tokens."""
    length, splits = data.modality.shape[1], {}
    for name, split in data.splits.items():
        is_checked = name == "train" and data.run_version >= 3
        splits[name] = packed(split, tokenizer, length, MAX_DROPPED_FRACTION if is_checked else 1)
    return dataclasses.replace(data, tokenizer=tokenizer, **splits)  # type: ignore[arg-type]


def packed(
    split: Split, tokenizer: Tokenizer, length: int, max_dropped_fraction: float = 1
) -> Split:
    """Tokenises documents and packs them into rows.

    A long text continues in further rows. A long prompt or conversation is truncated, and is
    dropped if that leaves it no target.

    Args:
        split: the documents.
        tokenizer: the teacher's.
        length: the number of tokens in a row.
        max_dropped_fraction: dropping more of the documents than this is an error.

    Returns:
        The rows, with the documents that were not dropped as `packed_from`.
    """
    blocks = []
    is_truncated, has_targets = np.zeros((2, len(split)), bool)
    # In the order of their hashes, so that a row does not hold only neighbours from the file.
    order = np.argsort(split.identities, kind="stable")
    for start in range(0, len(order), PACKING_BATCH_SIZE):
        indices, pieces = order[start : start + PACKING_BATCH_SIZE], []
        for position, segment, pairs in _tokenize_documents(split.read(indices), tokenizer):
            if segment.target_spans is not None and pairs.shape[1] > length:
                is_truncated[indices[position]] = True
                pairs = pairs[:, :length]
            for first in range(0, pairs.shape[1], length):
                piece = pairs[:, first : first + length]
                if (piece[1] != IGNORED).any():
                    has_targets[indices[position]] = True
                    pieces.append(piece)
        if pieces:
            blocks.append(_pack(pieces, length))

    is_dropped = is_truncated & ~has_targets
    of_total = f"of {len(split):,} documents ({split.origin})"
    setting = f"data.sequence_length={length}"
    no_answer = f"{is_dropped.sum():,} {of_total} have no answer within {setting} tokens"
    if is_dropped.all() or is_dropped.mean() > max_dropped_fraction:
        raise KdjaxError(f"{no_answer}; raise data.sequence_length, or shorten the prompts")
    if not blocks:
        raise KdjaxError(f"the documents ({split.origin}) have no token to predict; add text")
    if is_dropped.any():
        log.warning(f"{no_answer}, and are dropped.")
    truncated_count = (is_truncated & has_targets).sum()
    if truncated_count:
        log.warning(f"{truncated_count:,} {of_total} are truncated to {setting} tokens.")

    rows = np.concatenate(blocks)
    target_counts = (rows[:, TARGETS] != IGNORED).sum(1, dtype=np.int32)
    row_split = Split.whole(Source.of(rows), split.task, target_counts, split.origin)
    return dataclasses.replace(row_split, packed_from=split.subset(~is_dropped))


def _tokenize_documents(
    documents: Sequence[Document], tokenizer: Tokenizer
) -> Iterator[tuple[int, Segment, np.ndarray]]:
    """Yields each segment with the index of its document and the result of `_shift_tokens`."""
    segments = [
        (index, segment)
        for index, document in enumerate(documents)
        for segment in document.segments
    ]
    encodings = tokenizer.encode([segment.text for _, segment in segments])
    eos_token_id = tokenizer.ids["eos_token_id"]
    for (index, segment), encoding in zip(segments, encodings, strict=True):
        yield index, segment, _shift_tokens(segment, encoding, tokenizer, eos_token_id)


def _shift_tokens(
    segment: Segment, encoding: "tokenizers.Encoding", tokenizer: Tokenizer, eos_token_id: int
) -> np.ndarray:
    """Returns shape (2, tokens - 1): each token, and the next one if that is a target."""
    ids = encoding.ids
    is_target = np.full(len(ids), segment.target_spans is None)
    if segment.target_spans:
        last_characters = np.array([stop - 1 for _, stop in encoding.offsets])
        for start, stop in segment.target_spans:
            is_target |= (start <= last_characters) & (last_characters < stop)
    if segment.adds_bos:
        ids = tokenizer.framed(ids)
        is_target = np.concatenate([np.zeros(len(ids) - len(is_target), bool), is_target])
    if segment.adds_eos and ids[-1:] != [eos_token_id]:
        ids = [*ids, eos_token_id]
        is_target = np.append(is_target, True)
    tokens = np.array(ids, np.int32)
    return np.stack([tokens[:-1], np.where(is_target, tokens, IGNORED)[1:]])


def _pack(pieces: Sequence[np.ndarray], length: int) -> np.ndarray:
    sizes = np.array([piece.shape[1] for piece in pieces])
    starts, rows = first_fit(sizes, length)
    positions = np.arange(sizes.sum()) - (sizes.cumsum() - sizes).repeat(sizes)
    ids, targets = np.concatenate(pieces, 1)
    fields = np.zeros((3, rows * length), np.int32)
    fields[TARGETS] = IGNORED
    fields[:, starts.repeat(sizes) + positions] = ids, positions, targets
    return np.ascontiguousarray(fields.reshape(3, rows, length).swapaxes(0, 1))
