"""Writes a conversation out as text, in the sandbox that transformers keeps for chat templates."""

import inspect
import logging
import re
import secrets
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any

from samebit.frontend.api import validation
from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.prompts import ChatPrompt
from samebit.frontend.chat.messages import (
    ADAPTATIONS,
    Adaptation,
    Message,
    plain_message,
    refuse,
    write_arguments_as_text,
)

logger = logging.getLogger(__name__)

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_OPEN_THOUGHT = re.compile(r"<think>(\s*)\Z")

# A template cannot be handed a function, so a macro looks up each date format that it spells.
_DATE_FORMAT = re.compile(r"""(?=["']([^"'\n]*%-?[a-zA-Z][^"'\n]*)["'])""")
_FIXED_CLOCK = (
    "{% set real_clock = strftime_now %}{% macro strftime_now(format) %}"
    "{{ fixed_dates[format] if format in fixed_dates else real_clock(format) }}{% endmacro %}"
    "{{ '' }}"
)


class ChatWriter:
    """`render_chat`, with one warning for each template that ignores tools."""

    def __init__(self) -> None:
        self._checked_templates: set[str] = set()

    def write(self, tokenizer: Any, chat: ChatPrompt) -> str:
        text = render_chat(tokenizer, chat)
        template = str(chat.chat_template or tokenizer.chat_template)
        if chat.tools and template not in self._checked_templates:
            self._checked_templates.add(template)
            with suppress(RequestError):
                if text == render_chat(tokenizer, replace(chat, tools=None)):
                    logger.warning(
                        "the chat template ignores tools, so the model is not told of them; "
                        "give a template that writes them, or describe them in a message"
                    )
        return text


def render_chat(tokenizer: Any, chat: ChatPrompt) -> str:
    """Returns the prompt. It holds its own special tokens, so the tokenizer must add none."""
    if chat.chat_template is None and not tokenizer.chat_template:
        raise RequestError(
            "this model has no chat template; give one with chat_template, or send a plain prompt",
            "messages",
        )
    if chat.add_generation_prompt and chat.continue_final_message:
        message = "continue_final_message needs add_generation_prompt=False"
        raise RequestError(message, "continue_final_message")
    given = validation.items("messages", chat.messages, "a list of messages")
    if not given:
        raise RequestError("messages must hold at least one message", "messages")
    messages = [plain_message(message, index) for index, message in enumerate(given)]
    # OpenAI's newer name for "system". Qwen's template drops a message whose role it does not know.
    if "developer" not in str(chat.chat_template or tokenizer.chat_template):
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    template = _Template(tokenizer, chat)
    try:
        return template.write(messages)
    except RequestError:
        if (text := _write_adapted(template, messages)) is None:
            raise
        return text


def _write_adapted(template: "_Template", messages: list[Message]) -> str | None:
    """Make every change, and then take back each one that the template can do without."""

    def attempt(changes: list[Adaptation]) -> str | None:
        with suppress(RequestError):
            return template.write(reduce(lambda given, change: change(given), changes, messages))
        return None

    useful = [change for change in ADAPTATIONS if change(messages) != messages]
    # Arguments as text are the one change that another template can refuse.
    for changes in ([c for c in useful if c is not write_arguments_as_text], useful):
        if changes and (text := attempt(changes)) is not None:
            break
    else:
        return None
    for change in tuple(changes):
        fewer = [other for other in changes if other is not change]
        if fewer and (plainer := attempt(fewer)) is not None:
            changes, text = fewer, plainer
    return text


