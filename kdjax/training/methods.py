"""Distillation methods by name. A feature loss has a line here, and a soft loss in its task."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax

from kdjax import plugins
from kdjax.errors import KdjaxError, suggest
from kdjax.losses.attention import attention_loss
from kdjax.losses.dist import dist_loss
from kdjax.losses.features import mse_feature_loss
from kdjax.losses.nst import nst_loss
from kdjax.losses.pkt import pkt_loss
from kdjax.losses.review import review_loss
from kdjax.losses.rkd import rkd_loss
from kdjax.losses.similarity import similarity_loss
from kdjax.losses.tokens import cosine_feature_loss, minilm_loss
from kdjax.models.adapters import Adapter, Pooling, Projection, Regressor, Review
from kdjax.tasks import Task


class Method(NamedTuple):
    loss: Callable[..., jax.Array]
    adapter: type[Adapter] = Adapter
    """For a feature loss: what is put in front of it."""
    averaged: bool = False
    """Whether a feature loss's pairs are averaged; most published weights assume a sum."""
    couples_rows: bool = False
    takes_tokens: bool = False
    """Whether it can compare features token by token."""
    stem: str = "layer"
    """What the features that it pairs by default are called, before their numbers."""


FEATURE = {
    "mse": Method(mse_feature_loss, Projection, averaged=True, takes_tokens=True),
    "hidden": Method(
        functools.partial(mse_feature_loss, normalize=False),
        Projection,
        averaged=True,
        takes_tokens=True,
    ),
    "cosine": Method(cosine_feature_loss, Projection, averaged=True, takes_tokens=True),
    "minilm": Method(minilm_loss, averaged=True, takes_tokens=True, stem="attention"),
    "fitnet": Method(functools.partial(mse_feature_loss, normalize=False), Regressor),
    "attention": Method(attention_loss, Pooling),
    "nst": Method(nst_loss, Pooling),
    "review": Method(review_loss, Review),
    "rkd": Method(rkd_loss, couples_rows=True),
    "similarity": Method(similarity_loss, couples_rows=True),
    "pkt": Method(pkt_loss, couples_rows=True),
}


def soft(name: str, task: Task) -> Method:
    table = {
        key: Method(loss, couples_rows=loss is dist_loss) for key, loss in task.soft_losses.items()
    }
    return _find(name, table)


def feature(name: str) -> Method:
    return _find(name, FEATURE)


def _find(name: str, table: dict[str, Method]) -> Method:
    """A method of the table, or the user's own function."""
    if name in table:
        return table[name]
    if not plugins.is_import_path(name):
        raise KdjaxError(f"there is no loss {name}; {suggest(name, table)}")
    loss = plugins.resolve(name)
    if not plugins.accepts(loss, "where"):
        raise KdjaxError(
            f"{name} needs a `where` argument, a mask of the rows that are not padding; add it"
        )
    return Method(loss, takes_tokens=True)
