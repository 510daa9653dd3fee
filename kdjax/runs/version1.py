"""Reads the config and data of a run that 0.1.0 started as 0.1.0 did, so that it can go on."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from kdjax import plugins
from kdjax.config.schema import Config, DataConfig
from kdjax.data import sources
from kdjax.data.dataset import Contents, Split
from kdjax.data.images import files, layout
from kdjax.data.images.pixels import may_be_flattened
from kdjax.data.modalities import infer_modality
from kdjax.models.catalogue import name_in_version_1
from kdjax.runs.version2 import Version2Splitter
from kdjax.tasks import Task

CAVEAT = (
    "An earlier release began this run, and gave its baseline part-empty batches, so the gap may "
    "flatter the teacher. Confirming trains both sides afresh."
)


def upgrade(config: Config) -> Config:
    """The config that means today what this one meant then."""
    teacher, student = (
        section.model_copy(update={"model": section.model and name_in_version_1(section.model)})
        for section in (config.teacher, config.student)
    )
    names_itself = student.weights and (
        student.weights[:3] == "hf:" or Path(student.weights).is_dir()
    )
    if names_itself and not plugins.is_import_path(student.model or ""):
        student = student.model_copy(update={"model": None, "options": {}})
    return config.model_copy(update={"teacher": teacher, "student": student})


def read_source(config: DataConfig, kind: type[Task]) -> Contents:
    changes: dict[str, object] = {"pixel_range": files.SIXTEEN_BITS}
    if config.source.startswith("tfds:"):
        naming = {name: name for name in ("train", "validation", "test")}.get
        return sources.read_source(config.model_copy(update=changes), kind, naming)
    if not sources.is_folder(config.source):
        changes = {"kind": "pixels" if _were_pixels(config) else None}
    elif (root := Path(config.source)) == layout.split_folders(root, _exactly)[0].get("train"):
        changes["classes"] = config.classes or tuple(sorted(layout.list_classes(root)))
    return sources.read_source(config.model_copy(update=changes), kind, _exactly)


class Version1Splitter(Version2Splitter):
    """Holds examples out by position, from each class in proportion, and keeps all copies."""

    def hold_out(self, split: Split, amount: float, purpose: str) -> tuple[Split, Split]:
        order = np.random.default_rng(self.config.seed).permutation(np.flatnonzero(split.labelled))
        order = order[np.argsort(split.labels[order], kind="stable")]
        count = max(1, round(amount * len(order) if amount < 1 else amount))
        held = np.zeros(len(split), bool)
        held[order[(2 * np.arange(count) + 1) * len(order) // (2 * count)]] = True
        return split.subset(~held), dataclasses.replace(split.subset(held), origin="held out")

    def find_copies(self, split: Split, held_out: Sequence[Split]) -> np.ndarray:
        return np.zeros(len(split), bool)


def _exactly(name: str) -> str | None:
    known = ("train", "training", "val", "valid", "validation", "test", "testing")
    return layout.split_named(name) if name.lower() in (*known, "unlabelled", "unlabeled") else None


def _were_pixels(config: DataConfig) -> bool:
    arrays = {name.lower(): array for name, array in sources.read_arrays(config.source).items()}
    if (x := arrays.get("x_train")) is None or config.tokens:
        return False
    shape = infer_modality(x, config).shape
    is_mask = x.dtype.kind in "iu" and x.max() <= 1
    has_the_shape = shape[2:] in ((1,), (3,)) or (len(shape) == 1 and may_be_flattened(x))
    return has_the_shape and not is_mask and x.min() >= 0 and x.max() <= 255