class _Template:
    """A template with all its inputs but the messages."""

    def __init__(self, tokenizer: Any, chat: ChatPrompt) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self._variables = _template_variables(tokenizer, chat.chat_template_kwargs)

    def write(self, messages: list[Message]) -> str:
        text = validation.text("messages", self._render(messages))
        if len(messages) > 1 or messages[0]["role"] != "user":
            self._check_nothing_is_dropped(messages)
        # Some templates have no switch, and open a thought whatever they are told.
        if self._variables.get("reasoning_effort") == "none" and self._chat.add_generation_prompt:
            text = _OPEN_THOUGHT.sub(r"<think>\1\1</think>\1\1", text)
        if opens_with_bos(self._tokenizer) and not text.startswith(self._tokenizer.bos_token):
            return str(self._tokenizer.bos_token + text)
        return text

    def _render(self, messages: list[Message]) -> Any:
        variables = self._variables
        if variables.get("reasoning_effort") == "none":
            with suppress(RequestError):
                return self._apply(messages, variables)
            # Some templates check the effort against a list that lacks "none".
            variables = {
                key: value for key, value in variables.items() if key != "reasoning_effort"
            }
        return self._apply(messages, variables)

    def _apply(self, messages: list[Message], variables: dict[str, Any]) -> Any:
        chat = self._chat
        try:
            source = self._tokenizer.get_chat_template(chat.chat_template, chat.tools or None)
            if chat.now is not None and "strftime_now" in source:
                now = time.localtime(chat.now)
                dates = {form: time.strftime(form, now) for form in _DATE_FORMAT.findall(source)}
                source, variables = _FIXED_CLOCK + source, variables | {"fixed_dates": dates}
            return self._tokenizer.apply_chat_template(
                messages,
                tools=chat.tools or None,
                chat_template=source,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            message = f"the chat template cannot write these messages: {str(error)[:500]}"
            raise RequestError(message, "messages") from error

    def _check_nothing_is_dropped(self, messages: list[Message]) -> None:
        """Write the conversation again with a mark in each message, and look for the marks."""
        mark = f"{secrets.randbelow(10**12):012}"
        marked = [_marked(message, f"{mark}{index}.") for index, message in enumerate(messages)]
        try:
            found = set(re.findall(rf"{mark}(\d+\.\d*)", self._render(marked)))
        except RequestError:
            return  # the template reads the contents, and a mark is not what it expects
        for index, message in enumerate(messages):
            calls = {f"{index}.{place}" for place in range(len(message.get("tool_calls", ())))}
            # Many templates write a reply's calls or its text, and not both.
            if not found & {f"{index}.", *calls} and not (calls and message["role"] == "assistant"):
                raise refuse(
                    index,
                    f"has the role {message['role']!r}, and the chat template would drop it; "
                    "give it a role and a place that the template knows",
                )
            if found & calls and calls - found:
                raise refuse(index, "has several tool calls, and the chat template would drop some")


def _marked(message: Message, mark: str) -> Message:
    marked = dict(message)
    if message["content"] or "tool_calls" not in message:
        marked["content"] = f"{mark}_{message['content']} {mark}_"
    if "tool_calls" in message:
        marked["tool_calls"] = [
            {**call, "function": {**call["function"], "name": f"{mark}{place}_"}}
            if isinstance(call, Mapping) and isinstance(call.get("function"), Mapping)
            else call
            for place, call in enumerate(message["tool_calls"])
        ]
    return marked


def opens_with_bos(tokenizer: Any) -> bool:
    """Whether a chat starts with one BOS whatever its template writes, as in most GGUF files."""
    return bool(getattr(tokenizer, "opens_chats_with_bos", False))


def thinking_variables(enabled: bool) -> dict[str, Any]:
    return dict.fromkeys(_THINKING_SWITCHES, enabled)


def _template_variables(tokenizer: Any, variables: object) -> dict[str, Any]:
    if not variables:
        return {}
    if not isinstance(variables, Mapping):
        raise validation.refuse("chat_template_kwargs", "a dict", variables)
    # These would reach the renderer as its own arguments, and one of them replaces the template.
    arguments = inspect.signature(tokenizer.apply_chat_template).parameters
    reserved = {*arguments, "messages", "conversations"} - {"documents"}
    for name in variables:
        if name in reserved:
            raise RequestError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
    is_off = variables.get("reasoning_effort") == "none"
    return (thinking_variables(False) if is_off else {}) | dict(variables)
