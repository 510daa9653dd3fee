"""Cuts a run into chunks: the batches of one compiled call."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kdjax import backends
from kdjax.backends.mesh import own_share
from kdjax.data.batching import PADDING, epoch_batches, steps_per_epoch
from kdjax.data.loader import Loader, Request
from kdjax.data.modality import Examples
from kdjax.data.views import view_number
from kdjax.teachers.targets import Pause, TargetSource
from kdjax.training.batch import Batch
from kdjax.training.step import Recipe
from kdjax.training.vocabulary import Vocabulary


class Chunk(NamedTuple):
    steps: np.ndarray
    """The step of each batch, counted from 0."""
    examples: np.ndarray
    """Each batch's real ones, by `Task.sizes`. Batches of only padding fill the last chunk."""
    labelled: np.ndarray
    batches: Batch

    @property
    def end(self) -> int:
        """The steps that are done once this chunk is."""
        return int(self.steps[0] + np.count_nonzero(self.examples))


class Feed:
    """Any chunk can be made from its number alone, which is what makes resuming exact."""

    def __init__(
        self,
        loader: Loader,
        examples: int,
        batch_size: int,
        seed: int,
        targets: TargetSource | None,
        recipe: Recipe,
        steps: int,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        """An epoch holds `examples` of the loader's split, and the run ends after `steps`."""
        self.loader, self.batch_size, self._targets = loader, batch_size, targets
        self.steps, self.steps_per_epoch = steps, steps_per_epoch(examples, batch_size)
        self._recipe, self._vocabulary = recipe, vocabulary
        most = max(1, self._most_examples(recipe) // batch_size)
        self._chunks_per_epoch = -(-self.steps_per_epoch // most)
        self.chunk_steps = -(-self.steps_per_epoch // self._chunks_per_epoch)
        labelled = loader.split.labelled
        self._batches = functools.lru_cache(maxsize=2)(
            lambda epoch: epoch_batches(seed, epoch, labelled, examples, batch_size)
        )

    def _most_examples(self, recipe: Recipe) -> int:
        """Enough to hide the cost of a call, yet few enough to take little memory and time."""
        if not recipe.loops_well:
            return 1
        values = 2**21 if self.loader.streams else 2**23
        flops = backends.current().chunk_flops * self.loader.devices.count
        limits = [
            values // math.prod(self.loader.modality.shape),
            flops // (recipe.model.cost.flops + 1),
        ]
        return int(min(*limits, self._targets.most_examples if self._targets else math.inf))

    def chunks(self, first_step: int, epochs: int, pause: Pause) -> Iterator[Chunk]:
        """From the chunk that holds `first_step` to the end of epoch `epochs`."""
        if first_step >= (end := self.end_of(epochs)):
            return
        numbers = range(self._chunk_of(first_step), self._chunk_of(end - 1) + 1)
        split, devices = self.loader.split, self.loader.devices
        loaded = self.loader.load(lambda number: self._plan(number)[0], numbers)
        for number, inputs in zip(numbers, loaded, strict=True):
            request, steps, mask = self._plan(number)
            labels = split.labels[request.indices]
            rows = Batch(
                None,
                split.labels[own_share(request.indices)],
                own_share(mask),
                mixed_with=self._mix(request),
            )
            batches = devices.shard(rows, axis=1)._replace(inputs=self._own(inputs))
            if targets := self._targets:
                teacher = targets(request, inputs, pause)
                batches = batches._replace(teacher=teacher, teacher_head=targets.head)
            sizes = mask * split.task.sizes(labels)
            yield Chunk(
                steps, sizes.sum(1), (sizes * split.task.is_labelled(labels)).sum(1), batches
            )

    def _own(self, inputs: Examples) -> Examples:
        """As the model in training takes them."""
        model, devices = self._recipe.model, self.loader.devices
        if not model.is_packed:
            return inputs
        packed = model.preprocessing.encode(inputs, devices.count, self._recipe.accumulate)
        return devices.distribute(
            self._vocabulary.look_up(packed) if self._vocabulary else packed, axis=1
        )

    def end_of(self, epoch: int) -> int:
        """The steps that are done once this many epochs are; a budget may cut the last short."""
        return min(epoch * self.steps_per_epoch, self.steps)

    def _chunk_of(self, step: int) -> int:
        epoch, step = divmod(step, self.steps_per_epoch)
        return epoch * self._chunks_per_epoch + step // self.chunk_steps

    def _plan(self, number: int) -> tuple[Request, np.ndarray, np.ndarray]:
        epoch, part = divmod(number, self._chunks_per_epoch)
        steps = part * self.chunk_steps + np.arange(self.chunk_steps)
        indices = self._batches(epoch).take(steps, axis=0, mode="clip")
        real = (indices != PADDING) & (steps < self.end_of(epoch + 1) - self.end_of(epoch))[:, None]
        # Padding repeats the batch's own rows, which a layer that ignores the mask can live with.
        repeats = np.arange(self.batch_size) % (indices != PADDING).sum(1, keepdims=True)
        request = Request(
            view_number(self.loader.augment, epoch), np.take_along_axis(indices, repeats, 1)
        )
        return request, epoch * self.steps_per_epoch + steps, real

    def _mix(self, request: Request) -> tuple[np.ndarray, np.ndarray] | None:
        if not self.loader.augment.mixes:
            return None
        view = self.loader.view(request.view).of(own_share(request.indices))
        return self.loader.split.labels[view.rows[..., 1]], view.shares(self.loader.modality.shape)
