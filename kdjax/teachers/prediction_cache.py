"""Keeps an estimator's output for each distinct input, as a call may be slow or cost money."""

import itertools
import math
import time
import uuid
from collections.abc import Callable

import numpy as np
import pydantic

from kdjax import cache, storage
from kdjax.data.dataset import identify

MAX_BYTES = 2**29  # in memory; later outputs are cached only as part of a split's table
BYTES_PER_ENTRY = 200  # of Python's own, beside the output
TIMED_INPUT_COUNT = 3
SAVE_INTERVAL_SECONDS = 30
_HASH_BYTES = 8


class CacheHeader(pydantic.BaseModel):
    """What the cache holds under an estimator's fingerprint."""

    shard_prefix: str = pydantic.Field(default_factory=lambda: uuid.uuid4().hex)
    output_shape: tuple[int, ...] | None = None
    latency_ms: float | None = None


class PredictionCache:
    """Calls `predict` only for inputs that neither this run nor an earlier one has passed to it.

    On disk, each shard is a uint8 matrix whose rows are an input's hash and its float32 output.
    """

    def __init__(
        self, predict: Callable[[np.ndarray], np.ndarray], compute_key: Callable[[], str | None]
    ) -> None:
        """
        Args:
            predict: maps a batch of inputs to float32 outputs.
            compute_key: fingerprints the estimator's current state. With None, nothing is saved.
        """
        self._predict, self._compute_key = predict, compute_key
        self._key = compute_key()
        self._outputs: dict[bytes, bytes] = {}
        self._saved_count = self._shard_count = 0
        self._saved_at = time.monotonic()
        self._may_mutate = True
        self.header = CacheHeader()
        stored_header = cache.read(self._key) if self._key else None
        if stored_header is not None:
            self.header = CacheHeader.model_validate_json(stored_header.tobytes())
            self._load_shards()

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        hashes = [_hash_input(inputs[row : row + 1]) for row in range(len(inputs))]
        new_rows = {key: row for row, key in enumerate(hashes) if key not in self._outputs}
        new_outputs: dict[bytes, bytes] = {}
        if new_rows:
            outputs = self._predict_new(inputs[list(new_rows.values())])
            new_outputs = dict(
                zip(new_rows, map(np.ndarray.tobytes, outputs[:, None]), strict=True)
            )
            has_room = len(self._outputs) * (BYTES_PER_ENTRY + outputs[0].nbytes) < MAX_BYTES
            if has_room:  # NaN may come from a transient failure, so it is not kept
                is_valid = ~np.isnan(outputs).reshape(len(outputs), -1).any(1)
                self._outputs.update(itertools.compress(new_outputs.items(), is_valid))
        if time.monotonic() - self._saved_at > SAVE_INTERVAL_SECONDS:
            self.save()
        content = bytearray().join(new_outputs.get(key) or self._outputs[key] for key in hashes)
        return np.frombuffer(content, np.float32).reshape(-1, *self.header.output_shape or ())

    def save(self) -> None:
        """Writes the outputs that are not on disk yet."""
        self._saved_at = time.monotonic()
        if self._key is None or self._saved_count == len(self._outputs):
            return
        entries = itertools.islice(self._outputs.items(), self._saved_count, None)
        shard = np.frombuffer(b"".join(key + output for key, output in entries), np.uint8)
        shard = shard.reshape(len(self._outputs) - self._saved_count, -1)
        cache.write(self._get_shard_key(), shard.shape, np.uint8, [shard])
        self._saved_count, self._shard_count = len(self._outputs), self._shard_count + 1
        if self._may_mutate:
            # A call may change the estimator, as a counter or a lazily loaded model does. The
            # next run finds these outputs under the state before the call and the one after it.
            new_key = self._compute_key() or self._key
            header = np.frombuffer(self.header.model_dump_json().encode(), np.uint8)
            for key in {self._key, new_key}:
                cache.write(key, header.shape, np.uint8, [header])
            self._may_mutate, self._key = new_key != self._key, new_key

    def _predict_new(self, inputs: np.ndarray) -> np.ndarray:
        """The first call passes its last inputs one at a time, which measures the latency."""
        timed_count = 0
        if self.header.latency_ms is None:
            timed_count = min(TIMED_INPUT_COUNT, len(inputs) - 1)
        batch_size = len(inputs) - timed_count
        parts = [self._predict(inputs[:batch_size])]
        if self.header.output_shape is None:
            self.header.output_shape = parts[0].shape[1:]
        expected_shape = (batch_size, *self.header.output_shape)
        if parts[0].size != math.prod(expected_shape):
            raise ValueError(f"its outputs have shape {parts[0].shape}, not {expected_shape}")
        seconds = []
        for row in range(batch_size, len(inputs)):
            start_time = time.perf_counter()
            parts.append(self._predict(inputs[row : row + 1]))
            seconds.append(time.perf_counter() - start_time)
        if seconds:
            self.header.latency_ms = 1000 * float(np.median(seconds))
        return np.concatenate([part.reshape(-1, *self.header.output_shape) for part in parts])

    def _load_shards(self) -> None:
        while (shard := cache.read(self._get_shard_key())) is not None:
            for entry in map(np.ndarray.tobytes, shard):
                self._outputs[entry[:_HASH_BYTES]] = entry[_HASH_BYTES:]
            self._shard_count += 1
        self._saved_count = len(self._outputs)

    def _get_shard_key(self) -> str:
        return storage.fingerprint(self.header.shard_prefix, self._shard_count)


def _hash_input(example: np.ndarray) -> bytes:
    content = ascii(example.tolist()).encode() if example.dtype == object else example.tobytes()
    return identify(content).to_bytes(_HASH_BYTES, signed=True)
