"""Tokenizers and documents as format version 2 read them, so that its runs keep their tokens.

Stored runs depend on the exact behaviour of everything here.
"""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from kdjax import storage
from kdjax.data.dataset import Split, identify
from kdjax.data.text.segments import Document, Segment
from kdjax.data.text.tokenizer import Tokenizer
from kdjax.errors import KdjaxError, first_line, needs_extra

if TYPE_CHECKING:
    import jinja2
    import tokenizers

FindFile = Callable[[str], Path | None]

_CAUSAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_ENCODER_TOKENS = {
    "mask_token": ("[MASK]", "<mask>"),
    "pad_token": ("[PAD]", "<pad>"),
    "unk_token": ("[UNK]", "<unk>"),
    "cls_token": ("[CLS]", "<s>"),
    "sep_token": ("[SEP]", "</s>"),
}


def read_tokenizer(
    find_file: FindFile, origin: str, is_causal: bool
) -> tuple["tokenizers.Tokenizer", dict[str, Any]]:
    """Returns the backend, and the contents of its resolved tokenizer_config.json."""
    with needs_extra("text", "reading text"):
        import tokenizers

    saved = _read_optional_json(find_file("tokenizer_config.json"))
    try:
        if path := find_file("tokenizer.json"):
            backend = tokenizers.Tokenizer.from_file(str(path))
        else:
            backend = tokenizers.BertWordPieceTokenizer(str(find_file("vocab.txt")))._tokenizer
    except Exception as error:  # the library raises nothing narrower
        raise KdjaxError(
            f"cannot read the tokenizer of {origin} ({first_line(error)}); restore its files"
        ) from error
    normalizer = backend.normalizer
    if isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
        normalizer.lowercase = saved.get("do_lower_case", normalizer.lowercase)
        normalizer.strip_accents = saved.get("strip_accents", normalizer.strip_accents)
        normalizer.handle_chinese_chars = saved.get(
            "tokenize_chinese_chars", normalizer.handle_chinese_chars
        )
    if is_causal:
        candidates = _list_causal_tokens(backend, saved, find_file)
        settings = {"chat_template": _read_template(saved, find_file)}
    else:
        candidates = ((name, token) for name, pair in _ENCODER_TOKENS.items() for token in pair)
        settings = {"model_max_length": saved.get("model_max_length")}
    for name, token in candidates:
        if token and backend.token_to_id(token) is not None:
            settings[name] = token
    return backend, settings


def _read_optional_json(path: Path | None) -> dict[str, Any]:
    return storage.read_json(path) if path else {}


def _list_causal_tokens(
    backend: "tokenizers.Tokenizer", saved: dict[str, Any], find_file: FindFile
) -> Iterator[tuple[str, str]]:
    config = _read_optional_json(find_file("config.json"))
    token_by_id = {index: token for token, index in backend.get_vocab().items()}
    for name in _CAUSAL_TOKENS:
        token: Any = saved.get(name) or token_by_id.get(np.ravel(config.get(f"{name}_id", -1))[0])
        yield name, token.get("content", "") if isinstance(token, dict) else token


def _read_template(saved: dict[str, Any], find_file: FindFile) -> Any:
    path = find_file("chat_template.jinja")
    template = path.read_text(encoding="utf-8") if path else saved.get("chat_template")
    if isinstance(template, list):
        return {entry["name"]: entry["template"] for entry in template}.get("default")
    return template


def create_document(segment: Segment) -> Document:
    """The identity is a hash of the rendered text, its target spans and its flags."""
    return Document(identify(json.dumps([json.dumps(segment)]).encode()), (segment,))


def convert_identities(split: Split) -> Split:
    """Returns the documents with the identities that version 2 recorded for training examples."""
    documents: Any = split.source.examples
    identities = [create_document(document.segments[-1]).identity for document in documents]
    source = dataclasses.replace(split.source, identities=np.array(identities, np.int64))
    return dataclasses.replace(split, source=source)


def parse_record(record: Mapping[str, Any], tokenizer: Tokenizer, location: str) -> Segment:
    try:
        prompt, completion = record.get("prompt"), record.get("completion")
        if isinstance(prompt, list) and isinstance(completion, list):
            return _render_conversation(prompt + completion, len(prompt), tokenizer)
        if isinstance(record.get("messages"), list):
            return _render_conversation(record["messages"], 0, tokenizer)
        if isinstance(prompt, str) and isinstance(completion, str):
            return Segment(prompt + completion, [(len(prompt), len(prompt + completion))])
        return Segment("" + record["text"])
    except Exception as error:  # version 2 refused this record, so the data has changed
        raise KdjaxError(
            f"{location} is not from the data that this run started with ({first_line(error)}); "
            "set another workdir"
        ) from error


def _render_conversation(messages: list[Any], first_index: int, tokenizer: Tokenizer) -> Segment:
    assert isinstance(tokenizer.settings.chat_template, str)
    template = _compile_template(tokenizer.settings.chat_template)
    special_tokens = tokenizer.settings.model_dump(include={*_CAUSAL_TOKENS}, exclude_none=True)

    def render_prefix(count: int, add_generation_prompt: bool = False) -> str:
        return template.render(
            messages=messages[:count], add_generation_prompt=add_generation_prompt, **special_tokens
        )

    indices = range(max(first_index, 1), len(messages))
    answers = [index for index in indices if messages[index]["role"] == "assistant"]
    spans = [(len(render_prefix(index, True)), len(render_prefix(index + 1))) for index in answers]
    return Segment(render_prefix(answers[-1] + 1), spans, adds_bos=False, adds_eos=False)


@functools.cache
def _compile_template(template: str) -> "jinja2.Template":
    import jinja2.sandbox

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    template = re.sub(r"(?<={%)([-\s]*)generation\b", r"\1if true", template)
    template = re.sub(r"(?<={%)([-\s]*)endgeneration\b", r"\1endif", template)
    return sandbox.from_string(template, {"raise_exception": raise_exception})
