"""Renders a conversation so that each answer follows the prompt that would have generated it."""

import dataclasses
import datetime
import json
import re

from kdjax.data.text.conversations import Conversation, Message
from kdjax.data.text.segments import MAX_CHARACTERS, Document, Segment, compute_identity
from kdjax.data.text.tokenizer import Tokenizer
from kdjax.data.text.worker_client import WorkerError, client
from kdjax.errors import KdjaxError, first_line, quoted

# A rendering has at most MAX_PREAMBLE_LENGTH + MAX_EXPANSION × its input's characters.
MAX_PREAMBLE_LENGTH = 100_000
MAX_EXPANSION = 20
THINK_START, THINK_END = "<think>", "</think>"
_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")  # aliases in transformers
_PLACEHOLDER = "kdjax0placeholder0content"


class ChatTemplate:
    """A tokenizer's chat template, rendered by transformers' `apply_chat_template`."""

    def __init__(self, tokenizer: Tokenizer, date: datetime.date) -> None:
        """`date` is what the template's `strftime_now` formats."""
        self._tokenizer = tokenizer
        self._date = date.isoformat()
        self._settings = tokenizer.settings.model_dump_json(exclude_none=True)
        source = tokenizer.settings.chat_template or ""
        if not isinstance(source, str):
            source = " ".join(entry.get("template", "") for entry in source)
        self._has_think_tags = THINK_END in source
        self._identifiers = {"role", "content", *re.findall(r"\w+", source)}
        if self._has_think_tags or self._identifiers.intersection(_REASONING_FIELDS):
            self._identifiers.update(_REASONING_FIELDS)

    def find_ignored_fields(self, conversation: Conversation) -> set[str]:
        """Returns the variables and message fields that the template's source never names."""
        names = set(conversation.variables)
        for message in conversation.messages:
            names.update(name for name, value in message.items() if value)
        return names - self._identifiers

    def create_document(self, conversation: Conversation, location: str) -> Document:
        """Answers share a segment until the template rewrites an earlier turn.

        Args:
            conversation: the messages and the template's variables.
            location: the record's file and line, for error messages.

        Returns:
            A document whose identity depends on neither the template nor the date.
        """
        origin = self._tokenizer.origin
        if not self._tokenizer.settings.chat_template:
            raise KdjaxError(
                f"{location} is a conversation, but {origin} has no chat_template; use a chat "
                "model, or give strings in `prompt` and `completion`"
            )
        self._check_control_tokens(conversation, location)
        segments: list[Segment] = []
        for index in conversation.answer_indices:
            try:
                prompt, answer = self._render_turn(conversation, index)
            except WorkerError as error:
                raise KdjaxError(
                    f"the chat_template of {origin} fails on {location} ({first_line(error)}); "
                    "correct the record or the template"
                ) from error
            if answer is None:
                raise KdjaxError(
                    f"the chat_template of {origin} renders message {index + 1} of {location} so "
                    "that its start cannot be found; give strings in `prompt` and `completion`"
                )
            spans = [(len(prompt), len(prompt) + len(answer))]
            if segments and prompt.startswith(segments[-1].text):
                spans = [*(segments.pop().target_spans or []), *spans]
            segments.append(Segment(prompt + answer, spans, adds_bos=False, adds_eos=False))
            if sum(len(segment.text) for segment in segments) > MAX_CHARACTERS:
                raise KdjaxError(
                    f"{location} renders to over the limit of {MAX_CHARACTERS:,} characters; "
                    "shorten the conversation"
                )
        identity = compute_identity([conversation.messages, conversation.variables])
        return Document(identity, tuple(segments))

    def _render_turn(self, conversation: Conversation, index: int) -> tuple[str, str | None]:
        """Returns the generation prompt of message `index`, and the text that completes it."""
        history, message = conversation.messages[:index], conversation.messages[index]
        prompt = self._render(conversation, history, add_generation_prompt=True)
        rendered = self._render(conversation, [*history, message])
        opens_reasoning = prompt.rstrip().endswith(THINK_START)
        header = prompt.rpartition(THINK_START)[0] if opens_reasoning else prompt

        if rendered.startswith(prompt):
            answer = rendered.removeprefix(prompt)
        elif rendered.startswith(header):
            answer = rendered.removeprefix(header)
        else:
            # The text before an answer differs from the generation prompt in some other way.
            marked = [*history, {"role": "assistant", "content": _PLACEHOLDER}]
            header, placeholder, _ = self._render(conversation, marked).partition(_PLACEHOLDER)
            if not placeholder or not rendered.startswith(header):
                return prompt, None
            answer = rendered.removeprefix(header)

        closes_reasoning = prompt.rstrip().endswith(THINK_END)
        if opens_reasoning or (self._has_think_tags and not closes_reasoning):
            answer = _restore_reasoning(answer, message, opens_reasoning)
        return prompt, answer

    def _render(
        self,
        conversation: Conversation,
        messages: list[Message],
        add_generation_prompt: bool = False,
    ) -> str:
        arguments = conversation.variables | {
            "conversation": messages,
            "add_generation_prompt": add_generation_prompt,
        }
        input_length = len(json.dumps(arguments, default=str))
        return client.call(
            "render_chat",
            settings=self._settings,
            date=self._date,
            max_length=min(MAX_PREAMBLE_LENGTH + MAX_EXPANSION * input_length, MAX_CHARACTERS),
            arguments=arguments,
        )

    def _check_control_tokens(self, conversation: Conversation, location: str) -> None:
        """transformers would encode these as plain text, which a rendered string cannot express."""
        if not self._tokenizer.settings.sanitize_control_tokens:
            return
        content = json.dumps(dataclasses.astuple(conversation), ensure_ascii=False, default=str)
        for token in self._tokenizer.backend.get_added_tokens_decoder().values():
            if token.content.strip() and token.content in content:
                raise KdjaxError(
                    f"{location} contains the token {quoted(token.content)}, and "
                    f"{self._tokenizer.origin} sets sanitize_control_tokens; remove the token, or "
                    "set that to false in tokenizer_config.json"
                )


def _restore_reasoning(answer: str, message: Message, opens_reasoning: bool) -> str:
    """Puts back the reasoning that a template strips, since the model generates it.

    Args:
        answer: the assistant's turn as the template renders it.
        message: the turn as the data gives it.
        opens_reasoning: whether the generation prompt ends in `<think>`.

    Returns:
        The text that follows the generation prompt.
    """
    if THINK_END not in answer:
        content = message.get("content")
        reasoning = next(filter(None, map(message.get, _REASONING_FIELDS)), "")
        if isinstance(content, str) and THINK_END in content:
            visible_text = content.rpartition(THINK_END)[2].lstrip()
            answer = content.removesuffix(visible_text) + answer.lstrip()
        elif (reasoning and str(reasoning).strip() not in answer) or opens_reasoning:
            answer = f"{THINK_START}\n{reasoning}\n{THINK_END}\n\n{answer.lstrip()}"
    if opens_reasoning:
        return re.sub(rf"\A\s*{THINK_START}\n?", "", answer)
    return answer
