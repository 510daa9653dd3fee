"""A language model's examples, before they are tokenised."""

import dataclasses
import json
from typing import NamedTuple

from kdjax.data.dataset import identify

MAX_CHARACTERS = 2**24  # in one document


class Segment(NamedTuple):
    """A text whose tokens attend to each other, and to no other segment's."""

    text: str
    target_spans: list[tuple[int, int]] | None = None
    """The start and stop of each range of characters that is trained on. None means all."""
    adds_bos: bool = True
    adds_eos: bool = True


@dataclasses.dataclass(frozen=True, slots=True)
class Document:
    """The unit that is assigned to a split."""

    identity: int
    """A hash that only its copies share."""
    segments: tuple[Segment, ...]


def compute_identity(content: object) -> int:
    """Hashes JSON data, whatever the order of its keys."""
    return identify(json.dumps(content, sort_keys=True, default=str).encode())


def create_text_document(segment: Segment) -> Document:
    """A text is the same document as a prompt and a completion that join to it."""
    return Document(compute_identity(segment.text.strip()), (segment,))
