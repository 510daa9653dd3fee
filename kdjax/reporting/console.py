"""The terminal: notices and progress."""

import collections
import contextlib
import datetime
import logging
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from rich import progress
from rich.console import Console
from rich.text import Text

from kdjax.backends.hosts import is_lead
from kdjax.errors import escape_controls

if TYPE_CHECKING:  # which spares commands that train nothing the import of Orbax
    from kdjax.training.learner import Learner

PLAIN_SECONDS = 10  # between lines, when there is no terminal to redraw
MIN_TIMED_CALLS = 3  # before a speed is shown


class _EscapingConsole(Console):
    def render_str(self, text: str, **options: Any) -> Text:  # type: ignore[override]
        return super().render_str(escape_controls(text), **options)


def console() -> Console:
    """Users' text is never read as markup or terminal codes, and only the lead host prints."""
    screen = _EscapingConsole(
        markup=False, highlight=False, emoji=False, soft_wrap=True, quiet=not is_lead()
    )
    if not screen.is_terminal:
        screen.width = 160
    return screen


@contextlib.contextmanager
def showing_notices() -> Iterator[None]:
    """Prints what the package logs while the block runs."""

    class Printer(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            console().print(record.getMessage())

    logger, printer = logging.getLogger("kdjax"), Printer()
    level, propagate = logger.level, logger.propagate
    logger.setLevel(level or logging.INFO)
    logger.propagate = False
    logger.addHandler(printer)
    try:
        yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level)
        logger.propagate = propagate


class Progress(contextlib.ExitStack):
    """A bar with speed and time left on a terminal, and a plain line now and then elsewhere.

    With no `steps` it follows only the teacher, and vanishes when that is done.
    """

    def __init__(self, name: str, first_step: int = 0, steps: int = 0, batch_size: int = 1) -> None:
        super().__init__()
        self._name, self._steps, self._batch_size = name, steps, batch_size
        self._console, self._done = console(), first_step / max(steps, 1)
        self._printed = time.monotonic()
        self._last_step: tuple[float, int] | None = None  # its time and number
        self._step_seconds: collections.deque[float] = collections.deque(maxlen=100)
        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=16),
            progress.TextColumn("{task.fields[status]}", markup=False),
        )
        self._bar = progress.Progress(
            *columns,
            console=self._console,
            refresh_per_second=4,
            transient=not steps,
        )
        self._task = self._bar.add_task(name, total=1, status="compiling" if steps else "starting")
        if self._console.is_terminal:
            self.enter_context(self._bar)

    def teaching(self, done: float) -> None:
        self._done = self._done if self._steps else done
        self._last_step = None
        whose = "the teacher's" if self._steps else "its"
        is_compiling = done == 1 and self._steps and not self._step_seconds
        status = "compiling" if is_compiling else f"computing {whose} outputs, {done:.0%}"
        self._show(status, force=False)

    def stepped(self, step: int, learners: Sequence["Learner"]) -> None:
        now = time.monotonic()
        if self._last_step:  # the first call compiles, so it is not timed
            then, previous_step = self._last_step
            self._step_seconds.append((now - then) / (step - previous_step))
        self._last_step = now, step
        tally, timetable = learners[0].tally, learners[0].timetable
        parts = [f"epoch {-(-step // timetable.steps_per_epoch)}/{timetable.train.epochs}"]
        if len(learners) == 1 and tally.latest:
            parts.append(f"loss {tally.latest['loss_ema']:.4g}")
            key, metric = next(iter(learners[0].recipe.objective.task.metrics.items()))
            for split in ("validation", "test"):
                if tally.history and (score := tally.history[-1].get(f"{split}_{key}")):
                    parts.append(f"{split} {metric.show(score)}")
        if len(self._step_seconds) >= MIN_TIMED_CALLS:
            # The median leaves out the later calls that compile another shape.
            seconds = statistics.median(self._step_seconds)
            speed = self._batch_size * len(learners) / seconds
            left = datetime.timedelta(seconds=round((self._steps - step) * seconds))
            parts += [f"{speed:,.{int(speed < 10)}f} examples/s", f"{left} left"]
        elif step < self._steps:
            parts.append("compiling")
        self._done = step / self._steps
        self._show("  ".join(parts), force=step == self._steps)

    def _show(self, status: str, force: bool) -> None:
        if self._console.is_terminal:
            self._bar.update(self._task, completed=self._done, status=status)
        elif force or time.monotonic() - self._printed >= PLAIN_SECONDS:
            self._console.print(f"{self._name}: {status}")
            self._printed = time.monotonic()
