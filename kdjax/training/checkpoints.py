"""Orbax checkpoints of one model in training."""

import asyncio
import contextlib
import dataclasses
import functools
import json
import logging
import shutil
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import safetensors.numpy

from kdjax import cache, storage
from kdjax.backends.hosts import is_lead, largest_across_hosts, lead_answers, on_lead
from kdjax.backends.mesh import Devices, fetch
from kdjax.errors import KdjaxError, first_line
from kdjax.training.state import TrainState
from kdjax.training.tally import Tally

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
KEPT = 2


class Checkpoints:
    """The lead host saves a replicated state alone. Of a sharded one, each host writes its parts.

    Either can be restored on any devices, in either way.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder if storage.in_bucket(folder) else folder.absolute()

    @lead_answers
    def steps(self) -> list[int]:
        """Of those that are complete, newest first."""
        found = [path for path in self.folder.glob("*") if path.name.isdecimal()]
        return sorted((int(path.name) for path in found if _is_complete(path)), reverse=True)

    def save(self, state: TrainState, tally: Tally, devices: Devices) -> None:
        """On every host. It does nothing if this step is saved already, or is not finite."""
        if tally.step in self.steps():
            return
        state, record = state._replace(halted=np.False_), dataclasses.asdict(tally)
        if not devices.shards:
            on_lead(lambda: self._save_whole(jax.device_get(_named(state)), record))
            return
        arrays, record = _named(devices.place(state)), on_lead(lambda: record)  # clocks differ
        digest, is_finite = _digest_on_devices(arrays, record)
        if is_finite:
            arrays["record"] = devices.replicate(_record(record, digest, is_sharded=True))
            self._write(tally.step, arrays, _checkpointer(alone=False))

    def _save_whole(self, given: dict[str, Any], tally: dict[str, Any]) -> None:
        arrays = {name: np.asarray(array) for name, array in given.items()}
        if all(np.isfinite(array).all() for name, array in arrays.items() if "params" in name):
            arrays["record"] = _record(tally, _digest(arrays, tally), is_sharded=False)
            self._write(tally["step"], arrays, _create_host_writer())

    def share(self, key: str) -> None:
        """Puts the newest checkpoint in the cache, if there is room, for other runs to `adopt`."""
        if (steps := self.steps()) and cache.read(key) is None:
            arrays = _load(self.folder / str(steps[0]))
            packed = safetensors.numpy.save(
                {name: np.array(x, order="C") for name, x in arrays.items()}
            )
            if len(packed) <= cache.limit():
                with contextlib.suppress(KdjaxError):
                    cache.write(key, (len(packed),), np.uint8, [np.frombuffer(packed, np.uint8)])

    def adopt(self, key: str) -> bool:
        """Takes the cache's checkpoint as its own, if there is one and it has none yet."""
        if self.steps() or (packed := cache.read(key)) is None:
            return False
        try:
            arrays = safetensors.numpy.load(packed.tobytes())
            step = json.loads(arrays["record"].tobytes())["tally"]["step"]
        except (safetensors.SafetensorError, LookupError, ValueError):
            return False  # other damage is found by the checksum, as in any checkpoint
        self._write(step, arrays, _create_host_writer())
        return True

    def _write(self, step: int, arrays: dict[str, Any], checkpointer: Any) -> None:
        try:
            on_lead(lambda: self._make_room(sum(array.nbytes for array in arrays.values())))
            checkpointer.save(self.folder / str(step), arrays)
        except Exception as error:  # a full disk comes up through Orbax as several types
            if is_lead():
                self._remove_unfinished()
            raise KdjaxError(
                f"cannot write a checkpoint in {self.folder} ({first_line(error)}); the one before "
                "is intact, so make room and run the same command again"
            ) from error
        for older in self.steps()[KEPT:]:
            on_lead(functools.partial(storage.remove, self.folder / str(older)))

    def _make_room(self, size: int) -> None:
        storage.make_folder(self.folder)
        self._remove_unfinished()
        # Orbax would report a full disk once for each array.
        if (
            not storage.in_bucket(self.folder)
            and shutil.disk_usage(self.folder).free < size + 2**20
        ):
            raise OSError("the disk is full")

    def _remove_unfinished(self) -> None:
        for path in self.folder.glob("*"):
            if ".orbax-checkpoint-tmp" in path.name or (
                path.name.isdecimal() and not _is_complete(path)
            ):
                storage.remove(path)

    def restore(self, fresh: TrainState, devices: Devices) -> tuple[TrainState, Tally]:
        """The newest checkpoint that is whole, or else `fresh`. Call it on every host."""
        for step in self.steps():
            path, damage = self.folder / str(step), ""
            try:
                arrays, record = _read(path, _named(fresh), devices)
            except KdjaxError:
                raise
            except Exception as error:  # damage can come up as anything
                damage = first_line(error)
            if not largest_across_hosts(bool(damage)):
                given = arrays, record["tally"]
                found = _digest_on_devices(*given)[0] if record.get("sharded") else _digest(*given)
                if not largest_across_hosts(found != record["digest"]):
                    return _as_state(arrays, record, fresh, path)
            log.warning(f"{path} is damaged ({damage or 'its checksum is wrong'}); falling back.")
            on_lead(functools.partial(_set_aside, path))
        return fresh, Tally()


def _is_complete(path: Path) -> bool:
    """On a disk, Orbax gives a checkpoint its name only then."""
    return not storage.in_bucket(path) or (path / "commit_success.txt").exists()


def _set_aside(path: Path) -> None:
    storage.remove(path.with_suffix(".damaged"))
    path.rename(path.with_suffix(".damaged"))


