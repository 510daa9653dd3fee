"""A resolved tokenizer, for encoders and decoders alike. It needs only `tokenizers`."""

import dataclasses
import functools
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from kdjax import storage
from kdjax.data.text.settings import ExportSettings, TokenizerSettings
from kdjax.data.text.texts import MASK, WORD
from kdjax.errors import KdjaxError, first_line, needs_extra

if TYPE_CHECKING:
    import tokenizers

log = logging.getLogger(__name__)

ENCODE_BATCH_SIZE = 4096  # texts; the backend's Encoding objects are large
MAX_CHARACTERS_PER_TOKEN = 200  # a text is sliced to this many for each token that can be kept


@dataclasses.dataclass(eq=False)
class Tokenizer:
    """Two are equal if they save the same files, since built models are cached by equality."""

    backend: "tokenizers.Tokenizer"
    """It is configured here, so two Tokenizers share one only if all their settings agree."""
    settings: TokenizerSettings
    limit: int
    """The most tokens that the model reads."""
    origin: str
    """The location of its files, for error messages."""
    is_causal: bool
    """A causal model's documents are split or truncated after tokenisation."""
    export_settings: ExportSettings = dataclasses.field(default_factory=ExportSettings)

    def __post_init__(self) -> None:
        self.backend.no_padding()
        self.backend.encode_special_tokens = self.settings.split_special_tokens
        if self.is_causal:
            self.backend.no_truncation()
        else:
            self.backend.enable_truncation(self.limit, direction=self.settings.truncation_side)
        self._cache: dict[tuple[str, ...], np.ndarray] = {}

    def cut_to(self, limit: int | None) -> Self:
        if limit is None or limit >= self.limit:
            return self
        backend = parse_backend(self.backend.to_str(), self.origin)
        return dataclasses.replace(self, backend=backend, limit=limit)

    def save(self, directory: Path, **overrides: Any) -> None:
        """Writes tokenizer.json and tokenizer_config.json, which transformers loads too."""
        settings = self.settings.model_dump(exclude_none=True)
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": self.limit}
        storage.write_json(directory / "tokenizer_config.json", settings | overrides)
        self.backend.save(str(directory / "tokenizer.json"), pretty=False)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of what determines the ids.

        Stored runs hold it, so a setting is included only where it differs from its default.
        """
        state = json.loads(self.backend.to_str())
        steps = [state["normalizer"], state["pre_tokenizer"]]
        merges = state["model"].get("merges")
        parts: list[Any]
        if self.is_causal:
            framing = [self.prefix_ids, self.settings.eos_token, self.settings.chat_template]
            parts = [[*steps, merges], self.tokens, framing]
        else:
            pair = self.backend.encode("a", "b")
            vocabulary = sorted(self.backend.get_vocab().items())
            parts = [steps, vocabulary, [merges, pair.ids, pair.type_ids], self.limit]
        flags = {
            "left_truncation": self.settings.truncation_side == "left" and not self.is_causal,
            "split_special_tokens": self.settings.split_special_tokens,
            "omits_token_types": self.omits_token_types,
        }
        parts += [name for name, is_set in flags.items() if is_set]
        return storage.fingerprint(json.dumps(parts))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self._state_digest == other._state_digest

    def __hash__(self) -> int:
        return hash(self._state_digest)

    @functools.cached_property
    def _state_digest(self) -> str:
        overridden = {"tokenizer_class", "model_max_length"}  # by `save`
        settings = self.settings.model_dump(exclude=overridden, exclude_none=True)
        state = [settings, self.limit, self.is_causal, self.export_settings.model_dump()]
        return storage.fingerprint(self.backend.to_str(), json.dumps(state, sort_keys=True))

    @functools.cached_property
    def size(self) -> int:
        """The largest id plus one."""
        return max(self.backend.get_vocab().values(), default=-1) + 1

    @functools.cached_property
    def tokens(self) -> tuple[str, ...]:
        """The token of each id, or an empty string if the id is unused."""
        token_by_id = {index: token for token, index in self.backend.get_vocab().items()}
        return tuple(token_by_id.get(index, "") for index in range(self.size))

    @property
    def ids(self) -> dict[str, int]:
        """The ids of its special tokens, by their keys in a transformers config."""
        names = {"bos_token", "eos_token", "pad_token", "unk_token"}
        tokens = self.settings.model_dump(include=names, exclude_none=True)
        ids = {f"{name}_id": self.backend.token_to_id(token) for name, token in tokens.items()}
        return {key: token_id for key, token_id in ids.items() if token_id is not None}

    @property
    def unknown(self) -> int:
        return self.ids.get("unk_token_id", 0)

    @functools.cached_property
    def omits_token_types(self) -> bool:
        """Whether the backend gives a pair token types that transformers withholds from a model."""
        input_names = self.settings.model_input_names
        if self.is_causal or input_names is None or "token_type_ids" in input_names:
            return False
        return any(self.backend.encode("a", "b").type_ids)

    @functools.cached_property
    def prefix_ids(self) -> list[int]:
        """The special tokens that the backend puts before a text: BOS, or none."""
        encoding = self.backend.encode("a")
        return encoding.ids[: [*encoding.special_tokens_mask, 0].index(0)]

    def encode(self, texts: Sequence[str]) -> list["tokenizers.Encoding"]:
        """Adds no special tokens."""
        return self.backend.encode_batch(texts, add_special_tokens=False)

    def framed(self, ids: list[int]) -> list[int]:
        """Prepends `prefix_ids`, unless `ids` starts with them."""
        return ids if ids[: len(self.prefix_ids)] == self.prefix_ids else self.prefix_ids + ids

    def __call__(self, examples: np.ndarray) -> list[np.ndarray]:
        """For each of (examples, texts), its ids and their types, of shape (2, tokens)."""
        rows = list(map(tuple, examples))
        new_rows = [row for row in dict.fromkeys(rows) if row not in self._cache]
        encoded = dict(zip(new_rows, self._encode_rows(new_rows), strict=True))
        return [encoded[row] if row in encoded else self._cache[row] for row in rows]

    def remember(self, examples: np.ndarray) -> list[np.ndarray]:
        """As a call, and caches the results."""
        tokens = self(examples)
        self._cache.update(zip(map(tuple, examples), tokens, strict=True))
        return tokens

    def ids_in(self, examples: np.ndarray, edited: bool) -> np.ndarray:
        """All that occur in these examples or, if their words are moved and masked, could."""
        seen, texts = np.zeros(self.size, bool), self.remember(examples)
        if cut := sum(text.shape[1] == self.limit for text in texts):
            log.info(
                f"Up to {cut:,} of {len(texts):,} training texts are cut to {self.limit} tokens."
            )
        if edited:
            words = {word for text in examples.flat for word in WORD.findall(text)} | {MASK}
            texts += self._encode_rows([(f"{word} {word}",) for word in words])
        for start in range(0, len(texts), ENCODE_BATCH_SIZE):
            seen[np.concatenate(texts[start : start + ENCODE_BATCH_SIZE], 1)[0]] = True
        seen[self.unknown] = True
        return np.flatnonzero(seen)

    def _encode_rows(self, rows: list[tuple[str, ...]]) -> Iterator[np.ndarray]:
        mask_token = self.settings.mask_token or ""
        max_length = MAX_CHARACTERS_PER_TOKEN * self.limit
        is_left = self.settings.truncation_side == "left"
        kept = slice(-max_length, None) if is_left else slice(max_length)

        def prepare_input(row: tuple[str, ...]) -> str | tuple[str, ...]:
            texts = tuple(text[kept].replace(MASK, mask_token) for text in row)
            return texts if len(texts) > 1 else texts[0]

        for start in range(0, len(rows), ENCODE_BATCH_SIZE):
            inputs = [prepare_input(row) for row in rows[start : start + ENCODE_BATCH_SIZE]]
            for encoding in self.backend.encode_batch_fast(inputs):
                tokens = np.array([encoding.ids, encoding.type_ids], np.int32)
                if self.omits_token_types:
                    tokens[1] = 0
                yield tokens


def parse_backend(content: str | bytes, origin: str) -> "tokenizers.Tokenizer":
    """Parses the contents of a tokenizer.json."""
    with needs_extra("text", "reading text"):
        import tokenizers

    try:
        return tokenizers.Tokenizer.from_buffer(
            content.encode() if isinstance(content, str) else content
        )
    except Exception as error:  # the library raises nothing narrower
        raise KdjaxError(
            f"tokenizer.json of {origin} is damaged ({first_line(error)}); restore a copy"
        ) from error
