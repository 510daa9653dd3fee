"""A run's folder, and the rules that keep two runs from being mixed up in it."""

import contextlib
import dataclasses
import datetime
import functools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import pydantic

from kdjax import storage
from kdjax.backends.hosts import is_lead, largest_across_hosts, lead_answers, on_lead
from kdjax.behaviour import Behaviour
from kdjax.config import grid, loading, text
from kdjax.config.schema import RUN_FORMAT_VERSION, Config
from kdjax.config.training import AUTO
from kdjax.errors import KdjaxError, abridge
from kdjax.runs import version1

log = logging.getLogger(__name__)

# Once one of these is there, the folder belongs to one config.
_RESULTS = ("teacher", "student", "baseline", "checkpoints", "members", "teachers")
_OURS = (*_RESULTS, "config.yaml", "summary.json", "metrics.jsonl", "report.html", "predictions")
_OURS_TOO = ("tensorboard", "best.yaml", "ranking.csv", "confirm", "head_only", "training_examples")
# These change no model. Files are compared by their contents, so they may move.
_FREE_KEYS = {"workdir", "baseline", "confirm", "checkpoint_seconds"}
_FREE_KEYS |= {"data.source", "data.memory_gb", "teacher.min_accuracy"}
_FREE_KEYS |= {f"{a}train.{b}" for a in ("", "teacher.") for b in ("sharding", "rematerialize")}
_FILE_KEYS = ("teacher.weights", "teacher.logits", "student.weights")


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What results depend on beside the config, each under the name that an error gives it."""

    contents: dict[str, str]
    """Fingerprints of the data and of any given weights."""
    code: dict[str, list[Behaviour]]
    """What the user's own models and losses compute."""

    def __or__(self, other: "Inputs") -> "Inputs":
        return Inputs(self.contents | other.contents, self.code | other.code)

    @classmethod
    def of_all(cls, members: Iterable["Inputs"]) -> "Inputs":
        contents: dict[str, set[str]] = {}
        code: dict[str, list[Behaviour]] = {}
        for member in members:
            for name, fingerprint in member.contents.items():
                contents.setdefault(name, set()).add(fingerprint)
            for name, behaviours in member.code.items():
                code.setdefault(name, []).extend(behaviours)
        return cls({name: storage.fingerprint(sorted(x)) for name, x in contents.items()}, code)


class Record(pydantic.BaseModel):
    """What run.json holds."""

    format_version: int
    kind: str
    inputs: dict[str, str]
    started_in_version: int = 1
    started_on: datetime.date | None = None
    code: dict[str, list[Behaviour]] = {}
    config: dict[str, Any] | None = None
    """Kept here, as config.yaml may be edited."""
    written: list[str] = []
    """Fingerprints of what was published, which tell it from a user's edit."""


@lead_answers
@functools.cache  # so that a run which starts at midnight records the date that it read with
def _get_today() -> datetime.date:
    return datetime.date.today()