def _record(tally: dict[str, Any], digest: str, is_sharded: bool) -> np.ndarray:
    record = {
        "format_version": FORMAT_VERSION,
        "tally": tally,
        "digest": digest,
        "sharded": is_sharded,
    }
    return np.frombuffer(json.dumps(record).encode(), np.uint8)


def _read(path: Path, wanted: dict[str, Any], devices: Devices) -> tuple[dict[str, Any], Any]:
    """A host reads only its own parts of what was saved in shards."""
    record = json.loads(_load(path, {"record": None})["record"].tobytes())
    storage.check_version(record, FORMAT_VERSION, path)
    if not record.get("sharded"):
        return {name: x for name, x in _load(path).items() if name != "record"}, record
    saved = _checkpointer().metadata(path).item_metadata.tree
    _check_shapes({name: saved[name] for name in saved if name != "record"}, wanted, path)
    return _load(path, devices.layout(wanted)), record


def _load(path: Path, layout: dict[str, Any] | None = None) -> dict[str, Any]:
    """The arrays that `layout` names, or all. Those that have no sharding stay on the host."""
    layout = layout or dict.fromkeys(_checkpointer().metadata(path).item_metadata.tree)
    forms = {
        name: ocp.ArrayRestoreArgs(sharding=x) if x else ocp.RestoreArgs(restore_type=np.ndarray)
        for name, x in layout.items()
    }
    wanted = ocp.args.PyTreeRestore(
        dict.fromkeys(forms, 0), restore_args=forms, partial_restore=True
    )
    found = _checkpointer().restore(path, wanted)
    return {name: found[name] if x else np.asarray(found[name]) for name, x in layout.items()}


def _as_state(
    arrays: dict[str, Any], record: Any, fresh: TrainState, path: Path
) -> tuple[TrainState, Tally]:
    if record["format_version"] == 1:
        arrays = _with_kernels_under_muon(arrays)
        sums = record["tally"]["sums"]
        record["tally"]["sums"] = {key.replace("correct", "score"): sums[key] for key in sums}
    _check_shapes(arrays, wanted := _named(fresh), path)
    state = jax.tree.unflatten(jax.tree.structure(fresh), [arrays[name] for name in wanted])
    return state, Tally(**record["tally"])


class _DrainingNumpyHandler(ocp.type_handlers.NumpyHandler):
    """Raises a write's error only once all other writes have ended.

    Orbax's own raises at once, and TensorStore's remaining writes then recreate the temporary
    directory after it has been removed.
    """

    def __init__(self) -> None:
        super().__init__()
        self._writes: list[asyncio.Future[None]] = []

    async def _open_and_write(self, *arguments: Any) -> None:
        write = asyncio.ensure_future(super()._open_and_write(*arguments))
        self._writes.append(write)
        try:
            await write
        except Exception:
            await asyncio.wait(self._writes)
            raise


def _create_host_writer() -> Any:
    """Returns a checkpointer for one save of NumPy arrays by this host alone."""
    registry = ocp.type_handlers.create_type_handler_registry(
        (np.ndarray, _DrainingNumpyHandler()),
        (jax.Array, ocp.type_handlers.ArrayHandler()),  # unused, but Orbax warns without it
    )
    return _checkpointer(type_handler_registry=registry)


def _checkpointer(alone: bool = True, **options: Any) -> Any:
    host = jax.process_index()
    hosts = (
        ocp.options.MultiprocessingOptions(host, {host})
        if alone
        else ocp.options.MultiprocessingOptions()
    )
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=hosts, **options)
    return ocp.Checkpointer(handler, multiprocessing_options=hosts)


def _named(state: TrainState) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(state)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in leaves}


def _with_kernels_under_muon(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Version 1 left them to Muon's AdamW part. Their momentum carries over."""
    adam, muon = (f".inner_states.{part}.inner_state.0." for part in ("adam", "muon"))
    return {
        name.replace(adam, muon) if array.ndim > 2 else name: array
        for name, array in arrays.items()
        if not (array.ndim > 2 and f"{adam}nu." in name)
    }


def _check_shapes(arrays: dict[str, Any], wanted: dict[str, Any], path: Path) -> None:
    ours, theirs = ({name: np.shape(x) for name, x in side.items()} for side in (arrays, wanted))
    if ours != theirs:
        raise KdjaxError(f"{path} is for another model; restore its code, or use a new workdir")


def _digest(arrays: dict[str, np.ndarray], tally: Any) -> str:
    return storage.fingerprint(json.dumps(tally), *(arrays[name] for name in sorted(arrays)))


def _digest_on_devices(arrays: dict[str, jax.Array], tally: Any) -> tuple[str, bool]:
    """One that is the same under any sharding, and whether all parameters are finite."""
    sums, is_finite = fetch(_checksums(arrays))
    return storage.fingerprint(json.dumps(tally), sums), bool(is_finite)


@jax.jit
def _checksums(arrays: dict[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    def checksum(x: jax.Array) -> jax.Array:
        bits = (
            jax.lax.bitcast_convert_type(x, np.uint32)
            if x.dtype == np.float32
            else x.astype(np.uint32)
        )
        for axis in range(x.ndim):  # odd factors, so that a value counts by its place
            bits *= 2 * jax.lax.broadcasted_iota(np.uint32, x.shape, axis) + 1
        return bits.sum()

    finite = [jnp.isfinite(x).all() for name, x in arrays.items() if "params" in name]
    return jnp.stack([checksum(arrays[name]) for name in sorted(arrays)]), jnp.stack(finite).all()
