"""Winograd's four transforms along one axis. Points come in the order 0, A, −A, B, −B, ∞."""

from typing import Any

from kdjax.backends.cpu.kernels.vectors import inlined
from kdjax.backends.cpu.plan import FAR, NEAR

A, B = NEAR, FAR


@inlined
def to_points(d: Any) -> Any:
    """Bᵀ, of six inputs."""
    even_a, odd_a = d[4] - B * B * d[2], d[3] - B * B * d[1]
    even_b, odd_b = d[4] - A * A * d[2], d[3] - A * A * d[1]
    at_zero = even_a - A * A * (d[2] - B * B * d[0])
    at_infinity = d[5] - B * B * d[3] - A * A * odd_a
    return (
        at_zero,
        even_a + A * odd_a,
        even_a - A * odd_a,
        even_b + B * odd_b,
        even_b - B * odd_b,
        at_infinity,
    )


@inlined
def to_pixels(m: Any) -> Any:
    """Aᵀ, of six products."""
    even_a, odd_a, even_b, odd_b = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return (
        m[0] + even_a + even_b,
        A * odd_a + B * odd_b,
        A * A * even_a + B * B * even_b,
        A**3 * odd_a + B**3 * odd_b + m[5],
    )


@inlined
def evaluated(g: Any) -> Any:
    """A, of four outputs' gradients."""
    even_a, odd_a = g[0] + A * A * g[2], A * g[1] + A**3 * g[3]
    even_b, odd_b = g[0] + B * B * g[2], B * g[1] + B**3 * g[3]
    return g[0], even_a + odd_a, even_a - odd_a, even_b + odd_b, even_b - odd_b, g[3]


@inlined
def to_taps(m: Any) -> Any:
    """Gᵀ, of six gradients."""
    a, b = 1 / (2 * A * A * (A * A - B * B)), 1 / (2 * B * B * (B * B - A * A))
    even_a, even_b = a * (m[1] + m[2]), b * (m[3] + m[4])
    return (
        1 / (A * B) ** 2 * m[0] + even_a + even_b,
        a * A * (m[1] - m[2]) + b * B * (m[3] - m[4]),
        A * A * even_a + B * B * even_b + m[5],
    )
