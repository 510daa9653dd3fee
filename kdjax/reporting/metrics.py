"""metrics.jsonl, and the same numbers as TensorBoard events."""

import contextlib
import io
import json
import time
from collections.abc import Sequence
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from kdjax import storage
from kdjax.backends.hosts import lead_answers
from kdjax.training.tally import EpochRow


class MetricsLog:
    """One stage's rows. The checkpoint holds them too, and has the last word after a crash."""

    def __init__(self, folder: Path, stage: str) -> None:
        self._folder, self._stage = folder, stage
        self._events = folder / "tensorboard" / stage / f"events.out.tfevents.{time.time():.0f}"

    def restart(self, rows: Sequence[EpochRow]) -> None:
        """Makes `rows` the stage's only ones."""
        storage.make_folder(self._events.parent)
        for earlier in self._events.parent.glob("events.out.tfevents.*"):
            if earlier.suffix[1:].isdecimal() and earlier.name.count(".") == 3:  # as we name them
                earlier.unlink()
        self._write_events([Event(wall_time=time.time(), file_version="brain.Event:2")])
        self._write_events([_event(row) for row in rows])
        self.settle(rows)

    def append(self, row: EpochRow) -> None:
        line = json.dumps({"stage": self._stage} | row) + "\n"
        storage.append(self._folder / "metrics.jsonl", line.encode())
        self._write_events([_event(row)])

    def settle(self, rows: Sequence[EpochRow]) -> None:
        """Puts the rows safely on disk, which appending does not wait for."""
        others = [row for row in read_rows(self._folder) if row["stage"] != self._stage]
        lines = others + [{"stage": self._stage} | row for row in rows]
        storage.write_text(
            self._folder / "metrics.jsonl", "".join(f"{json.dumps(row)}\n" for row in lines)
        )

    def _write_events(self, events: Sequence[Event]) -> None:
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        storage.append(self._events, records.getvalue())


@lead_answers
def read_rows(folder: Path) -> list[EpochRow]:
    rows, path = [], folder / "metrics.jsonl"
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):  # the line that a crash cut short
            rows.append(json.loads(line))
    return rows


def _event(row: EpochRow) -> Event:
    values = [{"tag": name, "simple_value": value} for name, value in row.items() if name != "step"]
    return Event(wall_time=time.time(), step=row["step"], summary={"value": values})
