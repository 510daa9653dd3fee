"""Models and losses as a user would write them."""

import jax
import jax.numpy as jnp
from flax import linen, nnx


class NnxNet(nnx.Module):
    def __init__(self, input_shape, num_classes, rngs, width=8, dropout=0.0):
        self.conv = nnx.Conv(input_shape[-1], width, (3, 3), strides=4, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.8, rngs=rngs)
        self.drop = nnx.Dropout(dropout, rngs=rngs)
        side = -(-input_shape[0] // 4)
        self.head = nnx.Linear(width * side * side, num_classes, rngs=rngs)

    def __call__(self, x):
        maps = nnx.gelu(self.norm(self.conv(x)))
        return self.head(self.drop(maps.reshape(x.shape[0], -1))), {"maps": maps}


class LinenNet(linen.Module):
    num_classes: int
    dropout: float = 0.0

    @linen.compact
    def __call__(self, x, train):
        x = linen.Conv(8, (3, 3), strides=2, use_bias=False)(x)
        x = linen.BatchNorm(not train, momentum=0.8)(x)
        maps = linen.avg_pool(linen.relu(x), (2, 2), (2, 2))
        x = linen.Dropout(self.dropout, deterministic=not train)(maps.reshape(x.shape[0], -1))
        return linen.Dense(self.num_classes)(x), {"maps": maps}


class NormedMLP(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.first = nnx.Linear(784, 16, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.8, rngs=rngs)
        self.drop = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(16, num_classes, rngs=rngs)

    def __call__(self, x):
        hidden = jnp.tanh(self.norm(self.first(x.reshape(x.shape[0], -1))))
        return self.head(self.drop(hidden)), {"hidden": hidden}


class TokenNet(nnx.Module):
    def __init__(self, num_classes, rngs, width=16):
        self.embed = nnx.Embed(50, width, rngs=rngs)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.head = nnx.Linear(width, num_classes, rngs=rngs)

    def __call__(self, tokens):
        states = self.norm(self.embed(tokens))
        return self.head(states.mean(1)), {"states": states}


class Sorting(nnx.Module):
    def __call__(self, x):
        return jnp.sort(x.reshape(x.shape[0], -1))[:, :10]


def logit_mse(student_logits, teacher_logits, *, where, scale=1.0):
    return scale * jnp.square(student_logits - teacher_logits).mean(-1).mean(where=where)


def unmasked(student_logits, teacher_logits):
    return jnp.square(student_logits - teacher_logits).mean()


def unreduced(student_logits, teacher_logits, *, where):
    return jax.nn.softmax(student_logits)


class Ending(nnx.Module):
    """The MLP 784-96-48-K, under the built-in one's names, with one of several endings."""

    def __init__(self, num_classes, rngs, ending="logits"):
        self.fc1, self.fc2 = nnx.Linear(784, 96, rngs=rngs), nnx.Linear(96, 48, rngs=rngs)
        outputs = 1 if ending in ("one logit", "sigmoid") else num_classes
        self.fc3, self.ending = nnx.Linear(48, outputs, rngs=rngs), ending

    def __call__(self, x):
        z = self.fc3(nnx.relu(self.fc2(nnx.relu(self.fc1(x.reshape(x.shape[0], -1))))))
        endings = {"softmax": nnx.softmax, "sigmoid": nnx.sigmoid, "dict": lambda z: {"out": z}}
        return endings.get(self.ending, lambda z: z)(z)


class ForgottenRngs(nnx.Module):
    def __init__(self, num_classes, rngs):
        self.drop, self.head = nnx.Dropout(0.1), nnx.Linear(784, num_classes, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(x.reshape(x.shape[0], -1)))


class Lookup(nnx.Module):
    """JAX clamps an index that is too large, so this gives no NaN to show it."""

    def __init__(self, num_classes, rngs):
        self.table = nnx.Param(jax.random.normal(rngs.params(), (50, num_classes)))

    def __call__(self, tokens):
        return self.table[...][tokens].mean(1)


INDEXING = {
    "one row": lambda x: x[:, 0],
    "the last": lambda x: x[:, -1, ..., :2],
    "every other": lambda x: x[:, 1::2, ::3],
    "backwards": lambda x: x[:, ::-1, 5:1:-2],
    "a list": lambda x: x[:, :, [4, 0, -1]],
    "two lists": lambda x: x[:, [1, 2, 5], [3, 0, 0]],
    "split and stacked": lambda x: jnp.stack(jnp.split(x, 2, axis=2)[::-1], axis=1)[:, None],
}


class Indexing(nnx.Module):
    def __init__(self, how):
        self.how = how

    def __call__(self, x):
        picked = INDEXING[self.how](x).reshape(x.shape[0], -1)
        return picked @ jnp.sin(jnp.arange(picked.shape[1] * 10.0)).reshape(-1, 10)
