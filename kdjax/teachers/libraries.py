"""Any model of timm or transformers, built by its own library. No remote code is run."""

import copy
import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from kdjax import storage
from kdjax.errors import KdjaxError, first_line, needs_extra
from kdjax.formats.hub_download import call_with_cache_fallback
from kdjax.formats.lora import AdapterRepository
from kdjax.formats.repository import Repository

with needs_extra("torch", "a teacher that is not built in"):
    import torch


def load_module(repository: Repository) -> Any:
    """A PyTorch module from images to its scores or, if it has no head, its pooled features."""
    return _load(repository, _from_timm if repository.library == "timm" else _from_transformers)


def load_text_module(repository: Repository, most_tokens: int | None) -> Any:
    """Likewise from an array of texts or pairs, with the model's own tokenizer."""
    return _load(repository, functools.partial(_Reader, most_tokens))


def _load(repository: Repository, build: Callable[[Any, Repository], Any]) -> Any:
    with needs_extra(repository.library, f"{repository.location}, which is not built in,"):
        library = importlib.import_module(repository.library)
    try:
        return build(library, repository)
    except KdjaxError:
        raise
    except Exception as error:  # others' code can raise anything
        raise KdjaxError(
            f"{repository.library} cannot load {repository.location}: {first_line(error)}"
        ) from error


def _download_model(repository: Repository) -> Path:
    """Returns a directory with the config and weights, so that the library sends no requests."""
    if isinstance(repository, AdapterRepository):
        return _download_model(repository.base)
    if repository.revision:
        repository.weights()
    return repository.folder


def _check_parameter_count(build: Callable[[], Any], directory: Path) -> None:
    """Refuses a config that declares far more parameters than its files hold, before allocation."""
    with torch.device("meta"):
        parameter_count = sum(parameter.numel() for parameter in build().parameters())
    byte_count = sum(path.stat().st_size for path in directory.iterdir() if path.is_file())
    if parameter_count > 8 * byte_count:
        raise ValueError(
            f"config.json declares {parameter_count:,} parameters, but the files beside it have "
            f"{byte_count:,} bytes; save the model again"
        )


def _from_timm(timm: Any, repository: Repository) -> Any:
    directory = _download_model(repository)
    create_model = functools.partial(timm.create_model, f"local-dir:{directory}")
    if repository.config.get("model_args"):  # without them, the architecture fixes the size
        _check_parameter_count(create_model, directory)
    return create_model(pretrained=True)


def _pretrained(transformers: Any, repository: Repository, job: str) -> tuple[Any, bool]:
    """The model, with its head if it has one for the job, and whether its pooler is trained."""
    auto_class = getattr(transformers, f"AutoModel{job}" if repository.is_for(job) else "AutoModel")
    directory = _download_model(repository)
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    adapter = repository if isinstance(repository, AdapterRepository) else None
    if adapter:
        config = type(config).from_dict(dict(adapter.config))
    _check_parameter_count(
        lambda: auto_class.from_config(copy.deepcopy(config), trust_remote_code=False), directory
    )
    model, loading = auto_class.from_pretrained(
        directory,
        config=config,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=adapter is not None,
        dtype=torch.float32,
    )
    # transformers initialises these at random.
    random_keys = {*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])}
    if adapter:
        _merge_adapter(transformers, model, adapter)
        random_keys -= {key.replace(".base_layer.", ".") for key in adapter.adapter_tensors}
    missing_keys = sorted(key for key in random_keys if not key.startswith("pooler."))
    if missing_keys:
        raise ValueError(f"its weights lack {missing_keys[0]}")
    return model, not random_keys


def _merge_adapter(transformers: Any, model: Any, adapter: AdapterRepository) -> None:
    modules = dict(model.named_modules())
    merged = adapter.merge_into(
        {key: tensor.numpy() for key, tensor in model.state_dict().items()},
        is_transposed=lambda layer: isinstance(modules.get(layer), transformers.Conv1D),
    )
    for key, array in merged.items():
        merged[key] = torch.from_numpy(
            array.astype(np.float32) if array.dtype.kind == "V" else array
        )
    model.load_state_dict(merged)


def _load_tokenizer(transformers: Any, repository: Repository) -> Any:
    if isinstance(repository, AdapterRepository) and not repository.has_tokenizer:
        repository = repository.base
    tokenizer = call_with_cache_fallback(
        functools.partial(
            transformers.AutoTokenizer.from_pretrained,
            repository.name,
            revision=repository.revision,
            trust_remote_code=False,
        )
    )
    # Without its files, transformers builds a tokenizer that maps every word to the unknown token.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ValueError("it has no tokenizer files; save its tokenizer beside config.json")
    return tokenizer


def _from_transformers(transformers: Any, repository: Repository) -> Any:
    model, pools = _pretrained(transformers, repository, "ForImageClassification")
    return _Images(
        getattr(model, "vision_model", model),
        pools,
        repository.processor.get("do_flip_channel_order", False),
    )


class _Images(torch.nn.Module):
    def __init__(self, model: Any, has_pooler: bool, takes_bgr: bool) -> None:
        super().__init__()
        self.model, self.has_pooler, self.takes_bgr = model, has_pooler, takes_bgr

    def forward(self, images: Any) -> Any:
        found = self.model(pixel_values=images.flip(1) if self.takes_bgr else images)
        if "logits" in found:
            return found["logits"]
        return (
            found["pooler_output"]
            if self.has_pooler and "pooler_output" in found
            else found["last_hidden_state"]
        )


class _Reader(torch.nn.Module):
    """It runs texts of about one length together. With no head, it gives their tokens' mean."""

    def __init__(self, most_tokens: int | None, transformers: Any, repository: Repository) -> None:
        super().__init__()
        self.model, _ = _pretrained(transformers, repository, "ForSequenceClassification")
        self.tokenizer = _load_tokenizer(transformers, repository)
        positions = getattr(self.model.config, "max_position_embeddings", None)
        self.limit = min(
            filter(None, (most_tokens, positions, self.tokenizer.model_max_length, 2**16))
        )

    def extra_repr(self) -> str:
        vocabulary = storage.fingerprint(sorted(self.tokenizer.get_vocab().items()))
        return f"{self.limit} tokens of {vocabulary}"

    def forward(self, texts: np.ndarray) -> Any:
        rows = texts.reshape(len(texts), -1)
        order = np.argsort([sum(map(len, row)) for row in rows], kind="stable")
        size = 32 if self.tokenizer.pad_token and self.model.config.pad_token_id is not None else 1
        parts = [self._run(rows[order[n : n + size]]) for n in range(0, len(rows), size)]
        return torch.cat(parts)[np.argsort(order)]

    def _run(self, rows: np.ndarray) -> Any:
        options = {"padding": len(rows) > 1, "truncation": True, "max_length": self.limit}
        tokens = self.tokenizer(*rows.T.tolist(), return_tensors="pt", **options).to(
            self.model.device
        )
        if "logits" in (found := self.model(**tokens)):
            return found["logits"]
        real = tokens["attention_mask"][..., None]
        return (found["last_hidden_state"] * real).sum(1) / real.sum(1)
