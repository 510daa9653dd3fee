"""Trains only the embedding rows that a split uses, as the others are most of a small model."""

import numpy as np

from kdjax.backends.mesh import fetch
from kdjax.data.loader import Loader
from kdjax.data.modality import Examples
from kdjax.models.model import Model
from kdjax.models.pure_module import Variables


class Vocabulary:
    """The other rows stay as they started, without weight decay. With no text, it does nothing."""

    def __init__(self, model: Model, loader: Loader) -> None:
        self._name, split = model.family.token_table, loader.split
        if self._name is None:
            return
        tokenizer = model.preprocessing.tokenizer
        self._ids = tokenizer.ids_in(split.read(np.arange(len(split))), loader.augment.edits)
        # Only an edit can make a token that was not foreseen, and it may as well be unknown.
        self._slots = np.full(tokenizer.size, self._ids.searchsorted(tokenizer.unknown), np.int32)
        self._slots[self._ids] = np.arange(len(self._ids))

    def narrow(self, variables: Variables) -> Variables:
        return (
            self._with(variables, variables.params[self._name][self._ids])
            if self._name
            else variables
        )

    def widen(self, variables: Variables, start: Variables) -> Variables:
        if self._name is None:
            return variables
        table = np.array(start.params[self._name])
        table[self._ids] = fetch(variables.params[self._name])
        return self._with(variables, table)

    def look_up(self, batches: Examples) -> Examples:
        return batches._replace(slots=self._slots[batches.ids]) if self._name else batches

    def _with(self, variables: Variables, table: np.ndarray) -> Variables:
        return variables._replace(params=variables.params | {str(self._name): table})
