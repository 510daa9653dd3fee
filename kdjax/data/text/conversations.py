"""Converts the usual layouts of chat records to the messages that chat templates take."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from kdjax.errors import KdjaxError, quoted

Message = dict[str, Any]

MAX_MESSAGES = 500
_MESSAGE_COLUMNS = ("messages", "conversations", "conversation")
_SHAREGPT_ROLES = {
    "system": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "assistant": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "tool": "tool",
}
# Parameters of apply_chat_template, which a record must not set as template variables.
_RESERVED_VARIABLES = {
    "conversation",
    "messages",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "tokenize",
}


@dataclasses.dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    answer_indices: list[int]
    """The indices of the assistant's messages that are trained on."""
    variables: dict[str, Any]
    """The template's other inputs, such as `tools`."""


def pop_conversation(record: dict[str, Any], location: str) -> Conversation | None:
    """Reads a conversation, and removes the columns that it consumes from `record`.

    Args:
        record: a record with no null values and with lowercase keys.
        location: its file and line, for error messages.

    Returns:
        None if the record is in none of the layouts of a conversation.
    """
    first_answer_index = 1
    columns = [name for name in _MESSAGE_COLUMNS if isinstance(record.get(name), list)]
    if isinstance(record.get("prompt"), list) and isinstance(record.get("completion"), list):
        first_answer_index = max(len(record["prompt"]), 1)
        raw_messages = record.pop("prompt") + record.pop("completion")
    elif columns:
        raw_messages = record.pop(columns[0])
    elif is_alpaca_record(record):
        raw_messages = pop_alpaca_messages(record, location)
    else:
        return None
    if len(raw_messages) > MAX_MESSAGES:
        raise KdjaxError(
            f"{location} has {len(raw_messages):,} messages, over the limit of {MAX_MESSAGES}; "
            "split the conversation"
        )

    messages = [_convert_message(message, location) for message in raw_messages]
    weights = [_pop_weight(message, location) for message in messages]
    answer_indices = [
        index
        for index in range(first_answer_index, len(messages))
        if messages[index]["role"] == "assistant" and weights[index]
    ]
    if not answer_indices:
        raise KdjaxError(
            f"{location} has nothing to train on; add an answer from the role `assistant` "
            "after the first message"
        )
    messages = messages[: answer_indices[-1] + 1]
    if isinstance(record.get("system"), str) and messages[0]["role"] != "system":
        system_prompt = record.pop("system")
        if system_prompt:
            messages.insert(0, {"role": "system", "content": system_prompt})
            answer_indices = [index + 1 for index in answer_indices]
    return Conversation(messages, answer_indices, _pop_variables(record, location))


def is_alpaca_record(record: Mapping[str, Any]) -> bool:
    """`text`, or `prompt` and `completion`, take precedence, as they are formatted already."""
    if "text" in record or {"prompt", "completion"} <= record.keys():
        return False
    return isinstance(record.get("instruction"), str) and isinstance(record.get("output"), str)


def pop_alpaca_messages(record: dict[str, Any], location: str) -> list[Message]:
    """Consumes `instruction`, `input`, `output` and `history`."""
    history = record.pop("history", [])
    if not isinstance(history, list) or not all(
        isinstance(pair, list) and len(pair) == 2 for pair in history
    ):
        raise KdjaxError(
            f"{location} has history={quoted(history)}; give a list of [instruction, output] pairs"
        )
    parts = [record.pop("instruction"), str(record.pop("input", ""))]
    prompt = "\n\n".join(part for part in parts if part)
    messages = []
    for question, answer in [*history, [prompt, record.pop("output")]]:
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return messages


def _convert_message(raw_message: object, location: str) -> Message:
    message: Message = {}
    if isinstance(raw_message, dict):
        message = {key: value for key, value in raw_message.items() if value is not None}
    if "role" not in message and {"from", "value"} <= message.keys():
        message = _convert_sharegpt_message(message, location)
    has_content = isinstance(message.get("content"), str | list) or "tool_calls" in message
    if not isinstance(message.get("role"), str) or not has_content:
        raise KdjaxError(
            f"{location} has the message {quoted(raw_message)}; give each message a `role`, and "
            "`content` or `tool_calls`"
        )
    return message


def _convert_sharegpt_message(message: Message, location: str) -> Message:
    sender, value = str(message.pop("from")).lower(), message.pop("value")
    if sender not in _SHAREGPT_ROLES:
        raise KdjaxError(
            f"{location} has a message with from={quoted(sender)}; write one of "
            f"{', '.join(_SHAREGPT_ROLES)}"
        )
    if sender != "function_call":
        return {"role": _SHAREGPT_ROLES[sender], "content": value} | message
    functions = _parse_json(value, "function_call", location)
    if not isinstance(functions, list):
        functions = [functions]
    tool_calls = [{"type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls} | message


def _pop_weight(message: Message, location: str) -> bool:
    """In OpenAI's layout, `weight: 0` marks an answer that is context only."""
    weight = message.pop("weight", 1)
    if weight not in (0, 1):
        raise KdjaxError(f"{location} has a message with weight={quoted(weight)}; write 0 or 1")
    return bool(weight)


def _pop_variables(record: dict[str, Any], location: str) -> dict[str, Any]:
    variables = _parse_json(
        record.pop("chat_template_kwargs", "") or {}, "chat_template_kwargs", location
    )
    if not isinstance(variables, dict) or variables.keys() & _RESERVED_VARIABLES:
        raise KdjaxError(
            f"{location} has chat_template_kwargs={quoted(variables)}; give an object of the "
            "template's own variables, such as enable_thinking"
        )
    variables = {name: value for name, value in variables.items() if value is not None}
    for name in "tools", "documents":
        value = _parse_json(record.pop(name, "") or [], name, location)
        if value:
            variables[name] = value
    return variables


def _parse_json(value: object, name: str, location: str) -> Any:
    """Data sets store such a value as a JSON string, since its schema differs between records."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise KdjaxError(f"{location} has {name}={quoted(value)}; write it as JSON") from error
