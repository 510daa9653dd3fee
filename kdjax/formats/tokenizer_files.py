"""The tokenizer files of transformers checkpoints and of model directories."""

import dataclasses
import functools
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import pydantic

from kdjax import storage
from kdjax.config.loading import describe
from kdjax.config.schema import RUN_FORMAT_VERSION
from kdjax.data.text import version2
from kdjax.data.text.settings import ExportDtype, ExportSettings, TokenizerSettings
from kdjax.data.text.tokenizer import Tokenizer, parse_backend
from kdjax.data.text.worker import MAX_TOKEN_ID
from kdjax.data.text.worker_client import WorkerError, client
from kdjax.errors import KdjaxError, first_line
from kdjax.formats.hub import Repository
from kdjax.models.catalogue import find_family

if TYPE_CHECKING:
    import tokenizers

TOKEN_ID_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id")
_SETTING_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)
_TEMPLATE_FILES = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")
# transformers reads these only if there is no tokenizer.json.
_VOCABULARY_FILES = (
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "spiece.model",
)


def load_pretrained_tokenizer(
    repository: Repository, run_version: int = RUN_FORMAT_VERSION
) -> Tokenizer:
    """Has transformers resolve a checkpoint's tokenizer.

    Args:
        repository: a checkpoint of a built-in encoder or decoder.
        run_version: the format version that the run started in, whose ids it keeps.

    Returns:
        A tokenizer that gives the ids of `AutoTokenizer`, without transformers.
    """
    assert repository.architecture is not None
    model_name, options = repository.architecture
    origin, is_causal = repository.location, find_family(model_name).predicts_tokens
    if run_version < 3:
        backend, settings = version2.read_tokenizer(repository.file, origin, is_causal)
    else:
        backend, settings = _resolve_tokenizer(repository, is_causal)
    export_settings = _read_export_settings(repository) if is_causal else {}
    if is_causal and not settings.get("eos_token"):
        settings["eos_token"] = _find_eos_token(backend, repository.config.get("eos_token_id"))
    tokenizer = _create_tokenizer(backend, settings, export_settings, origin, model_name, options)
    if is_causal:
        _check_size(tokenizer, repository.config.get("vocab_size") or MAX_TOKEN_ID)
    return tokenizer


def load_saved_tokenizer(
    directory: Path, model_name: str, options: dict[str, Any], output_count: int
) -> Tokenizer:
    """Reads what `save_tokenizer` wrote for the built-in model `model_name`."""
    for name in "tokenizer.json", "tokenizer_config.json":
        if not (directory / name).is_file():
            raise KdjaxError(f"{directory} has no {name}; restore a copy")
    origin = str(directory)
    backend = parse_backend((directory / "tokenizer.json").read_bytes(), origin)
    settings = storage.read_json(directory / "tokenizer_config.json")
    export_path = directory / "export.json"
    export_settings = storage.read_json(export_path) if export_path.exists() else {}
    tokenizer = _create_tokenizer(backend, settings, export_settings, origin, model_name, options)
    if tokenizer.is_causal:
        _check_size(tokenizer, output_count)
    return tokenizer


def save_tokenizer(tokenizer: Tokenizer, directory: Path) -> None:
    tokenizer.save(directory)
    if tokenizer.is_causal:
        storage.write_json(directory / "export.json", tokenizer.export_settings.model_dump())


def _resolve_tokenizer(
    repository: Repository, is_causal: bool
) -> tuple["tokenizers.Tokenizer", dict[str, Any]]:
    names = [*_SETTING_FILES]
    names += ["tokenizer.json"] if repository.file("tokenizer.json") else _VOCABULARY_FILES
    if is_causal:
        names += _TEMPLATE_FILES
    paths = {name: repository.file(name) for name in names}
    files = tuple((name, path.read_bytes()) for name, path in paths.items() if path)
    # transformers corrects the tokenizer class of some repositories by their name.
    hub_name = repository.name if repository.revision else ""
    config = repository.config
    try:
        result = _call_worker(files, hub_name, config["model_type"], config.get("tokenizer_class"))
    except WorkerError as error:
        raise KdjaxError(
            f"cannot load the tokenizer of {repository.location} ({first_line(error)}); "
            "save a tokenizer.json there with transformers' save_pretrained"
        ) from error
    return parse_backend(result["backend"], repository.location), dict(result["settings"])


@functools.lru_cache(maxsize=4)  # a run opens one checkpoint several times
def _call_worker(
    files: tuple[tuple[str, bytes], ...],
    hub_name: str,
    model_type: str,
    tokenizer_class: str | None,
) -> dict[str, Any]:
    config = {
        "name_or_path": hub_name,
        "model_type": model_type,
        "tokenizer_class": tokenizer_class,
    }
    with tempfile.TemporaryDirectory(prefix="kdjax-") as directory:
        for name, content in files:
            path = Path(directory, name)
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)
        return client.call("load_tokenizer", directory=directory, config=config)


def _find_eos_token(backend: "tokenizers.Tokenizer", eos_token_id: object) -> str | None:
    """Returns the first token that config.json's `eos_token_id` names."""
    if isinstance(eos_token_id, list) and eos_token_id:
        eos_token_id = eos_token_id[0]
    if isinstance(eos_token_id, int) and 0 <= eos_token_id <= MAX_TOKEN_ID:
        return backend.id_to_token(eos_token_id)
    return None


def _read_export_settings(repository: Repository) -> dict[str, Any]:
    config = repository.config
    dtype = config.get("dtype") or config.get("torch_dtype")
    generation_path = repository.file("generation_config.json")
    return {
        "vocab_size": config.get("vocab_size") or 0,
        "dtype": dtype if dtype in get_args(ExportDtype) else "float32",
        "token_ids": {key: config[key] for key in TOKEN_ID_KEYS if key in config},
        "generation_config": storage.read_json(generation_path) if generation_path else {},
    }


def _create_tokenizer(
    backend: "tokenizers.Tokenizer",
    raw_settings: object,
    raw_export_settings: object,
    origin: str,
    model_name: str,
    options: dict[str, Any],
) -> Tokenizer:
    try:
        settings = TokenizerSettings.model_validate(raw_settings)
        export_settings = ExportSettings.model_validate(raw_export_settings)
    except pydantic.ValidationError as error:
        raise KdjaxError(
            f"{origin} has an invalid setting ({describe(error)}); correct it"
        ) from error
    family = find_family(model_name)
    limit = family.most_tokens(options)
    if family.predicts_tokens:
        tokenizer = Tokenizer(backend, settings, limit, origin, True, export_settings)
        if "eos_token_id" not in tokenizer.ids:
            raise KdjaxError(f"{origin} names no eos_token; add it to its tokenizer_config.json")
        return tokenizer

    limit = int(min(limit, settings.model_max_length or limit))
    tokenizer = Tokenizer(backend, settings, limit, origin, is_causal=False)
    _check_size(tokenizer, options["vocabulary"])
    if tokenizer.omits_token_types and not options["types"]:
        # DistilBERT ignores token types, so its tokenizer may as well equal BERT's.
        settings = settings.model_copy(update={"model_input_names": None})
        return dataclasses.replace(tokenizer, settings=settings)
    return tokenizer


def _check_size(tokenizer: Tokenizer, vocab_size: int) -> None:
    if tokenizer.size > vocab_size:
        raise KdjaxError(
            f"the tokenizer of {tokenizer.origin} has {tokenizer.size:,} tokens, but the model's "
            f"vocab_size is {vocab_size:,}; call resize_token_embeddings and save both again"
        )