@dataclasses.dataclass(frozen=True)
class Workdir:
    path: Path

    @property
    def run_version(self) -> int:
        """The format version that its results were started in, or the current one."""
        record = self._record()
        if record is None or not self._has_results():
            return RUN_FORMAT_VERSION
        return record.started_in_version

    @property
    def start_date(self) -> datetime.date:
        """The date that its results were started on, or today. Chat templates can print it."""
        record = self._record()
        if record is None or record.started_on is None or not self._has_results():
            return _get_today()
        return record.started_on

    @property
    def config_file(self) -> Path:
        """config.yaml, or what was written beside it if that has been edited."""
        return self._unedited("config.yaml")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes out. The system releases the lock if this one is killed.

        A bucket has no such locks.
        """
        lock = filelock.FileLock(self.path / ".lock")

        def acquire() -> None:
            if storage.in_bucket(self.path):
                return
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                raise KdjaxError(
                    f"another process is using {self.path}; wait for it, or set another workdir"
                ) from None

        try:
            on_lead(acquire)
            yield
        except OSError as error:
            raise KdjaxError(
                f"cannot use {error.filename or self.path} ({error.strerror or error}); what is "
                "finished is kept, so make room or give access, and run the same command again"
            ) from error
        finally:
            lock.release()

    def check(self, kind: str, config: Config, inputs: Inputs) -> None:
        """Refuses if this folder holds something else."""
        if (before := self._record()) is None:
            if found := [name for name in _OURS + _OURS_TOO if self.has(name)]:
                raise KdjaxError(
                    f"{self.path} is not a run's folder, and its {abridge(found)} would be "
                    "overwritten; set another workdir"
                )
        elif self._has_results():
            if before.kind != kind:
                raise KdjaxError(f"{self.path} holds a {before.kind}; set another workdir")
            if changes := _config_changes(self.config(), config, kind) or _input_changes(
                before, inputs
            ):
                raise KdjaxError(
                    f"{self.path} holds a different {kind}: {abridge(changes, 6)}; "
                    "set another workdir"
                )

    def claim(self, kind: str, config: Config, inputs: Inputs, version: int) -> None:
        """Checks, and records what this folder is for.

        `version` is that of the release whose rules read the data.
        """
        record = Record(
            format_version=RUN_FORMAT_VERSION,
            kind=kind,
            inputs=inputs.contents,
            started_in_version=version,
            started_on=self.start_date,
            code=inputs.code,
            config=config.model_dump(mode="json"),
        )

        def write() -> None:
            self.check(kind, config, inputs)
            if not self._has_results():
                (self.path / "summary.json").unlink(missing_ok=True)
            record.written = self._written(before) if (before := self._record()) else []
            self._keep(record)
            self.publish("config.yaml", loading.to_yaml(config))
            for folder in (self.path, self.path / "predictions"):
                for abandoned in storage.unfinished(folder):
                    storage.remove(abandoned)

        on_lead(write)
        theirs = None if is_lead() else self._record_seen_here()
        if largest_across_hosts(
            int(not (is_lead() or (theirs and theirs.inputs == record.inputs)))
        ):
            raise KdjaxError(
                f"every host must have the same data, and share the folder {self.path}"
            )

    def publish(self, name: str, content: str) -> Path:
        """Writes a file that people may edit. If they have, it goes beside theirs."""
        record = self._record()
        assert record is not None
        if (fingerprint := storage.fingerprint(content.encode())) not in record.written:
            record.written.append(fingerprint)
            self._keep(record)
        path = self._unedited(name)
        if not path.exists() or path.read_bytes() != content.encode():
            storage.write_text(path, content)
            if path.name != name:
                log.info(f"Your {name} is left as it is; see {path.name}.")
        return path

    @lead_answers
    def summary(self) -> dict[str, Any]:
        path = self.path / "summary.json"
        return storage.read_json(path) if path.exists() else {}

    def record(self, role: str, entry: dict[str, Any]) -> None:
        """The last thing written of a stage, and so the mark that it is finished."""
        if (summary := self.summary()).get(role) != entry:
            storage.write_json(self.path / "summary.json", summary | {role: entry})

    def has_finished(self, role: str) -> bool:
        return role in self.summary() and self.has(f"{role}/model.safetensors")

    @lead_answers
    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def _unedited(self, name: str) -> Path:
        path, ours = self.path / name, record.written if (record := self._record()) else []
        while path.exists() and storage.fingerprint(path.read_bytes()) not in ours:
            path = path.with_stem(f"{path.stem}.new")
        return path

    def _has_results(self) -> bool:
        return any(map(self.has, _RESULTS))

    @lead_answers
    def _record(self) -> Record | None:
        return self._record_seen_here()

    def _record_seen_here(self) -> Record | None:
        if not (path := self.path / "run.json").exists():
            return None
        storage.check_version(saved := storage.read_json(path), RUN_FORMAT_VERSION, path)
        try:
            return Record.model_validate(saved)
        except pydantic.ValidationError as error:
            raise KdjaxError(f"{path} is damaged; restore a copy") from error

    def _keep(self, record: Record) -> None:
        if record != self._record():
            storage.write_json(self.path / "run.json", record.model_dump(mode="json"))

    def _written(self, before: Record) -> list[str]:
        if before.format_version > 1:
            return before.written
        # Version 1 kept no list, and wrote these two afresh at every run.
        files = [self.path / name for name in ("config.yaml", "report.html")]
        return [storage.fingerprint(file.read_bytes()) for file in files if file.exists()]

    def config(self) -> Config:
        """What it was last run with."""
        if (record := self._record()) is None:
            raise KdjaxError(f"{self.path} is not a run's folder, as it has no run.json; name one")
        config = loading.load_config(record.config or self.path / "config.yaml")
        return version1.upgrade(config) if record.format_version == 1 else config

    @property
    def data_fingerprint(self) -> str | None:
        return record.inputs.get("data") if (record := self._record()) else None


def deciding_values(config: Config, kind: str) -> dict[str, Any]:
    """By dotted key, the values that can change what a folder of this kind holds."""
    picks_epochs = "best" in (config.train.keep, config.teacher.train.keep)
    unused = {"sweep", *["metric"] * (not picks_epochs)} if kind == "run" else None
    values = dict(loading.dotted(config.model_dump(mode="json", exclude=unused)))
    return {key: value for key, value in values.items() if key not in _FREE_KEYS}


def _config_changes(before: Config, now: Config, kind: str) -> list[str]:
    old, new = (deciding_values(config, kind) for config in (before, now))
    for values in (old, new):
        values |= {key: "set" for key in _FILE_KEYS if values[key]}
    changes = {
        key: f"{key} was {text.inline(old.get(key))} and is now {text.inline(new.get(key))}"
        for key in old | new
        if old.get(key) != new.get(key)
    }
    if now.train.epochs > before.train.epochs != AUTO:
        members = [one for _, one in grid.expand(now)] if kind == "sweep" else [now]
        if all(one.can_be_lengthened for one in members) and not (
            kind == "sweep" and now.sweep.prune
        ):
            del changes["train.epochs"]
        else:
            changes["train.epochs"] += ", which would change its earlier steps too"
    return list(changes.values())


def _input_changes(before: Record, now: Inputs) -> list[str]:
    names = sorted(before.inputs | now.contents)
    changed = [name for name in names if before.inputs.get(name) != now.contents.get(name)]
    for name, old in before.code.items():
        if len(old) != len(new := now.code.get(name, [])) or not all(
            map(Behaviour.matches, old, new)
        ):
            changed.append(name)
    return [f"the {name} is not the same" for name in changed]
