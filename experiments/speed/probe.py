"""Runs a kdjax command, then prints what cannot be seen from outside its process."""

import importlib
import json
import sys
import time
import timeit

import jax
import jax.numpy as jnp


def machine():
    """The device, and its rate in a large float32 matrix product."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    x = jnp.ones((side, side))
    seconds = min(timeit.repeat(lambda: (x @ x).block_until_ready(), number=1, repeat=20))
    return {"device": jax.devices()[0].device_kind, "flops": 2 * side**3 / seconds}


def watch(name, arguments):
    from kdjax.data.loader import Loader

    waits, load = [], Loader.load

    def timed_load(self, *given):
        batches, own = load(self, *given), []
        waits.append(own)
        started = time.perf_counter()
        for batch in batches:
            own.append(time.perf_counter() - started)
            yield batch
            started = time.perf_counter()

    Loader.load = timed_load
    if code := importlib.import_module(f"kdjax.{name}").main(arguments):
        sys.exit(code)
    facts = {"waits": max(waits, key=len)}  # training asks for the most batches
    if memory := jax.devices()[0].memory_stats():
        facts["device_gb"] = memory["peak_bytes_in_use"] / 2**30
    return facts


if __name__ == "__main__":
    print(json.dumps(watch(sys.argv[1], sys.argv[2:]) if sys.argv[1:] else machine()))
