"""The processes of a run, and how they agree."""

import functools
import pickle
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from kdjax.errors import KdjaxError, first_line

_alone = threading.Event()  # while the lead acts and the others wait


def join_cluster(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Connects the hosts. On Slurm and TPU pods JAX finds the three arguments by itself."""
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    # JAX listens on every interface, which processes on one machine have no need of.
    local = coordinator if (coordinator or "").startswith(("127.", "localhost:")) else None
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process_id,
            coordinator_bind_address=local,
            shutdown_timeout_seconds=20,  # hosts end together, so one that is later has died
        )
    except (ValueError, RuntimeError) as error:
        raise KdjaxError(
            f"cannot join the other hosts ({first_line(error)}); outside Slurm and TPU pods, "
            "pass --coordinator, --processes and --process-id"
        ) from error


def is_lead() -> bool:
    """Whether this is the one host that writes files and prints."""
    return jax.process_index() == 0


def largest_across_hosts(value: int) -> int:
    """Lets hosts agree on a decision. All must call it, so it is a barrier too."""
    if jax.process_count() == 1:
        return value
    return int(multihost_utils.process_allgather(np.int32(value)).max())


def on_lead[Answer](action: Callable[[], Answer]) -> Answer:
    """Runs `action` on the lead host while the others wait, and gives them all its result.

    If it fails, all stop.
    """
    if jax.process_count() == 1 or _alone.is_set():
        return action()
    result: Any = None
    if is_lead():
        _alone.set()
        try:
            result = action()
        except Exception:
            largest_across_hosts(2**31 - 1)
            raise
        finally:
            _alone.clear()
    sent = b"" if result is None else pickle.dumps(result)
    if (size := largest_across_hosts(len(sent))) == 2**31 - 1:
        raise KdjaxError("the first host stopped with an error; see its output")
    if not size:
        return result
    # In a power of two, as each size is compiled for.
    padded = np.frombuffer(sent.ljust(max(1 << (size - 1).bit_length(), 4096), b"\0"), np.uint32)
    return pickle.loads(np.asarray(multihost_utils.broadcast_one_to_all(padded)).tobytes())


def lead_answers[**Given, Answer](question: Callable[Given, Answer]) -> Callable[Given, Answer]:
    """For a look at shared files, as NFS would tell another host what it saw there earlier."""

    @functools.wraps(question)
    def ask(*given: Given.args, **named: Given.kwargs) -> Answer:
        return on_lead(lambda: question(*given, **named))

    return ask
