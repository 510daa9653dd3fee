"""Calls the functions of `worker` in its subprocess, which starts at the first call."""

import atexit
import contextlib
import json
import os
import subprocess
import sys
import threading
import time
from typing import Any

from kdjax.data.text import worker
from kdjax.errors import needs_extra

_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    # Thread pools reserve memory for each core, which would count against the worker's limit.
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


class WorkerError(Exception):
    """The called function raised an exception or exceeded a limit."""


class WorkerClient:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def call(self, function_name: str, **arguments: Any) -> Any:
        """Returns the result of `worker.<function_name>(**arguments)`, or raises WorkerError."""
        request = json.dumps([function_name, arguments], default=str).encode() + b"\n"
        with self._lock:
            try:
                response = self._send_request(request, worker.TIMEOUT_SECONDS[function_name])
            except BaseException:  # its response would be taken for that of the next request
                self.close()
                raise
        if "import_error" in response:
            with needs_extra("text", "reading text"):
                raise ImportError(response["import_error"])
        if "error" in response:
            raise WorkerError(response["error"])
        return response["result"]

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with contextlib.suppress(BrokenPipeError):
                process.communicate()

    def _send_request(self, request: bytes, timeout_seconds: float) -> dict[str, Any]:
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = _start_process()
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        start_time = time.monotonic()
        with contextlib.suppress(BrokenPipeError):  # reported below, as an empty response
            process.stdin.write(request)
            process.stdin.flush()
        response = process.stdout.readline()
        if response.endswith(b"\n"):
            return json.loads(response)
        if time.monotonic() - start_time >= timeout_seconds:
            raise WorkerError(f"it exceeds the time limit of {timeout_seconds} seconds")
        raise WorkerError(f"its subprocess exited with status {process.wait()}")


def _start_process() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", worker.__file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,  # Ctrl-Z would otherwise stop it while its timeout runs
    )


client = WorkerClient()
atexit.register(client.close)
