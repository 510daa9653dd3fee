"""How a task's numbers are shown, in terms that need no knowledge of the task."""

from collections.abc import Sequence
from typing import Literal, NamedTuple


class Metric(NamedTuple):
    name: str
    """As it is written in a sentence."""
    is_share: bool = True
    """Whether it is shown in percent."""
    sign: int = 1
    """−1 if less is better."""

    @property
    def unit(self) -> str:
        return " %" * self.is_share

    def number(self, value: float) -> str:
        """Without its unit."""
        return f"{100 * value:.2f}" if self.is_share else f"{value:.4g}"

    def show(self, value: float) -> str:
        return self.number(value) + self.unit.strip()

    def difference(self, value: float) -> str:
        return self.number(value) + " points" * self.is_share


class Cell(NamedTuple):
    """A number that is drawn as well as written."""

    text: str
    share: float
    """How much of the cell is coloured, from 0 to 1."""
    role: str
    """Whose colour it has."""


class Table(NamedTuple):
    rows: Sequence[Sequence[str | Cell]]
    """A heading row, then the others."""
    caption: str = ""


class Panel(NamedTuple):
    """A section of the report."""

    title: str
    tables: Sequence[Table]
    note: str = ""
    style: Literal["bars", "shades"] = "bars"


def percent(share: float, role: str) -> Cell:
    return Cell(f"{100 * share:.1f}", share, role)
