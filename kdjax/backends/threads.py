"""Work that is shared among the host's cores."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

_ALLOWED = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
THREADS = min(32, _ALLOWED or 1)
# One call of a compiled model seldom keeps a CPU busy, but each that runs needs its own memory.
MODELS_AT_ONCE = min(4, THREADS)


def map_ahead[T, U](function: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """`map` on threads, in order, with few results in memory at once."""
    with ThreadPoolExecutor(threads) as pool:
        pending: collections.deque[Future[U]] = collections.deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def in_parallel[T](function: Callable[[int], T], count: int) -> Iterator[T]:
    """function(0), function(1) and so on, for a function too quick to be a task by itself."""
    blocks = (range(start, min(start + 32, count)) for start in range(0, count, 32))
    for results in map_ahead(lambda block: list(map(function, block)), blocks, THREADS):
        yield from results
