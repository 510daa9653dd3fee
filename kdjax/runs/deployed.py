"""Predicts with a saved model, for image files and tables."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from kdjax.backends.compilation import keep_compilations_if_possible
from kdjax.backends.threads import MODELS_AT_ONCE, THREADS, map_ahead
from kdjax.config.schema import DataConfig
from kdjax.data.images import files
from kdjax.data.readers.opening import open_records
from kdjax.data.tables.sheets import read_sheet
from kdjax.errors import KdjaxError, local_path
from kdjax.formats.model_folder import load
from kdjax.models.predictor import Predictor

SMALL_FILE = 2**14  # bytes
ROWS_AT_ONCE = 2048


def predict(
    model_folder: str, locations: Sequence[str], trust: str | None, encoding: str = "utf-8"
) -> Iterator[dict[str, Any]]:
    keep_compilations_if_possible()
    predictor = load(model_folder, trust=trust)
    if predictor.model.family.predicts_tokens:
        raise KdjaxError("to generate with a language model, export it with --format huggingface")
    if not predictor.model.preprocessing.inputs.is_tabular:
        return _predict_images(predictor, locations)
    return (row for one in locations for row in _predict_rows(predictor, local_path(one), encoding))


def _predict_rows(predictor: Predictor, path: Path, encoding: str) -> Iterator[dict[str, Any]]:
    (shard,) = open_records(DataConfig(source=str(path), encoding=encoding)).shards
    examples = predictor.model.preprocessing.inputs.read(sheet := read_sheet(shard))
    batches = (examples[n : n + ROWS_AT_ONCE] for n in range(0, len(examples), ROWS_AT_ONCE))
    for line, answer in zip(sheet.lines, _answers(predictor, batches), strict=True):
        yield {"file": str(path), "line": line} | answer


def _predict_images(predictor: Predictor, locations: Sequence[str]) -> Iterator[dict[str, Any]]:
    pixels = files.as_pixels(predictor.model.preprocessing.inputs)
    paths = [path for location in locations for path in _image_files(Path(location).expanduser())]
    size = min(predictor.model.cost.batch_size(1), len(paths))

    def read(start: int) -> np.ndarray:
        batch = np.stack([files.read_image(path, pixels) for path in paths[start : start + size]])
        return batch.take(range(size), axis=0, mode="clip")

    # Small files are mostly Python's work, so threads that read them would wait for each other.
    readers = THREADS if paths[0].stat().st_size > SMALL_FILE else 1
    inputs = map_ahead(read, range(0, len(paths), size), readers)
    for path, answer in zip(paths, _answers(predictor, inputs), strict=False):
        yield {"file": str(path)} | answer


def _answers(predictor: Predictor, batches: Iterable[np.ndarray]) -> Iterator[dict[str, Any]]:
    for outputs in map_ahead(lambda x: np.asarray(predictor.logits(x)), batches, MODELS_AT_ONCE):
        yield from predictor.model.task.decode(outputs)


def _image_files(location: Path) -> list[Path]:
    if not location.exists():
        raise KdjaxError(f"{location} does not exist; name an image or a folder of images")
    if not (paths := files.find_images(location) if location.is_dir() else [location]):
        raise KdjaxError(f"{location} holds no images; name a folder that does")
    return paths
