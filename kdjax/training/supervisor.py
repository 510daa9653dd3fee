"""Decides when to save and when to stop."""

import itertools
import signal
import threading
import time
from collections.abc import Sequence
from typing import Any, Self

import jax

from kdjax.backends.hosts import largest_across_hosts
from kdjax.errors import Interrupted
from kdjax.training.learner import Learner

SHORTEST_INTERVAL = 30
TRAINING_PER_SAVE = 60  # seconds of training for each second of saving: under 2%
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Supervisor:
    """Saves by elapsed time, and turns SIGTERM and Ctrl-C into a save and an exit."""

    def __init__(self, learners: Sequence[Learner], interval: float | None) -> None:
        self._learners, self._interval = learners, interval
        self._due = time.monotonic() + (SHORTEST_INTERVAL if interval is None else interval)
        self._signal = 0
        self._handlers: dict[int, Any] = {}
        # Agreeing makes the hosts wait for each other, so they do it less often.
        self._turns = itertools.cycle(range(1 if jax.process_count() == 1 else 4))

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._note) for number in _SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        if self._signal == number == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self._signal = number

    def poll(self) -> None:
        """Call it between chunks, on every host."""
        if not next(self._turns) and largest_across_hosts(
            int(bool(self._signal) or time.monotonic() >= self._due)
        ):
            self.save()

    def save(self) -> None:
        for learner in self._learners:
            learner.catch_up()
        started = time.monotonic()
        for learner in self._learners:
            learner.save()
        if number := largest_across_hosts(self._signal):
            raise Interrupted(number)
        affordable = max(SHORTEST_INTERVAL, TRAINING_PER_SAVE * (time.monotonic() - started))
        self._due = time.monotonic() + (affordable if self._interval is None else self._interval)
