"""The geometry of the report's charts. As inline SVG they take milliseconds and stay text."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

WIDTH, HEIGHT = 280, 150
MOST_POINTS = 300


class Chart(NamedTuple):
    title: str
    lines: dict[str, str]
    """Each line's points, as SVG writes them."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(title: str, curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Chart | None:
    """None if there is nothing to draw."""
    curves = {name: (x, y) for name, (x, y) in curves.items() if np.any(y)}
    if not curves:
        return None
    xs, ys = (np.concatenate(axis) for axis in zip(*curves.values(), strict=True))
    first, last = xs.min(), max(xs.max(), xs.min() + 1)
    levels = _ticks(ys.min(), ys.max())

    def across(x: np.ndarray) -> np.ndarray:
        return np.round((x - first) / (last - first) * WIDTH, 1)

    def down(y: np.ndarray) -> np.ndarray:
        return np.round((levels[-1] - y) / (levels[-1] - levels[0]) * HEIGHT, 1)

    lines = {}
    for name, (x, y) in curves.items():
        shown = np.linspace(0, len(x) - 1, min(max(len(x), 2), MOST_POINTS)).round().astype(int)
        lines[name] = " ".join(
            f"{a},{b}" for a, b in zip(across(x[shown]), down(y[shown]), strict=True)
        )
    epochs = [tick for tick in _ticks(first, last) if first <= tick <= last and tick % 1 == 0]
    x_ticks = [(float(across(tick)), f"{tick:g}") for tick in epochs]
    return Chart(title, lines, x_ticks, [(float(down(tick)), f"{tick:.4g}") for tick in levels])


def _ticks(low: float, high: float) -> np.ndarray:
    """Round numbers that span the range."""
    if high - low <= 1e-4 * abs(high):
        low, high = sorted((0, 1.5 * high))
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= (high - low) / 4)
    return np.arange(math.floor(low / step), math.ceil(high / step) + 1) * step
