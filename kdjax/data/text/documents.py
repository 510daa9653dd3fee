"""A language model's documents as users save them: plain text, prompts or conversations."""

import collections
import dataclasses
import datetime
from collections.abc import Iterator
from typing import Any

from kdjax.config.schema import DataConfig
from kdjax.data.images.layout import split_named
from kdjax.data.readers.json_files import JsonShard
from kdjax.data.readers.shards import RecordSource, Shard
from kdjax.data.readers.text_files import PlainTextShard
from kdjax.data.tables.sheets import fold
from kdjax.data.text import conversations, version2
from kdjax.data.text.chat_template import ChatTemplate
from kdjax.data.text.segments import MAX_CHARACTERS, Document, Segment, create_text_document
from kdjax.data.text.tokenizer import Tokenizer
from kdjax.errors import KdjaxError, abridge, quoted


@dataclasses.dataclass
class DocumentSplit:
    documents: list[Document] = dataclasses.field(default_factory=list)
    shard_names: dict[str, None] = dataclasses.field(default_factory=dict)
    """An ordered set."""


class DocumentReader:
    """Reads a source's documents, and collects the names of the fields that go unused."""

    def __init__(
        self, config: DataConfig, tokenizer: Tokenizer, passage_length: int, date: datetime.date
    ) -> None:
        """A plain text is split into documents of about `passage_length` characters."""
        self._config = config
        self._tokenizer = tokenizer
        self._passage_length = passage_length
        self._template = ChatTemplate(tokenizer, date)
        self._is_version2 = config.run_version < 3
        self._unused_columns: set[str] = set()
        self._ignored_fields: set[str] = set()

    def read_splits(self, source: RecordSource) -> dict[str, DocumentSplit]:
        splits: dict[str, DocumentSplit] = collections.defaultdict(DocumentSplit)
        for shard in source.shards:
            for split_name, document in self._read_shard(shard, source.has_named_splits):
                # A language model needs no labels.
                split = splits["train" if split_name == "unlabelled" else split_name]
                split.documents.append(document)
                split.shard_names[shard.name] = None
        if not splits:
            raise KdjaxError(f"data.source={self._config.source} holds no text; add some")
        return dict(splits)

    def describe_unused(self) -> tuple[str, ...]:
        """Returns a phrase for each kind of field that was read and is not used."""
        phrases = []
        if self._unused_columns:
            phrases.append(f"columns {abridge(sorted(self._unused_columns), 8)}")
        if self._ignored_fields:
            names = abridge(sorted(self._ignored_fields), 8)
            phrases.append(f"{names} (which the chat template does not read)")
        return tuple(phrases)

    def _read_shard(self, shard: Shard, has_named_splits: bool) -> Iterator[tuple[str, Document]]:
        """Yields each document that is not empty, with the name of its split."""
        if isinstance(shard, PlainTextShard):
            for document in self._split_text(shard.read_text()):
                yield shard.split, document
            return
        for fields, location in shard.iterate_records():
            if not (isinstance(shard, JsonShard) or self._is_version2):
                fields = _remove_nulls(fields)
            record = {fold(key): value for key, value in fields.items() if value is not None}
            split_value = str(record.get("split", ""))
            split_name = split_named(split_value)
            if split_name:
                del record["split"]
            elif split_value and not has_named_splits:
                raise KdjaxError(
                    f"{location} has split={quoted(split_value)}; write train, validation or test"
                )
            document = self._parse_record(record, location)
            if any(segment.text for segment in document.segments):
                yield split_name or shard.split, document

    def _split_text(self, text: str) -> Iterator[Document]:
        create_document = version2.create_document if self._is_version2 else create_text_document
        start, length = 0, self._passage_length
        while start < len(text):
            window = text[start + length : start + 2 * length]
            stop = start + length + (window.find("\n") + 1 or max(window.rfind(" "), 0))
            yield create_document(Segment(text[start:stop], adds_eos=False))
            start = stop

    def _parse_record(self, record: dict[str, Any], location: str) -> Document:
        if self._is_version2:
            segment = version2.parse_record(record, self._tokenizer, location)
            return version2.create_document(segment)

        # With no chat template, Alpaca's columns are a prompt and a completion.
        if conversations.is_alpaca_record(record) and not self._tokenizer.settings.chat_template:
            *history, answer = conversations.pop_alpaca_messages(record, location)
            record["prompt"] = "".join(f"{message['content']}\n\n" for message in history)
            record["completion"] = answer["content"]
        conversation = conversations.pop_conversation(record, location)
        if conversation is None:
            document = create_text_document(_pop_segment(record, location))
        else:
            document = self._template.create_document(conversation, location)
            self._ignored_fields |= self._template.find_ignored_fields(conversation)
        self._unused_columns.update(record)
        return document


def _remove_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column, with null values."""
    if isinstance(value, dict):
        return {key: _remove_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_remove_nulls(item) for item in value]
    return value


def _pop_segment(record: dict[str, Any], location: str) -> Segment:
    if isinstance(record.get("prompt"), str) and isinstance(record.get("completion"), str):
        prompt = record.pop("prompt")
        text = prompt + record.pop("completion")
        segment = Segment(text, [(len(prompt), len(text))])
    elif isinstance(record.get("text"), str):
        segment = Segment(record.pop("text"))
    else:
        raise KdjaxError(
            f"{location} has {abridge(record) or 'nothing'}; give it a string `text`, strings "
            "`prompt` and `completion`, strings `instruction` and `output`, or a list of `messages`"
        )
    if len(segment.text) > MAX_CHARACTERS:
        raise KdjaxError(f"{location} is over the limit of {MAX_CHARACTERS:,} characters; split it")
    return segment
