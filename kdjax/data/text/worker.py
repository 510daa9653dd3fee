"""The subprocess in which transformers loads tokenizers and renders chat templates.

transformers imports PyTorch wherever it is installed, which takes seconds, and a chat template
is a program whose time and memory Jinja's sandbox does not bound. A subprocess solves both.
Each request and each response is one line of JSON. `worker_client` is the other end.
"""

import contextlib
import datetime
import faulthandler
import functools
import json
import os
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MAX_MEMORY_BYTES = 2**31
MAX_TOKEN_ID = 2**22
TIMEOUT_SECONDS = {"load_tokenizer": 120, "render_chat": 5}
# The attributes of a transformers tokenizer that tokenizer.json does not hold.
_SETTING_NAMES = (
    "model_max_length",
    "model_input_names",
    "truncation_side",
    "padding_side",
    "split_special_tokens",
    "add_prefix_space",
    "clean_up_tokenization_spaces",
    "sanitize_control_tokens",
    "chat_control_tokens",
    "response_template",
)


def load_tokenizer(directory: str, config: dict[str, Any]) -> dict[str, Any]:
    """Resolves the tokenizer files in `directory`.

    Args:
        directory: holds the files.
        config: the fields of the model's config by which transformers chooses a tokenizer class.

    Returns:
        The contents of tokenizer.json as `backend`, and of tokenizer_config.json as `settings`.
    """
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(
        directory, config=transformers.AutoConfig.for_model(**config), trust_remote_code=False
    )
    class_name = type(tokenizer).__name__
    if not tokenizer.is_fast:
        raise ValueError(f"{class_name} is Python code, which tokenizer.json cannot represent")
    # Without its files, transformers returns a tokenizer with an empty vocabulary.
    file_names = dict.fromkeys(["tokenizer.json", *tokenizer.vocab_files_names.values()])
    if not any(Path(directory, name).exists() for name in file_names):
        raise ValueError(f"{class_name} finds none of {', '.join(file_names)}")
    if max(tokenizer.get_vocab().values()) > MAX_TOKEN_ID:
        raise ValueError(f"a token id exceeds the limit of {MAX_TOKEN_ID:,}")

    settings = {name: getattr(tokenizer, name, None) for name in _SETTING_NAMES}
    settings |= tokenizer.special_tokens_map
    settings["chat_template"] = tokenizer.chat_template
    if isinstance(tokenizer.chat_template, dict):
        settings["chat_template"] = [
            {"name": name, "template": template}
            for name, template in tokenizer.chat_template.items()
        ]
    return {"backend": tokenizer.backend_tokenizer.to_str(), "settings": settings}


def render_chat(settings: str, date: str, max_length: int, arguments: dict[str, Any]) -> str:
    """Calls `apply_chat_template(**arguments)`.

    Args:
        settings: the contents of tokenizer_config.json.
        date: the ISO date that the template's `strftime_now` formats.
        max_length: the most characters that the template may return.
        arguments: the conversation and the template's variables.

    Returns:
        The rendered text.
    """
    from transformers.utils import chat_template_utils

    start_time = datetime.datetime.fromisoformat(date)
    chat_template_utils.datetime = types.SimpleNamespace(now=lambda: start_time)
    text = _create_renderer(settings).apply_chat_template(tokenize=False, **arguments)
    if len(text) > max_length:
        raise ValueError(f"its {len(text):,} characters exceed the limit of {max_length:,}")
    return text


@functools.lru_cache(maxsize=4)
def _create_renderer(settings: str) -> Any:
    """Returns a transformers tokenizer with no vocabulary, which rendering does not need."""
    import tokenizers
    import transformers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **json.loads(settings))


@contextlib.contextmanager
def _exit_after(seconds: float) -> Iterator[None]:
    """The watchdog needs no GIL, so it also ends a single long operation such as 9 ** 9 ** 9."""
    faulthandler.dump_traceback_later(seconds, exit=True)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


def _handle_request(function_name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        from transformers import tokenization_utils_tokenizers  # noqa: F401  # before the timeout
    except ImportError as error:
        return {"import_error": str(error)}
    function: Any = {"load_tokenizer": load_tokenizer, "render_chat": render_chat}[function_name]
    try:
        with _exit_after(TIMEOUT_SECONDS[function_name]):
            return {"result": function(**arguments)}
    except MemoryError:
        return {"error": f"it exceeds the memory limit of {MAX_MEMORY_BYTES >> 30} GB"}
    except Exception as error:  # a template or a damaged file can raise anything
        return {"error": str(error)[:1000] or type(error).__name__}


def serve_requests() -> None:
    """Answers requests until stdin is closed."""
    sys.modules["torch"] = None  # type: ignore[assignment]  # transformers then finds no PyTorch
    # Windows has no such limits, and setrlimit fails if the hard limit is lower already.
    with contextlib.suppress(ImportError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a library's prints must not reach the client
    for line in sys.stdin:
        print(json.dumps(_handle_request(*json.loads(line))), file=responses, flush=True)


if __name__ == "__main__":
    serve_requests()
