"""Writes a conversation out as text, in the sandbox that transformers keeps for chat templates."""

import inspect
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from typing import Any

from samebit.frontend.api import validation
from samebit.frontend.api.errors import RequestError
from samebit.frontend.api.prompts import ChatPrompt
from samebit.frontend.chat import adaptations
from samebit.frontend.chat.formats import find_format
from samebit.frontend.chat.losses import Marks
from samebit.frontend.chat.messages import Message, plain_messages

_THINKING_SWITCHES = ("enable_thinking", "thinking")
_OPEN_THOUGHT = re.compile(r"<think>(\s*)\Z")

# A template cannot be handed a function, so a macro looks up each date format that it spells.
_DATE_FORMAT = re.compile(r"""(?=["']([^"'\n]*%-?[a-zA-Z][^"'\n]*)["'])""")
_FIXED_CLOCK = (
    "{% set real_clock = strftime_now %}{% macro strftime_now(format) %}"
    "{{ fixed_dates[format] if format in fixed_dates else real_clock(format) }}{% endmacro %}"
    "{{ '' }}"
)
# transformers takes a null content out of its message, so such messages travel as a variable.
_KEEP_NULLS = "{% set messages = with_nulls + messages[with_nulls | length:] %}{{ '' }}"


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
    messages, source = plain_messages(chat.messages), template_source(tokenizer, chat)
    # OpenAI's newer name for "system". Qwen's template drops a message whose role it does not know.
    if "developer" not in source:
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
    if "is_error" not in source:
        messages = [
            m | {"content": f"Error: {m['content']}"} if m.get("is_error") else m for m in messages
        ]
    template = _Template(tokenizer, replace(chat, messages=messages))
    try:
        return template.write(messages)
    except RequestError as error:
        return _write_adapted(template, messages, source, error)


def template_source(tokenizer: Any, chat: ChatPrompt) -> str:
    """Returns the template's text, to search in. It holds all of a model's named templates."""
    return str(chat.chat_template or tokenizer.chat_template)


def _write_adapted(
    template: "_Template", messages: list[Message], source: str, error: RequestError
) -> str:
    """Makes all changes of the first plan that works, and takes back each one that is not needed.

    `error` is why the messages cannot be written as they are.
    """
    tried: list[tuple[list[Message], str | RequestError]] = [(messages, error)]

    def attempt(changes: list[adaptations.Adaptation]) -> str | RequestError:
        changed = reduce(lambda given, change: change(given), changes, messages)
        for earlier, result in tried:  # most changes find nothing to change
            if earlier == changed:
                return result
        try:
            tried.append((changed, template.write(changed)))
        except RequestError as refusal:
            tried.append((changed, refusal))
        return tried[-1][1]

    for changes, by_harm in adaptations.plans(find_format(source, ())):
        if isinstance(text := attempt(changes), RequestError):
            continue
        for change in by_harm:
            fewer = [other for other in changes if other is not change]
            if isinstance(plainer := attempt(fewer), str):
                changes, text = fewer, plainer
        return text
    # The last plan leaves the plainest messages, so it shows what no change to them can mend.
    raise text if isinstance(text, RequestError) and text.field != "messages" else error


class _Template:
    """A template with all its inputs but the messages."""

    def __init__(self, tokenizer: Any, chat: ChatPrompt) -> None:
        self._tokenizer = tokenizer
        self._chat = chat
        self._variables = _template_variables(tokenizer, chat.chat_template_kwargs)

    def write(self, messages: list[Message]) -> str:
        tools, variables = self._chat.tools, self._variables
        text = validation.text("messages", self._render(messages, tools, variables))
        is_one_question = [message["role"] for message in self._chat.messages] == ["user"]
        if not is_one_question or tools or variables.get("documents"):
            self._check_nothing_is_lost(messages)
        # Some templates have no switch, and open a thought whatever they are told.
        if variables.get("reasoning_effort") == "none" and self._chat.add_generation_prompt:
            text = _OPEN_THOUGHT.sub(r"<think>\1\1</think>\1\1", text)
        if opens_with_bos(self._tokenizer) and not text.startswith(self._tokenizer.bos_token):
            return str(self._tokenizer.bos_token + text)
        return text

    def _render(self, messages: list[Message], tools: Any, variables: dict[str, Any]) -> Any:
        if variables.get("reasoning_effort") == "none":
            with suppress(RequestError):
                return self._apply(messages, tools, variables)
            # Some templates check the effort against a list that lacks "none".
            variables = {
                key: value for key, value in variables.items() if key != "reasoning_effort"
            }
        return self._apply(messages, tools, variables)

    def _apply(self, messages: list[Message], tools: Any, variables: dict[str, Any]) -> Any:
        chat = self._chat
        try:
            source = self._tokenizer.get_chat_template(chat.chat_template, tools or None)
            if chat.now is not None and "strftime_now" in source:
                now = time.localtime(chat.now)
                dates = {form: time.strftime(form, now) for form in _DATE_FORMAT.findall(source)}
                source, variables = _FIXED_CLOCK + source, variables | {"fixed_dates": dates}
            if any(message["content"] is None for message in messages):
                with_nulls = messages[:-1] if chat.continue_final_message else messages
                source, variables = _KEEP_NULLS + source, variables | {"with_nulls": with_nulls}
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                chat_template=source,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            message = f"the chat template cannot write these messages: {str(error)[:500]}"
            raise RequestError(message, "messages") from error

    def _check_nothing_is_lost(self, messages: list[Message]) -> None:
        marks, variables = Marks(), dict(self._variables)
        if isinstance(documents := variables.get("documents"), list | tuple):
            variables["documents"] = [marks.in_document(d, i) for i, d in enumerate(documents)]
        tools = [marks.in_tool(tool, i) for i, tool in enumerate(self._chat.tools or ())]
        messages = [marks.in_message(message, i) for i, message in enumerate(messages)]
        try:
            text = self._render(messages, tools, variables)
        except RequestError:
            return  # the template reads the contents, and a mark is not what it expects
        marks.check(text)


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
