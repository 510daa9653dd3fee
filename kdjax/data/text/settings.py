"""The files that a model directory holds beside tokenizer.json."""

from typing import Any, Literal

import pydantic

ExportDtype = Literal["float32", "float16", "bfloat16"]


class TokenizerSettings(pydantic.BaseModel, frozen=True, extra="allow"):
    """The contents of tokenizer_config.json. Fields that only transformers reads are extras."""

    model_max_length: pydantic.NonNegativeInt | pydantic.NonNegativeFloat | None = None
    model_input_names: list[str] | None = None
    truncation_side: Literal["left", "right"] = "right"
    split_special_tokens: bool = False
    sanitize_control_tokens: bool | None = None
    chat_template: str | list[dict[str, str]] | None = None
    bos_token: str | None = None
    eos_token: str | None = None
    pad_token: str | None = None
    unk_token: str | None = None
    mask_token: str | None = None


class ExportSettings(pydantic.BaseModel, frozen=True):
    """The contents of export.json: what a language model's export takes from its checkpoint."""

    vocab_size: pydantic.NonNegativeInt = 0
    """The number of embedding rows, including padding rows that no token has."""
    dtype: ExportDtype = "float32"
    token_ids: dict[str, int | list[int] | None] = {}
    """`bos_token_id`, `eos_token_id` and `pad_token_id`, where config.json has them."""
    generation_config: dict[str, Any] = {}
