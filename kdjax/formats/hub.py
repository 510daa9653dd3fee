"""Finds the timm, transformers or PEFT checkpoint that a config's `weights` names."""

import functools
import re
from pathlib import Path

from kdjax.config.schema import RUN_FORMAT_VERSION
from kdjax.errors import KdjaxError, quoted
from kdjax.formats import lora
from kdjax.formats.hub_download import HubUnreachableError, download_file
from kdjax.formats.repository import Repository
from kdjax.formats.repository_version2 import Version2Repository

_CONFIG_FILENAMES = "config.json", lora.CONFIG_FILENAME


def find(weights: str | None, run_version: int = RUN_FORMAT_VERSION) -> Repository | None:
    """Returns the repository that `weights` names, or None if it names another kind of source.

    Args:
        weights: `hf:REPO[@REVISION]` or a path.
        run_version: the format version that the run started in.
    """
    repository = locate_repository(weights)
    if repository is None:
        return None
    if run_version < 3:
        return Version2Repository(repository.location, repository.folder)
    adapter_path = repository.file(lora.CONFIG_FILENAME)
    return _open_adapter(repository, adapter_path) if adapter_path else repository


def facts(weights: str | None) -> dict[str, str]:
    """What a run records of where weights came from."""
    repository = locate_repository(weights)
    return {"revision": repository.revision} if repository and repository.revision else {}


def locate_repository(weights: str | None) -> Repository | None:
    """Like `find`, but does not apply an adapter."""
    if not weights:
        return None
    if weights.startswith("hf:"):
        return _locate_snapshot(weights)
    is_saved = any(Path(weights, name).is_file() for name in _CONFIG_FILENAMES)
    return Repository(weights, Path(weights)) if is_saved else None


@functools.cache  # so that one process sees one commit
def _locate_snapshot(location: str) -> Repository:
    repository_id, _, revision = location.removeprefix("hf:").partition("@")
    failure: HubUnreachableError | None = None
    for filename in _CONFIG_FILENAMES:
        try:
            path = download_file(
                repository_id, revision or None, filename, local_files_only=failure is not None
            )
        except HubUnreachableError as error:  # the other file may be cached
            failure = failure or error
            continue
        if path:
            return Repository(location, path.parent)
    raise failure or KdjaxError(
        f"{location} has no config.json; check the name, which must be that of a timm or "
        "transformers model, or of a LoRA adapter"
    )


def _open_adapter(repository: Repository, config_path: Path) -> Repository:
    config = lora.read_adapter_config(config_path)
    base_name = str(config.get("base_model_name_or_path") or "")
    setting = f"{config_path} has base_model_name_or_path={quoted(base_name)}"
    base = locate_repository(base_name)
    if base is None and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", base_name):
        revision = f"@{config['revision']}" if config.get("revision") else ""
        try:
            base = locate_repository(f"hf:{base_name}{revision}")
        except KdjaxError as error:
            raise KdjaxError(f"{setting}, which is no local model, and {error}") from error
    if base is None or not base.file("config.json") or base.library != "transformers":
        raise KdjaxError(
            f"{setting}, which is no transformers model; set it to the base model's directory or "
            "Hub name"
        )
    return lora.AdapterRepository(repository.location, repository.folder, base, config)
