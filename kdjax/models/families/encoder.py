"""BERT (Devlin et al., 2019), and DistilBERT, RoBERTa, XLM-R and MiniLM, which differ little."""

import functools
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pydantic import Field

from kdjax.backends.backend import Activation
from kdjax.config.fields import Count, Fraction, Natural, Positive
from kdjax.data.text.packing import NO_TEXT, Packed
from kdjax.models.layers import Init, LayerNorm, Linear, Outputs
from kdjax.models.layers.dropout import Noise
from kdjax.models.layers.functions import exact_gelu
from kdjax.models.layers.transformer import Embedding, FeedForward, SelfAttention, kdjax_attention

ACTIVATIONS: dict[str, Activation] = {
    "gelu": exact_gelu,
    "gelu_new": jax.nn.gelu,
    "relu": jax.nn.relu,
}


class PostNormBlock(nnx.Module):
    def __init__(self, attn: SelfAttention, mlp: FeedForward, norm: functools.partial) -> None:
        self.attn, self.norm1, self.mlp, self.norm2 = attn, norm(), mlp, norm()

    def finish(
        self, x: jax.Array, mixed: jax.Array, noise: Noise, rates: tuple[float, float]
    ) -> tuple[jax.Array, jax.Array]:
        """All that follows the heads, where tokens no longer meet: the outputs and the units."""
        x = self.norm1(x + noise.at(1).drop(self.attn.proj(mixed), rates[0]))
        units = self.mlp.units(x)
        return self.norm2(x + noise.at(2).drop(self.mlp.fc2(units), rates[1])), units


class Encoder(nnx.Module):
    """It classifies each text of a packed batch.

    Its features for a text are `pooled`, which the head reads, and `mean`, over the last layer.
    Those for a token are `embeddings` and, by layer, `layer1`, `attention1` (queries, keys and
    values, by head), `heads1` (what those give) and `units1` (of the feed-forward part).
    """

    def __init__(
        self,
        num_classes: int,
        init: Init,
        layout: Literal["bert", "distilbert", "roberta", "xlm-roberta"] = "bert",
        vocabulary: Count = 30522,
        positions: Count = 512,
        first_position: Natural = 0,
        types: Natural = 2,
        width: Count = 128,
        depth: Annotated[Count, Field(le=1000)] = 2,
        heads: Count = 2,
        head_size: Count | None = None,
        hidden: Count = 512,
        activation: Literal["gelu", "gelu_new", "relu"] = "gelu",
        epsilon: Positive = 1e-12,
        dropout: Fraction = 0.1,
        attention_dropout: Fraction = 0.1,
        head_dropout: Fraction = 0.1,
    ) -> None:
        self.words = Embedding(vocabulary, width, init)
        self.positions = Embedding(positions, width, init)
        self.types = Embedding(types, width, init) if types else None
        self.norm = (norm := functools.partial(LayerNorm, width, init, epsilon))()
        self.blocks: nnx.List = nnx.List(
            [
                PostNormBlock(
                    SelfAttention(width, heads, init, head_size),
                    FeedForward(width, hidden, init, ACTIVATIONS[activation]),
                    norm,
                )
                for _ in range(depth)
            ]
        )
        self.pooler, self.head = Linear(width, width, init), Linear(width, num_classes, init)
        self.layout, self.first_position, self.has_pairs = layout, first_position, types > 1
        self.dropout = dropout
        self.attention_dropout = attention_dropout
        self.head_dropout = head_dropout

    def __call__(self, texts: Packed, rngs: nnx.Rngs, deterministic: bool) -> Outputs:
        noise = Noise()
        if not deterministic:
            seeds = jnp.broadcast_to(jax.random.bits(rngs.dropout()), texts.ids.shape)
            noise = Noise(seeds).at(texts.owners).at(texts.positions)
        x = self.words(texts.ids if texts.slots is None else texts.slots)
        x += self.positions(texts.positions + self.first_position)
        if self.types:
            x += self.types(texts.types * self.has_pairs)
        x = noise.drop(self.norm(x), self.dropout)

        features = {"embeddings": x}
        rates = self.dropout * (self.layout != "distilbert"), self.dropout
        for number, block in enumerate(self.blocks, start=1):
            before, qkv, own = x, block.attn.by_head(x), noise.at(number)
            dropout = self._weights_dropout(own.at(3), block.attn.heads, texts.positions)
            mixed = kdjax_attention(qkv, texts.owners, dropout)
            x, units = block.finish(x, mixed, own, rates)
            found = {"layer": x, "attention": qkv, "heads": mixed, "units": units}
            features |= {f"{name}{number}": feature for name, feature in found.items()}

        # So that the last block's other tokens are computed only if a loss reads them.
        before, mixed, rows = jax.tree.map(
            functools.partial(_first, texts), (before, mixed, own.rows)
        )
        pooled = self._pool(block.finish(before, mixed, Noise(rows), rates)[0], Noise(rows))
        logits = self.head(Noise(rows).at(5).drop(pooled, self.head_dropout))
        return Outputs(logits, features | {"pooled": pooled} | _mean(texts, x))

    def _weights_dropout(self, noise: Noise, heads: int, positions: jax.Array) -> Any:
        if noise.rows is None or not self.attention_dropout:
            return None
        seeds = Noise(noise.rows[:, None]).at(np.arange(heads)[None, :, None]).rows
        return seeds, positions, self.attention_dropout

    def _pool(self, x: jax.Array, noise: Noise) -> jax.Array:
        if "roberta" in self.layout:
            x = noise.at(4).drop(x, self.head_dropout)
        return (jax.nn.relu if self.layout == "distilbert" else jnp.tanh)(self.pooler(x))


def _first(texts: Packed, x: jax.Array) -> jax.Array:
    """At each text's first token."""
    return x[:, 0] if texts.starts is None else x.reshape(-1, *x.shape[2:])[texts.starts]


def _mean(texts: Packed, x: jax.Array) -> dict[str, jax.Array]:
    if texts.starts is None:
        return {}
    owners, count = texts.owners.ravel(), len(texts.starts)
    segments = jnp.where(owners == NO_TEXT, count, owners)
    sums, sizes = (
        jax.ops.segment_sum(part.reshape(len(owners), -1), segments, count)
        for part in (x.astype(jnp.float32), jnp.ones(len(owners)))
    )
    return {"mean": sums / jnp.maximum(sizes, 1)}
