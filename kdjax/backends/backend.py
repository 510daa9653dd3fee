"""The choices that depend on the hardware, as they are made for an accelerator."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Inference = Callable[[Any, Any], Any]
Activation = Callable[[jax.Array], jax.Array]
identity: Activation = jax.nn.identity


class Normalized(NamedTuple):
    outputs: jax.Array
    mean: jax.Array
    variance: jax.Array
    rows: jax.Array
    """How many examples those two are over."""


class RowTerms(NamedTuple):
    hard: jax.Array
    soft: jax.Array
    gradient: jax.Array
    """Of the weighted sum of both over all rows, by the student's logits."""


def standardize(
    x: jax.Array, mean: jax.Array, variance: jax.Array, weight: jax.Array, bias: jax.Array
) -> jax.Array:
    """With one of each for each channel."""
    scale, others = weight * jax.lax.rsqrt(variance), range(x.ndim - 1)
    return x * jnp.expand_dims(scale, others) + jnp.expand_dims(bias - mean * scale, others)


@dataclasses.dataclass(frozen=True)
class Backend:
    """A policy for one platform. This one leaves everything to XLA, and so runs anywhere."""

    platform: str

    chunk_flops = 1e12
    """The forward work of one call on each device: enough to hide the cost of the call."""
    inference_values = 2**26
    """In the widest activation of a batch that is only run forward."""
    inference_tokens = 2**14
    """In a block of texts that is only run forward."""
    block_logits = 2**28
    """How many logits a device makes from hidden states at a time."""
    shares_host_memory = False
    """Whether a copy of the data on the device would be a second copy in the same memory."""
    takes_threads = False
    """Whether calls from several threads run side by side. If not, small models are stacked."""
    loops_any_step = True
    """Whether a loop also suits convolutions, and texts, which it pads to its fullest batch."""

    def compiler_options(self, *, loop: bool = False, large: bool = False) -> dict[str, Any]:
        """XLA settings that beat its defaults, for a step that may be a loop, or large."""
        return {}

    def accelerate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """`function(*arguments)`, with this platform's own kernels in place of XLA's operations."""
        return function(*arguments)

    def update_if(self, condition: jax.Array, update: Callable[[Any], Any], state: Any) -> Any:
        """`update(state)` or else `state`, with no branch for the device to wait at."""
        return jax.tree.map(functools.partial(jnp.where, condition), update(state), state)

    def normalize(
        self,
        x: jax.Array,
        affine: tuple[jax.Array, jax.Array],
        epsilon: float,
        real: jax.Array,
        axis_name: Hashable | None = None,
        activation: Activation = identity,
        shortcut: jax.Array | None = None,
    ) -> Normalized:
        """Batch norm in training.

        Args:
            x: float32, of shape (batch, ..., channels).
            affine: the weight and the bias of each channel.
            epsilon: added to the variance.
            real: for each example, whether it counts in the statistics.
            axis_name: the named axis that the batch is split over.
            activation: what follows.
            shortcut: what is added before that, if anything.

        Returns:
            The outputs, and the statistics, which carry no gradient.
        """
        others = tuple(range(x.ndim - 1))
        where = jnp.expand_dims(real, range(1, x.ndim))

        def total(values: jax.Array) -> jax.Array:
            return values if axis_name is None else jax.lax.psum(values, axis_name)

        rows = jnp.maximum(total(real.sum(dtype=jnp.float32)), 1)
        count = rows * math.prod(x.shape[1:-1])
        # Centred first: the mean square less the squared mean loses all digits when both are large.
        mean = total(jnp.where(where, x, 0).sum(others)) / count
        centred = x - jnp.expand_dims(jax.lax.stop_gradient(mean), others)
        variance = total(jnp.square(jnp.where(where, centred, 0)).sum(others)) / count
        outputs = standardize(x, mean, variance + epsilon, *affine)
        outputs = activation(outputs if shortcut is None else outputs + shortcut)
        return Normalized(outputs, *jax.lax.stop_gradient((mean, variance)), rows)

    def attend_causally(
        self, queries: jax.Array, keys: jax.Array, values: jax.Array, owners: jax.Array
    ) -> jax.Array:
        """Each token attends to itself and to those before it that have its owner.

        Args:
            queries: of shape (rows, tokens, heads, size), as the result is.
            keys: likewise, perhaps with fewer heads, which groups of queries share.
            values: as the keys.
            owners: (rows, tokens).
        """
        _, tokens, _, size = queries.shape
        capability = float(getattr(jax.local_devices()[0], "compute_capability", 0))
        suits = queries.dtype != jnp.float32 and not (size % 8 or tokens % 2) and size <= 128
        return jax.nn.dot_product_attention(
            queries,
            keys,
            values,
            mask=(owners[:, :, None] == owners[:, None, :])[:, None],
            is_causal=True,
            implementation="cudnn"
            if self.platform == "gpu" and capability >= 8 and suits
            else None,
        )

    def row_terms(self, logits: jax.Array) -> Callable[..., RowTerms] | None:
        """A kernel for each row's cross-entropy and T²·KL, if there is one for such logits.

        It takes both sides' logits, the labels, which rows count, each row's weights for the two
        terms, and the temperature. Nothing that it gives can be differentiated.
        """
        return None

    def memory(self) -> int | None:
        """The bytes that a run can have on each device, if they are known and its own."""
        return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")

    def freeze(
        self, function: Inference, convolves: bool, **options: Any
    ) -> Callable[[Any], Callable[[Any], Any]]:
        """Compiles inference for weights that will not change.

        Args:
            function: of weights and inputs, in XLA's own operations.
            convolves: whether it has any convolution.
            options: for `jax.jit`.

        Returns:
            A function from weights to a function of inputs alone.
        """
        compiled = jax.jit(function, compiler_options=self.compiler_options(), **options)
        # Arrays that are placed already, perhaps on several hosts, stay where they are.
        return lambda variables: functools.partial(compiled, jax.tree.map(jnp.asarray, variables))

    def torch_device(self, torch: Any) -> Any:
        """Where a PyTorch teacher runs: on this process's own GPU, if it has one."""
        if not torch.cuda.is_available():
            return torch.device("cpu")
        own = jax.local_devices()[0]
        return torch.device("cuda", own.local_hardware_id if own.platform == "gpu" else 0)


PORTABLE = Backend("any")
"""For a trace that is made to be read or exported."""
